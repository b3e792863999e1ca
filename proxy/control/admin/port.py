"""The admin port: finds a request's route, and has the guard look at it first."""

import warnings
from time import monotonic

from aiohttp import web
from structlog.typing import FilteringBoundLogger

from proxy.control.admin.guard import Guard
from proxy.control.admin.replies import SAFE_HEADERS, Code, RefusalError
from proxy.control.admin.routes import Routes
from proxy.control.endpoints import PATHS, Endpoints
from proxy.diagnose.incident import NAME_BYTES, clip
from proxy.policy.evidence import NEVER

OPEN_PATHS = ("/metrics", "/livez")
DENIALS_LOGGED_EVERY = 1.0  # Anyone can cause one.


class AdminPort:
    def __init__(self, routes: Routes, guard: Guard, endpoints: Endpoints, log: FilteringBoundLogger) -> None:
        self._routes = routes
        self._guard = guard
        self._endpoints = endpoints
        self._log = log
        self._denied_at, self._unlogged_denials = NEVER, 0

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            response = await self._answer(request)
        except RefusalError as refusal:
            response = refusal.reply()
        except web.HTTPException as error:
            response = web.Response(status=error.status, body=error.body, headers=error.headers)
        if not response.prepared:
            for name, value in SAFE_HEADERS.items():
                response.headers.setdefault(name, value)
        return response

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path in OPEN_PATHS:
            return await self._endpoints.handle(request)
        routes = self._routes.at_path_of(request)
        route = routes.get("GET" if request.method == "HEAD" else request.method)
        is_probe = request.path in PATHS
        try:
            self._guard.check(request, is_public=bool(route and route.is_public), is_probe=is_probe)
        except RefusalError as refusal:
            self._log_denial(request, refusal)
            raise
        if is_probe:
            return await self._endpoints.handle(request)
        if not routes:
            raise RefusalError(Code.NOT_FOUND, "No such route. /admin/v1/openapi.json lists them.")
        if route is None:
            allowed = ", ".join(routes)
            raise RefusalError(Code.METHOD_NOT_ALLOWED, f"This route takes {allowed}.", {"Allow": allowed})
        with warnings.catch_warnings(action="ignore"):  # aiohttp would print that it prefers typed keys.
            request.update(route.arguments(request) or {})
        return await route.handler(request)

    def _log_denial(self, request: web.BaseRequest, refusal: RefusalError) -> None:
        if request.method in ("GET", "HEAD") and "Authorization" not in request.headers:
            return  # The status page asks like this to learn whether it needs a token.
        if monotonic() - self._denied_at < DENIALS_LOGGED_EVERY:
            self._unlogged_denials += 1
            return
        self._log.warning(
            "admin request denied",
            method=request.method,
            path=clip(request.rel_url.raw_path, NAME_BYTES),
            peer=request.remote,
            reason=refusal.detail,
            unlogged=self._unlogged_denials,
        )
        self._denied_at, self._unlogged_denials = monotonic(), 0
