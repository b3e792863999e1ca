"""The client's side of one request: a whole answer, or bytes pushed to it as they come."""

import asyncio
import socket
import struct
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from aiohttp import web
from multidict import CIMultiDict

from proxy.config import Settings
from proxy.gateway.access.cors import Cors
from proxy.gateway.access.ownership import without_suffix
from proxy.gateway.backlog import await_sent, has_unsent_bytes, unread_bytes
from proxy.gateway.call import Call
from proxy.gateway.head import CLOSE, KEEP_OPEN, date_header, encode_head
from proxy.gateway.incoming import Incoming
from proxy.wire import sse
from proxy.wire.dialects import MESSAGES
from proxy.wire.http import CHUNK, RawHeaders, end_to_end, header_value, without_address

READER_CHECK_INTERVAL = 0.5
JSON = [(b"Content-Type", b"application/json")]
_BODILESS = (204, 304)
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_EVENT_STREAM = [(b"Content-Type", b"text/event-stream; charset=utf-8"), (b"Cache-Control", b"no-cache")]
_REQUEST_ID = frozenset({b"request-id"})
_SET_BY_LIFELINE = frozenset({b"x-request-id", b"x-lifeline-backend", b"x-lifeline-attempts"})


@dataclass(slots=True)
class Answer:
    status: int
    headers: RawHeaders
    body: bytes
    from_engine: bool = False


class Downstream:
    def __init__(self, request: Incoming, call: Call, settings: Settings, cors: Cors) -> None:
        self.response: web.StreamResponse | None = None  # Set once the status can no longer change.
        self.carries_events = False
        self.last_write = b""
        self._request = request
        self.channel = request.channel
        self._call = call
        self._keepalive = settings.stream.keepalive
        self._send_timeout = settings.limits.send_timeout
        self._cors = cors
        self.is_chunked = request.head.is_http11
        self._has_no_body = request.head.method == "HEAD"
        self._event_headers = _EVENT_STREAM
        self.wrote_at = call.started
        self._timer: asyncio.TimerHandle | None = None
        self._waiter: asyncio.Task[None] | None = None  # Waits for a slow reader.
        self._throttle: Callable[[bool], None] | None = None
        self._throttled = False
        self._reader_check: asyncio.TimerHandle | None = None

    @property
    def is_closed(self) -> bool:
        """Whether it was a WebSocket, and has been told of its end."""
        return isinstance(self.response, web.WebSocketResponse) and self.response.closed

    def expect_events(self, headers: RawHeaders | None = None) -> None:
        """From now on, a long silence is filled with comments."""
        if headers is not None:
            self._event_headers = headers
        if self._timer is None and not self._call.is_hop:
            self._schedule_keepalive()

    def throttle_with(self, throttle: Callable[[bool], None] | None) -> None:
        """`throttle(True)` is called when the client falls behind, and `throttle(False)` once it has read."""
        self._throttle = throttle
        if throttle is not None and self._throttled:
            throttle(True)

    def send_events(self, events: bytes) -> None:
        self.last_write = events
        if self.response is None:
            self.carries_events = True
            self.begin(200, self._event_headers, events)
        else:
            self.send(events)

    def begin(self, status: int, headers: RawHeaders, data: bytes) -> None:
        """Sends the start of an answer whose length is unknown."""
        passed = self._dress(status, headers, from_engine=headers is not _EVENT_STREAM)
        framing = b"Transfer-Encoding: chunked\r\n" if self.is_chunked else b""
        head = self._head(status, passed, framing, may_go_on=self.is_chunked and self._request.has_arrived)
        if data and not self._has_no_body:
            data = without_suffix(data, self._call.id_suffix)
            head += CHUNK % (len(data), data) if self.is_chunked else data
        self._write(head)

    def send(self, data: bytes) -> None:
        if data and not self._has_no_body:  # An empty chunk would end the body.
            data = without_suffix(data, self._call.id_suffix)
            self._write(CHUNK % (len(data), data) if self.is_chunked else data)

    def answer(self, answer: Answer, extra_headers: dict[str, str] | None = None) -> None:
        body = without_suffix(answer.body, self._call.id_suffix)
        status, headers, length = answer.status, answer.headers, b"%d" % len(body)
        if extra_headers:
            headers = headers + _raw(extra_headers)
        if self._has_no_body:
            length = header_value(headers, b"content-length").strip() or length
        framing = b"" if status in _BODILESS else b"Content-Length: %s\r\n" % length
        passed = self._dress(status, headers, from_engine=answer.from_engine)
        head = self._head(status, passed, framing, may_go_on=self._request.has_arrived)
        self.is_chunked = False
        self._write(head if self._has_no_body or status in _BODILESS else head + body)

    def upgrade(self, socket: web.WebSocketResponse) -> None:
        socket.headers.extend(_readable(self._dress(101, [], from_engine=False)))
        self.response = socket

    async def finish(self) -> web.StreamResponse:
        """Returns once the kernel has all of it."""
        assert self.response is not None
        self._stop_keepalive()
        if self.is_chunked and not self._has_no_body and self._call.status != 101:
            self._write(b"0\r\n\r\n")
        while self._waiter is not None and not self._waiter.done():
            await self._waiter
        transport = self.channel.transport
        # Once closed, a transport would wait for ever to send the rest, or under TLS drop it after 30 s.
        if transport is not None and (transport.get_write_buffer_size() or self._request.is_encrypted):
            await self._flush(transport)
        return self.response

    def cut(self) -> None:
        """Breaks the connection, so that a partial answer cannot pass for a whole one."""
        transport = self.channel.transport
        if transport is None:
            return
        # To an HTTP/1.0 client, an orderly close is the end of the body.
        if (client := transport.get_extra_info("socket")) is not None:
            with suppress(OSError):
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        transport.abort()

    def close(self) -> None:
        self._stop_keepalive()
        self._stop_watching_reader()
        if self._waiter is not None:
            self._waiter.cancel()

    def _dress(self, status: int, headers: RawHeaders, *, from_engine: bool) -> RawHeaders:
        call = self._call
        call.status, call_id = status, call.id.encode()
        out = end_to_end(headers, _SET_BY_LIFELINE)
        out += (b"x-request-id", call_id), (b"x-lifeline-attempts", b"%d" % call.attempts)
        if call.backend is not None:
            out.append((b"x-lifeline-backend", call.backend.name.encode()))
            if status != 200:
                out = [_relocated(header, call.backend.url) for header in out]
        if not from_engine:
            out.append(date_header())
        if call.route.dialect is MESSAGES:
            out = [*end_to_end(out, _REQUEST_ID), (b"request-id", call_id)]
        if self.carries_events and not header_value(out, b"x-accel-buffering"):
            out.append((b"x-accel-buffering", b"no"))
        if self._request.head.has_origin:
            readable = _readable(out)
            self._cors.dress(self._request.head, readable, from_engine=from_engine)
            out = _raw(readable)
        return out

    def _head(self, status: int, headers: RawHeaders, framing: bytes, *, may_go_on: bool) -> bytes:
        self.response = KEEP_OPEN if may_go_on and self._request.head.keep_alive else CLOSE
        if self.response is CLOSE:
            framing += b"Connection: close\r\n"
        elif not self.is_chunked:
            framing += b"Connection: keep-alive\r\n"
        return encode_head(status, headers, framing)

    def _write(self, data: bytes) -> None:
        # aiohttp's own write is a coroutine, and would wake a task for each token.
        transport = self.channel.transport
        if transport is None or transport.is_closing():
            return
        transport.write(data)
        self.wrote_at = monotonic()
        if self.channel.writing_paused and not self._throttled:
            self._set_throttled(True)
            self._waiter = asyncio.create_task(self._await_reader())

    async def _await_reader(self) -> None:
        self._watch_reader(monotonic())
        try:
            await self._request.drain()
        except ConnectionError:
            self.cut()
        else:
            self._stop_watching_reader()
            self._set_throttled(False)

    async def _flush(self, transport: asyncio.Transport) -> None:
        if has_unsent_bytes(transport):
            self._watch_reader(monotonic())
            await await_sent(transport)

    def _watch_reader(self, read_at: float, unsent: int | None = None) -> None:
        """The deadline of a wait for the client. It moves whenever the client reads."""
        self._stop_watching_reader()
        self._reader_check = asyncio.get_running_loop().call_later(
            READER_CHECK_INTERVAL, self._check_reader, read_at, unsent
        )

    def _check_reader(self, read_at: float, unsent_before: int | None) -> None:
        transport, call = self.channel.transport, self._call
        if transport is None:
            return
        # A transport that has output left reports a hang-up only once that is sent.
        if transport.is_closing() and not call.ended:
            self.cut()
        elif (unsent := unread_bytes(transport)) != unsent_before:
            self._watch_reader(monotonic(), unsent)
        elif monotonic() - read_at < self._send_timeout:
            self._watch_reader(read_at, unsent)
        else:
            call.outcome = "client_stalled"
            self.cut()

    def _stop_watching_reader(self) -> None:
        if self._reader_check is not None:
            self._reader_check.cancel()

    def _set_throttled(self, throttled: bool) -> None:
        self._throttled = throttled
        if self._throttle is not None:
            self._throttle(throttled)

    def _schedule_keepalive(self) -> None:
        delay = self.wrote_at + self._keepalive - monotonic()
        self._timer = asyncio.get_running_loop().call_later(max(delay, 0.001), self._keep_alive)

    def _keep_alive(self) -> None:
        if self.response is not None and not self.carries_events:
            return
        if self._throttled:
            self.wrote_at = monotonic()
        elif monotonic() - self.wrote_at >= self._keepalive:
            last_events = self.last_write
            self.send_events(sse.KEEPALIVE)
            self.last_write = last_events
        self._schedule_keepalive()

    def _stop_keepalive(self) -> None:
        if self._timer is not None:
            self._timer.cancel()


def _relocated(header: tuple[bytes, bytes], engine_url: str) -> tuple[bytes, bytes]:
    name, value = header
    if name.lower() != b"location":
        return header
    return name, without_address(value.decode("latin-1"), engine_url).encode("latin-1")


def _readable(headers: RawHeaders) -> CIMultiDict[str]:
    return CIMultiDict((name.decode(), value.decode(errors="surrogateescape")) for name, value in headers)


def _raw(headers: Mapping[str, str]) -> RawHeaders:
    return [(name.encode(), value.encode(errors="surrogateescape")) for name, value in headers.items()]
