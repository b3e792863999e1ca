"""The client's side of one request: a whole answer, or bytes pushed to it as they come."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any

from aiohttp import web
from multidict import CIMultiDict

from proxy.apis import sse
from proxy.apis.errors import Code, ProxyError
from proxy.apis.http import CHUNK, RawHeaders, end_to_end, header_value, without_address
from proxy.apis.messages import MESSAGES
from proxy.config import Settings
from proxy.runtime.descriptors import Descriptors
from proxy.worker.access.cors import Cors
from proxy.worker.access.ownership import split_before_suffix, without_suffix
from proxy.worker.buffers import Buffers, Share
from proxy.worker.call import Call
from proxy.worker.head import CLOSE, KEEP_OPEN, date_header, encode_head
from proxy.worker.incoming import Incoming
from proxy.worker.outbox import PIECE, Outbox

JSON = [(b"Content-Type", b"application/json")]
_BODILESS = (204, 304)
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
    def __init__(
        self,
        request: Incoming,
        call: Call,
        settings: Settings,
        cors: Cors,
        buffers: Buffers,
        descriptors: Descriptors,
    ) -> None:
        self.response: web.StreamResponse | None = None  # Set once the status can no longer change.
        self.carries_events = False
        self.last_write = b""
        self._request = request
        self.channel = request.channel
        self._call = call
        self._keepalive = settings.stream.keepalive
        self._cors = cors
        self._descriptors = descriptors
        self.is_chunked = request.head.is_http11
        self._has_no_body = request.head.method == "HEAD"
        self._event_headers = _EVENT_STREAM
        self.wrote_at = call.started
        self._timer: asyncio.TimerHandle | None = None
        self.share = Share(buffers, self._on_evicted)
        self.outbox = Outbox(request, call, self.share, settings.limits.send_timeout)
        self.task: asyncio.Task[Any] | None = None  # The request's, while it can be interrupted.
        self.interruption: Exception | None = None  # What that task is to raise when it is cancelled.
        self._is_finished = False
        self._rest = b""  # It waits for the next piece, which may end an owner's suffix.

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

    def send_events(self, events: bytes) -> None:
        self.last_write = events[-PIECE:]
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
        self.wrote_at = monotonic()
        self.outbox.write(head + self._frame(data))

    def send(self, data: bytes, *, is_last: bool = False) -> None:
        if framed := self._frame(data, is_last):
            self.wrote_at = monotonic()
            self.outbox.write(framed)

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
        self.share.set_kept(0)
        self.outbox.write(head if self._has_no_body or status in _BODILESS else head + body)

    def upgrade(self, socket: web.WebSocketResponse) -> None:
        socket.headers.extend(_readable(self._dress(101, [], from_engine=False)))
        self.response = socket

    async def finish(self) -> web.StreamResponse:
        """Returns once the kernel has all of it."""
        assert self.response is not None
        self._stop_keepalive()
        self.share.set_kept(0)
        if self._rest:
            self.send(b"", is_last=True)
        if self.is_chunked and not self._has_no_body and self._call.status != 101:
            self.outbox.write(b"0\r\n\r\n")
        await self.outbox.flush()
        self._is_finished = True
        return self.response

    def cut(self) -> None:
        self.outbox.cut()

    def close(self) -> None:
        self._stop_keepalive()
        self.outbox.close()
        self.share.close()
        self.interruption = None  # Its traceback would keep all of the request until the collector came.
        if self.response is not None and not self._is_finished and not self.is_closed:
            self.cut()

    def _frame(self, data: bytes, is_last: bool = False) -> bytes:
        if suffix := self._call.id_suffix:
            data = self._rest + data
            data, self._rest = (data, b"") if is_last else split_before_suffix(data)
            data = without_suffix(data, suffix)
        if not data or self._has_no_body:  # An empty chunk would end the body.
            return b""
        return CHUNK % (len(data), data) if self.is_chunked else data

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
        if call.route.codec is MESSAGES:
            out = [*end_to_end(out, _REQUEST_ID), (b"request-id", call_id)]
        if self.carries_events and not header_value(out, b"x-accel-buffering"):
            out.append((b"x-accel-buffering", b"no"))
        if self._request.head.has_origin:
            readable = _readable(out)
            self._cors.dress(self._request.head, readable, from_engine=from_engine)
            out = _raw(readable)
        return out

    def _head(self, status: int, headers: RawHeaders, framing: bytes, *, may_go_on: bool) -> bytes:
        # A busy connection is never idle, and would keep its place from those that wait for ever.
        may_go_on = may_go_on and self._request.head.keep_alive and not self._descriptors.is_crowded
        self.response = KEEP_OPEN if may_go_on else CLOSE
        if self.response is CLOSE:
            framing += b"Connection: close\r\n"
        elif not self.is_chunked:
            framing += b"Connection: keep-alive\r\n"
        return encode_head(status, headers, framing)

    def _on_evicted(self) -> None:
        if self.outbox.is_behind or self.task is None:
            self._call.outcome = "client_stalled" if self.outbox.is_behind else Code.OVERLOADED.label
            self.cut()
        else:
            message = "Lifeline holds as many bytes of answers as it may (limits.max_total_answers)."
            self._interrupt(ProxyError(Code.OVERLOADED, message, 1, self._call.is_safe_to_repeat))

    def _interrupt(self, error: Exception) -> None:
        """Ends the request from a callback, wherever its task is waiting."""
        if self.task is None:
            self.outbox.crash(error)
        elif self.interruption is None:
            self.interruption = error
            self.task.cancel()

    def _schedule_keepalive(self) -> None:
        delay = self.wrote_at + self._keepalive - monotonic()
        self._timer = asyncio.get_running_loop().call_later(max(delay, 0.001), self._on_keepalive_due)

    def _on_keepalive_due(self) -> None:
        try:
            self._keep_alive()
        except Exception as error:  # noqa: BLE001 - the request's task raises it.
            self._interrupt(error)

    def _keep_alive(self) -> None:
        if self.response is not None and not self.carries_events:
            return
        if self.outbox.is_behind:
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
