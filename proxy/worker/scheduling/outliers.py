"""Passes over live backends that fail their work. They hold little, and would attract it all."""

import asyncio
from collections.abc import Callable
from time import monotonic

from proxy.link.backend import Backend
from proxy.link.per_backend import PerBackend
from proxy.policy.evidence import NEVER
from proxy.policy.outliers import Streak
from proxy.worker.history import FailedAttempt


class OutlierDetector:
    def __init__(self, on_return: Callable[[], None]) -> None:
        self._on_return = on_return
        self._streaks = PerBackend(Streak)
        self._all_back_at = NEVER
        self._timed: set[Backend] = set()

    def has_any(self, now: float) -> bool:
        return now < self._all_back_at

    def is_ejected(self, backend: Backend, now: float) -> bool:
        return now < self._streaks[backend].ejected_until(backend.deaths)

    def note_success(self, backend: Backend) -> None:
        self._streaks[backend].note_success()

    def note_failure(self, failed: FailedAttempt) -> None:
        backend = failed.backend
        if failed.deaths_before == backend.deaths:
            streak = self._streaks[backend]
            streak.note_failure(failed.failure.kind, backend.deaths, failed.at - failed.age, failed.at)
            until = streak.ejected_until(backend.deaths)
            self._all_back_at = max(self._all_back_at, until)
            if until > failed.at and backend not in self._timed:
                self._timed.add(backend)
                self._announce_return(backend)

    def _announce_return(self, backend: Backend) -> None:
        if (time_left := self._streaks[backend].ejected_until(backend.deaths) - monotonic()) > 0:
            asyncio.get_running_loop().call_later(max(time_left, 0.01), self._announce_return, backend)
        else:
            self._timed.remove(backend)
            self._on_return()
