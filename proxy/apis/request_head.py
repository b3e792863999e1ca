"""A request's line and headers, and a strict reading of the plainest form that they take."""

import re
from collections.abc import Sequence

from multidict import CIMultiDict, CIMultiDictProxy

from proxy.apis.http import end_to_end

LONGEST_HEAD = 16 * 1024
LONGEST_BODY = 1024 * 1024
_PLAIN = re.compile(
    rb"(GET|POST) (/[\w/.~%?&=:+,-]*+) HTTP/1\.1((?:\r\n[\w-]++: (?:[!-~][ -~]*+(?<! ))?+){1,100}+)"
)
_LENGTH = re.compile(rb"\r\n(?i:content-length): (0|[1-9]\d{0,6})(?=\r\n)")
_NOT_PLAIN = frozenset({"content-length", "transfer-encoding", "expect", "upgrade", "proxy-connection"})


class RequestHead:
    """It never changes, so requests that differ only in their length can share one."""

    __slots__ = (
        *("_lines", "_raw_headers", "authorization", "content_type", "has_origin", "headers"),
        *("is_http11", "keep_alive", "method", "path", "request_id", "target"),
    )

    def __init__(
        self,
        method: str,
        target: str,
        headers: CIMultiDictProxy[str],
        raw_headers: Sequence[tuple[bytes, bytes]],
        *,
        is_http11: bool,
        keep_alive: bool,
    ) -> None:
        self.method = method
        self.target = target.encode(errors="surrogateescape")
        self.path = target.partition("?")[0]
        self.headers = headers
        self.is_http11 = is_http11
        self.keep_alive = keep_alive
        self.request_id = headers.get("x-request-id")
        self.authorization = headers.get("authorization")
        self.content_type = headers.get("content-type", "").lower()
        self.has_origin = "origin" in headers
        self._raw_headers = raw_headers
        self._lines: dict[frozenset[bytes], bytes] = {}

    def lines_without(self, names: frozenset[bytes]) -> bytes:
        """The headers to pass on, as whole lines."""
        if (lines := self._lines.get(names)) is None:
            passed = end_to_end(self._raw_headers, names)
            lines = self._lines[names] = b"\r\n".join((*map(b": ".join, passed), b""))
        return lines


class PlainHeads:
    """Reads the heads of one connection, if each is whole and leaves no room for a second reading."""

    __slots__ = ("_head", "_text")

    def __init__(self) -> None:
        self._text = b""
        self._head: RequestHead | None = None

    def read(self, data: bytes) -> tuple[RequestHead, int, int] | None:
        """The head that `data` begins with, where its body begins, and that body's length."""
        end = data.find(b"\r\n\r\n", 0, LONGEST_HEAD)
        if end < 0:
            return None
        if found := _LENGTH.search(data, 0, end + 2):
            text, length = data[: found.start()] + data[found.end() : end], int(found[1])
        else:
            text, length = data[:end], 0
        if text != self._text:
            self._text, self._head = text, _parse(text)
        if self._head is None or length > LONGEST_BODY:
            return None
        return self._head, end + 4, length


def _parse(text: bytes) -> RequestHead | None:
    if (found := _PLAIN.fullmatch(text)) is None:
        return None
    raw = [line.partition(b": ")[::2] for line in found[3].split(b"\r\n")[1:]]
    fields = {name.decode().lower(): value.decode() for name, value in raw}
    connection = fields.get("connection", "keep-alive").lower()
    if len(fields) < len(raw) or "host" not in fields or not _NOT_PLAIN.isdisjoint(fields):
        return None
    if connection not in ("keep-alive", "close"):
        return None
    headers, keep_alive = CIMultiDictProxy(CIMultiDict(fields)), connection != "close"
    return RequestHead(
        found[1].decode(), found[2].decode(), headers, raw, is_http11=True, keep_alive=keep_alive
    )
