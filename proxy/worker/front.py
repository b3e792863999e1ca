"""Serves a connection while its requests are plain, and hands it to aiohttp at the first that is not."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import cast

from aiohttp import web

from proxy.apis.request_head import PlainHeads, RequestHead
from proxy.config import Live
from proxy.worker.head import KEEP_OPEN
from proxy.worker.incoming import Incoming

LINGER = 10.0  # Closing on a body that is still coming would reset the connection, and lose the answer.
MAX_AHEAD = 64 * 1024  # Of pipelined requests. Beyond it, reading waits.


@dataclass(frozen=True, slots=True)
class Front:
    """What all connections share."""

    live: Live
    handle: Callable[[Incoming], Awaitable[web.StreamResponse]]
    other_paths: tuple[str, ...]  # Those that `handle` does not serve, also under a root path.
    connections: dict[asyncio.Task[None], "PlainConnection"] = field(default_factory=dict)

    async def close(self, timeout: float) -> None:
        """Requests in flight get `timeout` to end."""
        for connection in self.connections.values():
            connection.stop()
        for _ in range(2):
            if self.connections:
                await asyncio.wait(self.connections, timeout=timeout)
            for task in self.connections:
                task.cancel()


class PlainConnection(asyncio.Protocol):
    """It is also its current request's `Incoming`."""

    head: RequestHead
    _task: asyncio.Task[None]

    def __init__(self, front: Front, make_successor: Callable[[], asyncio.Protocol]) -> None:
        self.transport: asyncio.Transport | None = None
        self.writing_paused = False
        self.length = 0
        self.remote: str | None = None
        self.is_encrypted = False
        self._front = front
        self._make_successor = make_successor
        self._loop = asyncio.get_running_loop()
        self._heads = PlainHeads()
        self._is_busy = self._is_last = False
        self._body = b""  # Arrived, and not yet taken.
        self._missing = 0
        self._ahead = b""
        self._idle_since = monotonic()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._arrival: asyncio.Future[None] | None = None
        self._drained: asyncio.Future[None] | None = None

    @property
    def channel(self) -> "PlainConnection":
        return self

    @property
    def has_arrived(self) -> bool:
        return not self._missing

    def take(self) -> bytes:
        body, self._body = self._body, b""
        return body

    async def await_more(self) -> bytes:
        if self._missing and not self._body:
            self._arrival = self._loop.create_future()
            await self._arrival
        return self.take()

    async def drain(self) -> None:
        if self.writing_paused:
            self._drained = self._loop.create_future()
            await self._drained

    def stop(self) -> None:
        self._is_last = True
        if not self._is_busy:
            self._task.cancel()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.remote = (transport.get_extra_info("peername") or [None])[0]
        self.is_encrypted = transport.get_extra_info("sslcontext") is not None
        self._task = self._loop.create_task(self._serve())
        self._front.connections[self._task] = self
        self._task.add_done_callback(self._on_task_done)
        self._check_idleness()

    def data_received(self, data: bytes) -> None:
        if self.transport is None:
            return
        if not self._is_busy:
            self._begin(data)
            return
        if missing := self._missing:
            self._body += data[:missing]
            self._missing, data = max(missing - len(data), 0), data[missing:]
            _wake(self._arrival)
        self._ahead += data
        if len(self._ahead) > MAX_AHEAD:
            self.transport.pause_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        """A client that leaves must stop its generation."""
        if self.transport is not None:
            self.transport = None
            self._task.cancel()

    def pause_writing(self) -> None:
        self.writing_paused = True

    def resume_writing(self) -> None:
        self.writing_paused = False
        _wake(self._drained)

    def _begin(self, data: bytes) -> None:
        found = self._heads.read(data)
        if found is None or found[0].path.endswith(self._front.other_paths):
            self._hand_over(data)
            return
        self.head, start, self.length = found
        end = start + self.length
        self._body, self._ahead = data[start:end], data[end:]
        self._missing = self.length - len(self._body)
        self._is_busy = True
        _wake(self._arrival)

    async def _serve(self) -> None:
        while True:
            if not self._is_busy:
                self._arrival = self._loop.create_future()
                await self._arrival
            if await self._front.handle(self) is not KEEP_OPEN or self._is_last:
                break
            self._is_busy, self._body, self._idle_since = False, b"", monotonic()
            if self._ahead:
                self._begin(self._ahead)
                if self.transport is not None and len(self._ahead) <= MAX_AHEAD:
                    self.transport.resume_reading()
                await asyncio.sleep(0)  # A pipeline of refusals would otherwise never let others run.
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER):
                while self._missing:
                    await self.await_more()

    def _hand_over(self, data: bytes) -> None:
        transport, self.transport = self.transport, None
        self._task.cancel()
        if transport is not None and not transport.is_closing():
            successor = self._make_successor()
            transport.set_protocol(successor)
            transport.resume_reading()
            successor.connection_made(transport)
            successor.data_received(data)

    def _check_idleness(self) -> None:
        patience = self._front.live.settings.limits.idle_timeout
        time_left = patience if self._is_busy else self._idle_since + patience - monotonic()
        if time_left > 0:
            self._idle_timer = self._loop.call_later(time_left, self._check_idleness)
        else:
            self._task.cancel()

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        del self._front.connections[task]
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        transport, self.transport = self.transport, None
        if transport is not None:
            transport.close()
        # Until it is taken, the error keeps the whole request in a cycle through its traceback.
        with suppress(asyncio.CancelledError):
            task.result()


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)
