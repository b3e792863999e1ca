"""Writes to a client, and keeps what it has yet to read."""

import asyncio
import socket
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from proxy.apis.errors import Code
from proxy.runtime.sockets import await_sent, has_unsent_bytes, unread_bytes
from proxy.worker.buffers import Share
from proxy.worker.call import Call
from proxy.worker.incoming import Incoming

READER_CHECK_INTERVAL = 0.5
# A transport frees a write only when all of it is sent, and under TLS hides it from every count.
PIECE = 64 * 1024
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Outbox:
    def __init__(self, request: Incoming, call: Call, share: Share, send_timeout: float) -> None:
        self.is_behind = False
        self._request = request
        self._channel = request.channel
        self._call = call
        self._share = share
        self._send_timeout = send_timeout
        self._pieces: deque[bytes] = deque()
        self._queued = 0
        self._waiter: asyncio.Task[None] | None = None
        self._throttle: Callable[[bool], None] | None = None
        self._reader_check: asyncio.TimerHandle | None = None

    def throttle_with(self, throttle: Callable[[bool], None] | None) -> None:
        """`throttle(True)` is called when the client falls behind, and `throttle(False)` once it has read."""
        self._throttle = throttle
        if throttle is not None and self.is_behind:
            throttle(True)

    def write(self, data: bytes) -> None:
        # aiohttp's own write is a coroutine, and would wake a task for each token.
        transport = self._channel.transport
        if transport is None or transport.is_closing():
            return
        if self.is_behind or len(data) > PIECE:
            self._pieces.extend(data[start : start + PIECE] for start in range(0, len(data), PIECE))
            self._queued += len(data)
            self._fill(transport)
        else:
            transport.write(data)
        if self._channel.writing_paused and not self.is_behind:
            self._set_behind(True)
            self._waiter = asyncio.create_task(self._await_reader())
        if self.is_behind:
            self._count(transport)

    async def flush(self) -> None:
        """Returns once the kernel has all of it."""
        while self._waiter is not None and not self._waiter.done():
            await self._waiter
        transport = self._channel.transport
        # Once closed, a transport would wait for ever to send the rest, or under TLS drop it after 30 s.
        if transport is None or not (transport.get_write_buffer_size() or self._request.is_encrypted):
            return
        if has_unsent_bytes(transport):
            self._set_behind(True)
            self._count(transport)
            await await_sent(transport)

    def cut(self) -> None:
        """Breaks the connection, so that a partial answer cannot pass for a whole one."""
        self._pieces.clear()
        self._queued = 0
        transport = self._channel.transport
        if transport is None:
            return
        # To an HTTP/1.0 client, an orderly close is the end of the body.
        if (client := transport.get_extra_info("socket")) is not None:
            with suppress(OSError):
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        transport.abort()

    def crash(self, error: Exception) -> None:
        """For a bug that the client cannot be told of."""
        self._call.outcome = Code.INTERNAL_ERROR.label
        asyncio.get_running_loop().call_exception_handler({"message": "writing failed", "exception": error})
        self.cut()

    def close(self) -> None:
        self._stop_watching_reader()
        if self._waiter is not None:
            self._waiter.cancel()

    def _fill(self, transport: asyncio.Transport) -> None:
        while self._pieces and not (self._channel.writing_paused or transport.is_closing()):
            piece = self._pieces.popleft()
            self._queued -= len(piece)
            transport.write(piece)

    def _count(self, transport: asyncio.Transport) -> None:
        self._share.set_unsent(self._queued + transport.get_write_buffer_size())

    async def _await_reader(self) -> None:
        try:
            while self._channel.writing_paused or self._pieces:
                await self._request.drain()
                transport = self._channel.transport
                if transport is None or (self._pieces and transport.is_closing()):
                    self.cut()
                    return
                self._fill(transport)
                self._share.set_behind(True)
                self._count(transport)
            self._share.set_unsent(0)
            self._set_behind(False)
        except ConnectionError:
            self.cut()
        except Exception as error:  # noqa: BLE001 - nothing else would end the request.
            self.crash(error)

    def _set_behind(self, behind: bool) -> None:
        self.is_behind = behind
        self._share.set_behind(behind)
        if behind:
            self._watch_reader(monotonic(), None)
        else:
            self._stop_watching_reader()
        if self._throttle is not None:
            self._throttle(behind)

    def _watch_reader(self, read_at: float, unread: int | None) -> None:
        """The deadline of a wait for the client. It moves whenever the client reads."""
        self._stop_watching_reader()
        self._reader_check = asyncio.get_running_loop().call_later(
            READER_CHECK_INTERVAL, self._on_reader_check, read_at, unread
        )

    def _on_reader_check(self, read_at: float, unread_before: int | None) -> None:
        try:
            self._check_reader(read_at, unread_before)
        except Exception as error:  # noqa: BLE001 - the wait would have no deadline.
            self.crash(error)

    def _check_reader(self, read_at: float, unread_before: int | None) -> None:
        transport, call = self._channel.transport, self._call
        if transport is None:
            return
        # A transport that has output left reports a hang-up only once that is sent.
        if transport.is_closing() and not call.ended:
            self.cut()
        elif (unread := self._queued + unread_bytes(transport)) != unread_before:
            if unread_before is not None:
                self._share.set_behind(True)
            self._watch_reader(monotonic(), unread)
        elif monotonic() - read_at < self._send_timeout:
            self._watch_reader(read_at, unread)
        else:
            call.outcome = "client_stalled"
            self.cut()

    def _stop_watching_reader(self) -> None:
        if self._reader_check is not None:
            self._reader_check.cancel()
