"""Which live backends to pass over. One that fails its work holds little, and would attract it all."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from proxy.apis.failures import FailureKind
from proxy.link.backend import Backend
from proxy.link.per_backend import PerBackend
from proxy.policy.evidence import NEVER
from proxy.worker.call import FailedAttempt

SHORTEST, LONGEST = 1.0, 30.0
FAILURES_IN_A_ROW = 3  # Fewer may be one odd request's.
_BLAMELESS = (FailureKind.STALLED, FailureKind.DRAINED)


@dataclass(slots=True)
class _Streak:
    deaths: int = 0  # A new engine has a clean record.
    failures: int = 0
    penalty: float = SHORTEST
    shunned_until: float = NEVER
    is_timed: bool = False


class OutlierDetector:
    def __init__(self, on_pardon: Callable[[], None]) -> None:
        self.all_pardoned_at = NEVER
        self._on_pardon = on_pardon
        self._streaks = PerBackend(_Streak)

    def is_shunned(self, backend: Backend, now: float) -> bool:
        return now < self._streak(backend).shunned_until

    def note_success(self, backend: Backend) -> None:
        streak = self._streak(backend)
        streak.failures, streak.penalty = 0, SHORTEST

    def note_setback(self, setback: FailedAttempt) -> None:
        streak, kind = self._streak(setback.backend), setback.failure.kind
        if kind is FailureKind.BUSY:
            streak.shunned_until = max(streak.shunned_until, setback.at + SHORTEST)
        elif kind not in _BLAMELESS and setback.deaths_before == streak.deaths:
            streak.failures += 1
            was_sent_since = setback.at - setback.visit.age >= streak.shunned_until
            if streak.failures >= FAILURES_IN_A_ROW and was_sent_since:
                streak.shunned_until = setback.at + streak.penalty
                streak.penalty = min(2 * streak.penalty, LONGEST)
        self.all_pardoned_at = max(self.all_pardoned_at, streak.shunned_until)
        if not streak.is_timed and streak.shunned_until > setback.at:
            self._pardon_when_due(streak)

    def _pardon_when_due(self, streak: _Streak) -> None:
        time_left = streak.shunned_until - monotonic()
        streak.is_timed = time_left > 0
        if streak.is_timed:
            asyncio.get_running_loop().call_later(max(time_left, 0.01), self._pardon_when_due, streak)
        else:
            self._on_pardon()

    def _streak(self, backend: Backend) -> _Streak:
        streak = self._streaks[backend]
        if streak.deaths != backend.deaths:
            streak = self._streaks[backend] = _Streak(backend.deaths)
        return streak
