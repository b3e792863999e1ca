"""Waiting for a condition that another task makes true."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from proxy.runtime.isolation import notify


class Notifier:
    def __init__(self) -> None:
        self._event = asyncio.Event()
        self._watchers: list[Callable[[], None]] = []

    def watch(self, watcher: Callable[[], None]) -> None:
        """It is called at each `fire`, ahead of every task that waits."""
        self._watchers.append(watcher)

    def fire(self) -> None:
        notify(self._watchers)
        self._event.set()
        self._event.clear()

    async def wait(self, timeout: float | None) -> None:
        """Returns at the next `fire`, or after `timeout`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._event.wait()

    async def until(self, condition: Callable[[], object], timeout: float | None) -> None:
        """Returns once `condition` holds, or after `timeout`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._event.wait()
