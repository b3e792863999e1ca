"""Keeps a continuation within the client's grammar, which an engine could only start over.

The model goes on without it, and its text is checked before the client gets it. Where it strays, the leg ends
unseen, and the next one is told the ways on from there.
"""

import asyncio

from proxy.apis.failures import MismatchError
from proxy.apis.grammar import Checker, Constraint, Step

MOST_IDLE_LEGS = 3  # In a row. The engine ignores what it is told.


class StrayError(Exception):
    """The event does not fit the grammar."""


class Steering:
    """For one choice, over all its legs."""

    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint
        self._checker: Checker | None = None
        self._said = ""  # By the latest leg, from the answer's start.
        self._has_strayed = False
        self._furthest = self._idle_legs = 0

    async def begin_leg(self, delivered: str, pending: str) -> Step | None:
        """What the leg must begin with, if the last one strayed. Raises MismatchError."""
        step, before = None, delivered + pending
        if self._has_strayed:
            checker = await asyncio.to_thread(Checker, self._constraint, before)
            step = await asyncio.to_thread(checker.next_step, self._said[len(before) :])
            reached = len(before) + len(step.valid)
            self._idle_legs = 0 if reached > self._furthest else self._idle_legs + 1
            self._furthest = max(reached, self._furthest)
            if self._idle_legs >= MOST_IDLE_LEGS:
                self._idle_legs = 0
                raise MismatchError("the engine does not keep to a constraint", engine_refused=True)
        self._checker = await asyncio.to_thread(Checker, self._constraint, delivered)
        self._said, self._has_strayed = delivered, False
        return step

    def check(self, text: str, *, is_last: bool) -> None:
        """Raises StrayError."""
        assert self._checker is not None
        self._said += text
        if not self._checker.accept(text) or (is_last and not self._checker.is_complete):
            self._has_strayed = True
            raise StrayError
