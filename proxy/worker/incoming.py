"""A request as the gateway sees it, whichever server read it."""

import asyncio
import re
from typing import Protocol

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from proxy.apis.errors import Code, ProxyError
from proxy.apis.request_head import RequestHead

_BROKEN_FRAMING = (web.RequestPayloadError, HttpProcessingError)
# Of a target in absolute form. Like the Host header, it has no say in where the request goes.
_SCHEME_AND_HOST = re.compile(r"\Ahttps?://[^/?#]*/?", re.IGNORECASE)


class Channel(Protocol):
    """A client's connection."""

    @property
    def transport(self) -> asyncio.Transport | None:
        """None once it is lost."""

    @property
    def writing_paused(self) -> bool: ...


class Incoming(Protocol):
    head: RequestHead
    length: int  # As declared, or zero.
    remote: str | None
    is_encrypted: bool

    @property
    def channel(self) -> Channel: ...

    @property
    def has_arrived(self) -> bool:
        """Whether all of the body has."""

    def take(self) -> bytes:
        """What has arrived of the body since the last call. Raises ProxyError."""

    async def await_more(self) -> bytes:
        """Like `take`, once there is any or the body has ended. The caller sets the deadline."""

    async def drain(self) -> None:
        """Until the client has read enough. The caller sets the deadline. Raises ConnectionError."""


class FromAiohttp:
    def __init__(self, request: web.BaseRequest) -> None:
        self.request = request
        self.channel = request.protocol
        self.length = request.content_length or 0
        self.remote = request.remote
        self.is_encrypted = request.protocol.ssl_context is not None
        self.head = head = RequestHead(
            request.method,
            _SCHEME_AND_HOST.sub("/", request.raw_path),
            request.headers,
            request.raw_headers,
            is_http11=request.version >= HttpVersion11,
            keep_alive=request.keep_alive,
        )
        self._awaits_leave = head.is_http11 and head.headers.get("expect", "").lower() == "100-continue"

    @property
    def has_arrived(self) -> bool:
        return self.request.content.is_eof()

    def take(self) -> bytes:
        if self._awaits_leave and (transport := self.channel.transport) and not transport.is_closing():
            transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._awaits_leave = False
        try:
            return self.request.content.read_nowait()
        except _BROKEN_FRAMING:
            raise _broken_framing() from None

    async def await_more(self) -> bytes:
        try:
            return await self.request.content.readany()
        except _BROKEN_FRAMING:
            raise _broken_framing() from None

    async def drain(self) -> None:
        await self.request.writer.drain()


def _broken_framing() -> ProxyError:
    return ProxyError(Code.BAD_REQUEST, "The body's HTTP framing is broken.")
