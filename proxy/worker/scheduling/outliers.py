"""Passes over live backends that fail their work. They hold little, and would attract it all.

Each worker hears of all failures, and of each success that ends a streak. So they all come to one result.
"""

import asyncio
from collections.abc import Callable
from time import monotonic

from msgspec import Struct

from proxy.apis.failures import FailureKind
from proxy.link.backend import Backend
from proxy.link.per_backend import PerBackend
from proxy.policy.evidence import NEVER
from proxy.policy.outliers import Streak
from proxy.worker.copies.fleet import FleetCopy
from proxy.worker.history import FailedAttempt
from proxy.worker.shared.peers import Peers


class AttemptFailed(Struct):
    backend: int
    deaths: int
    kind: FailureKind
    sent_at: float
    at: float


class StreakEnded(Struct):
    backend: int


class OutlierDetector:
    def __init__(self, fleet: FleetCopy, peers: Peers, on_change: Callable[[], None]) -> None:
        self._peers = peers
        self._on_change = on_change
        self._streaks = PerBackend(Streak)
        self._all_back_at = NEVER
        self._timed: set[Backend] = set()
        fleet.on(AttemptFailed, self._count)
        fleet.on(StreakEnded, lambda backend, _: self._streaks[backend].note_success())

    def has_any(self, now: float) -> bool:
        return now < self._all_back_at

    def is_ejected(self, backend: Backend, now: float) -> bool:
        return now < self._streaks[backend].ejected_until(backend.deaths)

    def note_success(self, backend: Backend) -> None:
        if (streak := self._streaks[backend]).has_begun:
            streak.note_success()
            self._peers.tell(StreakEnded(backend.column))

    def note_failure(self, failed: FailedAttempt) -> None:
        backend, sent_at = failed.backend, failed.at - failed.age
        news = AttemptFailed(backend.column, failed.deaths_before, failed.failure.kind, sent_at, failed.at)
        if news.deaths == backend.deaths:
            self._peers.tell(news)
            self._count(backend, news)

    def _count(self, backend: Backend, failed: AttemptFailed) -> None:
        if failed.deaths == backend.deaths:
            streak = self._streaks[backend]
            streak.note_failure(failed.kind, failed.deaths, failed.sent_at, failed.at)
            until = streak.ejected_until(backend.deaths)
            self._all_back_at = max(self._all_back_at, until)
            if until > failed.at and backend not in self._timed:
                self._timed.add(backend)
                self._on_change()
                self._announce_return(backend)

    def _announce_return(self, backend: Backend) -> None:
        if (time_left := self._streaks[backend].ejected_until(backend.deaths) - monotonic()) > 0:
            asyncio.get_running_loop().call_later(max(time_left, 0.01), self._announce_return, backend)
        else:
            self._timed.remove(backend)
            self._on_change()
