"""Limits retries after errors of live engines, so that a bad spell cannot multiply their load."""

from collections import deque

WINDOW = 10  # Seconds for which a request earns a share of a retry.


class RetryBudget:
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
