"""For how long a live backend that fails its requests is passed over."""

from proxy.apis.failures import FailureKind
from proxy.policy.evidence import NEVER

SHORTEST, LONGEST = 1.0, 30.0
FAILURES_IN_A_ROW = 3  # Fewer may be one odd request's.


class Streak:
    """Of one backend. Its engines are told apart by the deaths before them, and each has a clean record."""

    def __init__(self) -> None:
        self._deaths = self._failures = 0
        self._penalty, self._until = SHORTEST, NEVER

    @property
    def has_begun(self) -> bool:
        return self._failures > 0

    def ejected_until(self, deaths: int) -> float:
        return self._until if deaths == self._deaths else NEVER

    def note_success(self) -> None:
        self._failures, self._penalty = 0, SHORTEST

    def note_failure(self, kind: FailureKind, deaths: int, sent_at: float, now: float) -> None:
        if deaths != self._deaths:
            self._deaths, self._until = deaths, NEVER
            self.note_success()
        if kind is FailureKind.BUSY:
            self._until = max(self._until, now + SHORTEST)
        elif kind not in (FailureKind.STALLED, FailureKind.DRAINED):
            self._failures += 1
            if self._failures >= FAILURES_IN_A_ROW and sent_at >= self._until:
                self._until = now + self._penalty
                self._penalty = min(2 * self._penalty, LONGEST)
