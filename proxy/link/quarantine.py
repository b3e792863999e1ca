"""The requests that are refused on arrival, each for a set time."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from proxy.apis.errors import Code, ProxyError
from proxy.runtime.isolation import notify

MAX_ENTRIES = 1000
MAX_KEPT_BYTES = 64 * 1024 * 1024


@dataclass(slots=True)
class QuarantineEntry:
    fingerprint: str
    route: str
    request_id: str
    cause: str
    incident: str | None
    since: float  # Times of day, since operators read them.
    until: float
    commands: frozenset[str] = frozenset()  # Those of the engines that it killed.
    refused: int = 0
    body: bytes | None = field(default=None, repr=False)  # Only with `poison.keep_requests`.

    def refusal(self) -> ProxyError:
        minutes = max((self.until - time.time()) / 60, 1)
        message = (
            f"At least two engines died on this request, so it is refused for {minutes:.0f} min. "
            f"Change it, or ask an operator to release the fingerprint {self.fingerprint}."
        )
        return ProxyError(Code.REQUEST_QUARANTINED, message, cause=self.cause, incident=self.incident)


class Quarantine:
    """Control has the list, and each worker has a copy."""

    def __init__(self) -> None:
        self._entries: dict[str, QuarantineEntry] = {}  # Oldest first.
        self._listeners: list[Callable[[], None]] = []

    def subscribe(self, listener: Callable[[], None]) -> None:
        """It is told of each entry that is added or released."""
        self._listeners.append(listener)

    def __len__(self) -> int:
        if self._entries:  # Each request asks.
            self._expire()
        return len(self._entries)

    def entries(self) -> list[QuarantineEntry]:
        self._expire()
        return list(self._entries.values())

    def find(self, fingerprint: str) -> QuarantineEntry | None:
        self._expire()
        return self._entries.get(fingerprint)

    def add(self, entry: QuarantineEntry) -> None:
        """The first entry stands: two workers may each find a copy guilty."""
        self._expire()
        self._entries.setdefault(entry.fingerprint, entry)
        if len(self._entries) > MAX_ENTRIES:
            del self._entries[next(iter(self._entries))]
        kept = 0
        for other in reversed(self._entries.values()):
            kept += len(other.body or b"")
            if kept > MAX_KEPT_BYTES:
                other.body = None
        notify(self._listeners)

    def replace_all(self, entries: list[QuarantineEntry]) -> None:
        self._entries = {entry.fingerprint: entry for entry in entries}
        notify(self._listeners)

    def count_refusal(self, fingerprint: str) -> None:
        if entry := self._entries.get(fingerprint):
            entry.refused += 1

    def set_refusals(self, fingerprint: str, count: int) -> None:
        if entry := self._entries.get(fingerprint):
            entry.refused = count

    def release(self, fingerprint: str) -> None:
        if self._entries.pop(fingerprint, None):
            notify(self._listeners)

    def release_unless_killed(self, commands: set[str]) -> None:
        """A verdict holds only for engines that are run as its victims were."""
        for entry in self.entries():
            if entry.commands and entry.commands.isdisjoint(commands):
                self.release(entry.fingerprint)

    def _expire(self) -> None:
        while self._entries and (oldest := next(iter(self._entries.values()))).until <= time.time():
            del self._entries[oldest.fingerprint]
