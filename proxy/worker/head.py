"""The status line and headers of an answer. aiohttp's own response costs more than the rest of a request."""

from email.utils import formatdate
from http import HTTPStatus

from aiohttp import web

from proxy.apis.http import RawHeaders

_STATUS_LINES = {each.value: b"HTTP/1.1 %d %s" % (each, each.phrase.encode()) for each in HTTPStatus}


def encode_head(status: int, headers: RawHeaders, own_lines: bytes) -> bytes:
    lines = [_STATUS_LINES.get(status) or b"HTTP/1.1 %d " % status, *map(b": ".join, headers), own_lines]
    return b"\r\n".join(lines) + b"\r\n"


def date_header() -> tuple[bytes, bytes]:
    return b"Date", formatdate(usegmt=True).encode()


class Written(web.StreamResponse):
    """Tells aiohttp that the answer is out, and whether the connection may carry another request."""

    def __init__(self, *, keep_alive: bool) -> None:
        super().__init__()
        self._may_go_on = keep_alive

    @property
    def keep_alive(self) -> bool:
        return self._may_go_on

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


# Neither has any state, so all requests can share them.
KEEP_OPEN, CLOSE = Written(keep_alive=True), Written(keep_alive=False)
