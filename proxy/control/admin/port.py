"""The admin port's application. Every route sits behind the guard."""

from aiohttp import web
from aiohttp.typedefs import Handler

from proxy.control.admin.api import Api
from proxy.control.admin.guard import Guard
from proxy.control.admin.operations import PREFIX
from proxy.control.admin.replies import SAFE_HEADERS, Code, RefusalError
from proxy.control.counts import Counts
from proxy.control.page.page import StatusPage
from proxy.control.workers import Workers
from proxy.link.endpoints import PATHS, Endpoints

OPEN_PATHS = ("/metrics", "/livez")
_WITH_COUNTS = (f"{PREFIX}/status", f"{PREFIX}/events", "/page/history")


def build_application(
    guard: Guard, endpoints: Endpoints, api: Api, page: StatusPage, workers: Workers, counts: Counts
) -> web.Application:
    """An answer shows all that the workers had done when it was asked for."""

    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path not in OPEN_PATHS:
                guard.check(request, is_public=page.is_public(request), is_probe=request.path in PATHS)
            if page.lacks(request):
                raise web.HTTPNotFound
            if request.path in _WITH_COUNTS:
                await counts.collect()
            elif request.path.startswith(PREFIX):
                await workers.catch_up()
            return await handler(request)
        except RefusalError as refusal:
            return refusal.reply()
        except web.HTTPNotFound:
            return RefusalError(Code.NOT_FOUND, "No such route. /admin/v1/openapi.json lists them.").reply()
        except web.HTTPMethodNotAllowed as error:
            allowed = ", ".join(each for each in ("GET", "POST", "DELETE") if each in error.allowed_methods)
            return RefusalError(
                Code.METHOD_NOT_ALLOWED, f"This route takes {allowed}.", {"Allow": allowed}
            ).reply()

    application = web.Application(middlewares=[guarded])
    application.add_routes(web.route("*", path, endpoints.handle) for path in PATHS)
    application.add_routes([*api.routes(), *page.routes()])
    application.on_response_prepare.append(_add_safe_headers)
    return application


async def _add_safe_headers(_: web.Request, response: web.StreamResponse) -> None:
    for name, value in SAFE_HEADERS.items():
        response.headers.setdefault(name, value)
