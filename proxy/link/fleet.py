"""All the backends, and the one place where their changes are announced."""

import asyncio
from collections.abc import Callable
from enum import StrEnum
from time import monotonic

from proxy.link.backend import Backend, Change, Drain
from proxy.link.pool import Pool
from proxy.runtime.isolation import notify
from proxy.runtime.notifier import Notifier

# Prometheus has yet to scrape a departed backend's last death, and its requests have yet to end.
REMEMBERED_FOR = 300.0


class Notice(StrEnum):
    """What happens to a backend, other than to its engine."""

    JOINED = "joined"
    DRAINED = "drained"
    UNDRAINED = "undrained"
    LEFT = "left"
    FORGOTTEN = "forgotten"


class Fleet(Pool):
    def __init__(self) -> None:
        super().__init__()
        self.changed = Notifier()  # What a backend can take may have changed.
        self._listeners: list[Callable[[Change], None]] = []
        self._notice_listeners: list[Callable[[Backend, Notice], None]] = []

    def add(self, name: str, url: str, *, probe_key: str | None = None, supervised: bool = False) -> Backend:
        backend = Backend(name, url, self._announce, probe_key=probe_key, supervised=supervised)
        self.backends = [*self.backends, backend]
        self._give_notice(backend, Notice.JOINED)
        return backend

    def remove(self, backend: Backend) -> None:
        self.backends = [other for other in self.backends if other is not backend]
        self._give_notice(backend, Notice.LEFT)
        asyncio.get_running_loop().call_later(REMEMBERED_FOR, self._forget, backend)

    def find(self, name: str) -> Backend | None:
        return next((backend for backend in self.backends if backend.name == name), None)

    def drain(self, backend: Backend, why: Drain, move_after: float) -> None:
        """It gets no new requests. Those still on it after `move_after` seconds move, if they safely can."""
        backend.drains[why] = monotonic() + move_after
        backend.attention.set()
        self._give_notice(backend, Notice.DRAINED)

    def undrain(self, backend: Backend, why: Drain) -> None:
        if backend.drains.pop(why, None) is not None:
            self._give_notice(backend, Notice.UNDRAINED)

    def subscribe(self, listener: Callable[[Change], None]) -> None:
        self._listeners = [*self._listeners, listener]

    def unsubscribe(self, listener: Callable[[Change], None]) -> None:
        self._listeners = [other for other in self._listeners if other != listener]

    def subscribe_to_notices(self, listener: Callable[[Backend, Notice], None]) -> None:
        self._notice_listeners.append(listener)

    def _forget(self, backend: Backend) -> None:
        self._give_notice(backend, Notice.FORGOTTEN)
        backend.attachments.clear()  # The id of a stored response may point to it for much longer.

    def _announce(self, change: Change) -> None:
        notify(self._listeners, change)
        self.changed.fire()

    def _give_notice(self, backend: Backend, notice: Notice) -> None:
        notify(self._notice_listeners, backend, notice)
        self.changed.fire()
