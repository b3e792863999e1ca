"""Tells a client that gave up on a failing engine from one that left a healthy engine."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from time import monotonic

from proxy.link.backend import Backend
from proxy.link.incidents import Encounter, Fate, Result
from proxy.link.per_backend import PerBackend
from proxy.policy.state import State
from proxy.worker.call import Call
from proxy.worker.record.outcomes import result_of

MAX_UNDECIDED = 10_000  # For each backend.
SHORTEST_WAIT = 0.25  # A client that had output this recently was not waiting.


@dataclass(frozen=True, slots=True)
class _Undecided:
    result: Result
    encounter: Encounter


def left_an_outage(call: Call) -> bool:
    """Whether it is known, as the client leaves, that its request was waiting for an engine."""
    if call.response.status == HTTPStatus.SWITCHING_PROTOCOLS:
        return False
    if call.history.awaits_engine:
        return True
    backends = _waited_for(call)
    return bool(backends) and all(each.is_stalled or each.state is State.SLEEPING for each in backends)


def encounters_on_leaving(call: Call) -> list[Encounter]:
    return [Encounter(backend, backend.deaths, monotonic()) for backend in _waited_for(call)]


def _waited_for(call: Call) -> list[Backend]:
    """The backend that had the request, or those that it queued for."""
    if call.request.route.task is None or call.history.awaits_engine:
        return []
    if call.history.backend is not None:
        return [call.history.backend]
    return call.pool.available() if call.clock.has_queued else []


class SilentHangUps:
    """A freeze is known only seconds after it begins, so a hang-up in a silence is judged by what follows."""

    def __init__(self, count_loss: Callable[[Result, list[Encounter]], None]) -> None:
        self._count_loss = count_loss
        self._undecided: PerBackend[deque[_Undecided] | None] = PerBackend(lambda: None)

    def note(self, call: Call) -> None:
        encounters = encounters_on_leaving(call)
        if len(encounters) != 1:
            return
        [encounter] = encounters
        backend = encounter.backend
        if encounter.at - max(backend.evidence.progress_at, call.request.started) < SHORTEST_WAIT:
            return
        if (undecided := self._undecided[backend]) is None:
            undecided = self._undecided[backend] = deque(maxlen=MAX_UNDECIDED)
            backend.changed.watch(partial(self._review, backend, undecided))
        undecided.append(_Undecided(result_of(call, Fate.LOST), encounter))
        backend.liveness_since(encounter.at)  # An engine that is now idle shows progress only if asked.

    def _review(self, backend: Backend, undecided: deque[_Undecided]) -> None:
        down_since = backend.down_since
        well_until = backend.evidence.progress_at if down_since is None else down_since
        while undecided and undecided[0].encounter.at < well_until:
            undecided.popleft()
        while undecided and down_since is not None:
            lost = undecided.popleft()
            self._count_loss(lost.result, [lost.encounter])
