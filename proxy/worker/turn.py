"""A request's turn on a backend: how it gets one, and who hears how it went."""

import math
from dataclasses import dataclass

from proxy.link.backend import Backend
from proxy.worker.call import Call, FailedAttempt
from proxy.worker.limiter import ConcurrencyLimiter
from proxy.worker.pacer import Slot
from proxy.worker.poison.detector import PoisonDetector
from proxy.worker.scheduler import Scheduler


@dataclass(slots=True)
class Turn:
    call: Call
    backend: Backend
    load: int
    slot: Slot | None
    poison: PoisonDetector
    is_on_trial: bool = False

    def note_progress(self, events: float) -> None:
        if self.slot is not None:
            self.slot.release()
        if self.is_on_trial:
            self.is_on_trial = not self.poison.note_progress(self.call, events)


class Usher:
    def __init__(self, picker: Scheduler, poison: PoisonDetector, crowding: ConcurrencyLimiter) -> None:
        self.picker = picker
        self.poison = poison
        self.crowding = crowding

    async def begin_turn(self, call: Call) -> Turn:
        """Raises ProxyError."""
        while True:
            if strike := self.poison.last_strike(call):
                await self.poison.await_turn(call, strike)
                if self.poison.last_strike(call) is not strike:
                    continue
            backend, slot = await self.picker.pick(call)
            turn = Turn(call, backend, self.crowding.load(backend), slot, self.poison, strike is not None)
            may_go = False
            try:
                # While it waited for a seat, a copy of it may have killed an engine.
                if self.poison.last_strike(call) is strike:
                    may_go = not strike or await self.poison.begin_trial(call, backend, strike)
            finally:
                if not may_go:
                    self.end_turn(turn)
            if may_go:
                return turn

    def end_turn(self, turn: Turn) -> None:
        if turn.call.fingerprint:
            self.poison.end_trial(turn.call, turn.backend)
        self.picker.leave(turn.call, turn.backend)
        if turn.slot is not None:
            turn.slot.release()

    def note_success(self, turn: Turn) -> None:
        self.crowding.note_success(turn.backend, turn.load)
        self.picker.standing.note_success(turn.backend)
        turn.note_progress(math.inf)

    def note_setback(self, call: Call, setback: FailedAttempt) -> None:
        call.note_setback(setback)
        self.picker.standing.note_setback(setback)
        self.poison.note_failure(call, setback)
