"""All the backends, and the one place where their changes are announced. Control decides the list."""

from collections.abc import Callable
from enum import StrEnum
from typing import Final

from proxy.link.backend import Backend, Change
from proxy.link.pool import Pool
from proxy.runtime.isolation import notify
from proxy.runtime.notifier import Notifier


class Notice(StrEnum):
    """What happens to a backend, other than a change of state."""

    JOINED = "joined"
    DRAINED = "drained"
    UNDRAINED = "undrained"
    REPORTED = "reported"  # Its sidecar says something new.
    LEFT = "left"
    FORGOTTEN = "forgotten"  # It left long ago, and whatever is kept about it can go.


class Fleet(Pool):
    def __init__(self) -> None:
        super().__init__()
        self.changed: Final = Notifier()  # What a backend can take may have changed.
        self._listeners: list[Callable[[Change], None]] = []
        self._notice_listeners: list[Callable[[Backend, Notice], None]] = []

    def find(self, name: str) -> Backend | None:
        return next((backend for backend in self.backends if backend.name == name), None)

    def subscribe(self, listener: Callable[[Change], None]) -> None:
        self._listeners.append(listener)

    def subscribe_to_notices(self, listener: Callable[[Backend, Notice], None]) -> None:
        self._notice_listeners.append(listener)

    def announce(self, change: Change) -> None:
        notify(self._listeners, change)

    def give_notice(self, backend: Backend, notice: Notice) -> None:
        notify(self._notice_listeners, backend, notice)
        if notice is Notice.FORGOTTEN:
            backend.attachments.clear()  # The id of a stored response may point to it for much longer.
        self.changed.fire()
