"""What control and a worker both are: a child of the top process, with an event loop and a heartbeat."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn

import aiohttp
import uvloop

from proxy.config import Live
from proxy.engine.client import open_session
from proxy.link.cells import BUSY, CPU_WAIT, HEARTBEAT
from proxy.link.load import LoadMeter
from proxy.link.packets import Packet
from proxy.link.root import ProcessOrder, Root
from proxy.link.table import Table
from proxy.runtime.isolation import notify
from proxy.runtime.logs import Logs
from proxy.runtime.metrics import Metrics
from proxy.runtime.notifier import Notifier

BEAT_EVERY = 0.5


class Member:
    session: aiohttp.ClientSession

    def __init__(self, root: Root, live: Live) -> None:
        descriptor = root.take("table")
        assert descriptor is not None
        self.root, self.live = root, live
        self.table = Table(descriptor, root.row)
        self.logs = logs = Logs(live.settings.log, live.credentials.secrets, lock=descriptor)
        self.metrics = metrics = Metrics()
        self.order = ProcessOrder.RUN
        self.is_forced = False  # A second signal has said not to wait for anything.
        self.changed = Notifier()
        self._listeners: list[Callable[[Packet, list[int]], None]] = []
        metrics.total("log_lines_dropped", "Log lines lost to a stalled reader.", lambda: logs.sink.dropped)
        metrics.total("internal_errors", "Exceptions in Lifeline's own code.", lambda: logs.internal_errors)

    def run(self, main: Callable[["Member"], Awaitable[None]]) -> NoReturn:
        """The process ends when `main` returns. Raises what that does."""
        try:
            uvloop.run(self._run(main))
        finally:
            self.logs.sink.close()
        os._exit(0)  # An orderly exit would copy every page that it shares with the launcher.

    def leave(self) -> NoReturn:
        """At once, and with no cleanup: that would stop the engines."""
        self.logs.sink.close()
        os._exit(0)

    def subscribe(self, listener: Callable[[Packet, list[int]], None]) -> None:
        """To the top process's packets. Call it before the first `await`."""
        self._listeners.append(listener)

    async def unless_forced(self, step: Coroutine[Any, Any, None]) -> None:
        async with asyncio.TaskGroup() as group:
            forced = self.changed.until(lambda: self.is_forced, None)
            tasks = [group.create_task(step), group.create_task(forced)]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()

    async def _run(self, main: Callable[["Member"], Awaitable[None]]) -> None:
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(self._report)
        self.root.channel.setblocking(False)
        loop.add_reader(self.root.channel, self._read)
        self._beat(LoadMeter())
        async with open_session() as self.session:
            await main(self)

    def _report(self, _loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        self.logs.show_internal_error(context.get("exception") or context["message"])

    def _read(self) -> None:
        with suppress(BlockingIOError):
            packet, descriptors = self.root.receive()
            if "order" in packet:
                self.order, self.is_forced = ProcessOrder(packet["order"]), packet["is_forced"]
            notify(self._listeners, packet, descriptors)
            self.changed.fire()

    def _beat(self, meter: LoadMeter) -> None:
        """The top process replaces one whose event loop has stopped doing this."""
        own = self.table.own
        own[HEARTBEAT] = time.monotonic()
        own[BUSY], own[CPU_WAIT] = meter.measure()
        asyncio.get_running_loop().call_later(BEAT_EVERY, self._beat, meter)
