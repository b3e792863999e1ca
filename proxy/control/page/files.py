"""The page's own files. They hold no data, so they need no token."""

from importlib import resources

from aiohttp import web

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
# With no Trusted Types policy allowed, the browser refuses to parse any string as HTML.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)


class File:
    def __init__(self, name: str, content: bytes) -> None:
        self._type = _TYPES[name.rpartition(".")[2]]
        self._content = content

    async def handle(self, _: web.BaseRequest) -> web.Response:
        headers = {"Content-Security-Policy": _POLICY}
        return web.Response(body=self._content, content_type=self._type, charset="utf-8", headers=headers)


def read_files(directory: str) -> dict[str, File]:
    """All at the start, so that an upgrade on disk cannot give a running Lifeline another release's page."""
    found = resources.files(__package__).joinpath(directory).iterdir()
    return {
        each.name: File(each.name, each.read_bytes())
        for each in found
        if each.name.rpartition(".")[2] in _TYPES
    }


def problem(status: int, code: str, detail: str) -> web.Response:
    """In the admin API's shape."""
    return web.json_response({"code": code, "detail": detail}, status=status)
