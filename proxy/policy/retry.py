"""Whether a request that failed is tried again."""

from collections import deque
from dataclasses import dataclass

from proxy.apis.errors import Code
from proxy.apis.failures import Failure, FailureKind
from proxy.config import Settings

WINDOW = 10  # Seconds for which a request earns a share of a retry.


@dataclass(frozen=True, slots=True)
class RetryFacts:
    """Of a request whose attempt has just failed."""

    kind: FailureKind
    attempts: int = 1
    free_attempts: int = 0
    is_safe_to_repeat: bool = True
    is_hop: bool = False
    why_not_resumable: str | None = None  # Only if the client has part of the answer.
    has_untried_backend: bool = True
    queued_in_sidecars: float = 0.0  # Seconds.


def why_not_to_retry(facts: RetryFacts, settings: Settings) -> str | None:
    """A sentence for the client, or None if it is to be tried again."""
    if not facts.is_safe_to_repeat:
        return "It has side effects, so it was not sent again."
    if facts.is_hop:
        return "Its sender decides whether to retry."
    if facts.why_not_resumable:
        return facts.why_not_resumable
    if facts.attempts - facts.free_attempts >= settings.retry.max_attempts:
        return f"All {facts.attempts} attempts failed." if facts.attempts > 1 else "Retries are off."
    if facts.kind is FailureKind.BUSY and not facts.has_untried_backend:
        return "Every replica is busy."
    # Each sidecar has a queue of its own, and the waits in them must not add up.
    if facts.kind is FailureKind.BUSY and facts.queued_in_sidecars >= settings.admission.queue_timeout > 0:
        return "It has waited long enough in the sidecars' queues."
    return None


def blames_engine(failure: Failure) -> bool:
    """Whether it is grounds for a probe. A stall is the monitor's own finding."""
    is_sidecars_bug = failure.relayed is not None and failure.relayed.code == Code.INTERNAL_ERROR.label
    return not (
        is_sidecars_bug or failure.kind in (FailureKind.BUSY, FailureKind.STALLED, FailureKind.DRAINED)
    )


def reached_no_engine(failure: Failure) -> bool:
    """Whether a request that was sent got no further than a paused server, or a sidecar."""
    if failure.relayed is None or failure.relayed.reached:
        return failure.kind is FailureKind.PAUSED
    return failure.kind in (FailureKind.PAUSED, FailureKind.UNREACHABLE, FailureKind.DRAINED)


class RetryBudget:
    """Limits retries after errors of live engines, so that a bad spell cannot multiply their load."""

    def __init__(self, ratio: float, per_second: float) -> None:
        self._ratio = ratio
        self._per_second = per_second
        # A reserve of one second's worth covers quiet spells. Any rate at all must add up to a retry.
        self._reserve_size = max(per_second, 1.0) if per_second else 0.0
        self._reserve = self._reserve_size
        self._refilled_at = 0.0
        self._earned: deque[list[float]] = deque()  # [second, retries], oldest first.

    def deposit(self, now: float) -> None:
        second = now // 1
        if not self._earned or self._earned[-1][0] != second:
            self._expire(now)
            self._earned.append([second, 0.0])
        self._earned[-1][1] += self._ratio

    def withdraw(self, now: float) -> bool:
        self._expire(now)
        self._reserve = min(self._reserve + (now - self._refilled_at) * self._per_second, self._reserve_size)
        self._refilled_at = now
        if sum(amount for _, amount in self._earned) + self._reserve < 1 - 1e-9:
            return False
        owed = 1.0
        for entry in self._earned:
            paid = min(entry[1], owed)
            entry[1] -= paid
            owed -= paid
        self._reserve -= owed
        return True

    def _expire(self, now: float) -> None:
        while self._earned and self._earned[0][0] <= now - WINDOW:
            self._earned.popleft()
