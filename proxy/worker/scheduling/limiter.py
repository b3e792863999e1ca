"""Counts and limits the requests on each backend. One that is out of file descriptors gets fewer."""

import math
from dataclasses import dataclass
from time import monotonic

from structlog.typing import FilteringBoundLogger

from proxy.link.backend import Backend, Change
from proxy.link.fleet import Fleet
from proxy.link.per_backend import PerBackend
from proxy.policy.evidence import Canary
from proxy.policy.poison import LOG_LAG
from proxy.policy.state import UP, State

RAISE_EVERY = 2.0
FAILURES_ALONE = 5  # With one request at a time, the descriptors have leaked, and only a restart frees them.
_FAILED_CANARIES = (Canary.ERROR, Canary.LOST, Canary.UNANSWERED)


@dataclass(slots=True)
class _Room:
    occupied: int = 0
    limit: float = math.inf
    crowd: int = 0  # The load at which it first failed.
    lowered_at: float = 0.0
    changed_at: float = 0.0
    sightings: int = 0
    failures_alone: int = 0


def is_out_of_descriptors(backend: Backend) -> bool:
    return (
        backend.state in UP and backend.diagnosis is not None and backend.diagnosis.cause == "fd_exhaustion"
    )


class ConcurrencyLimiter:
    def __init__(self, fleet: Fleet, log: FilteringBoundLogger) -> None:
        self._fleet = fleet
        self._log = log
        self._rooms = PerBackend(_Room)
        fleet.subscribe(self._on_change)

    def has_room(self, backend: Backend) -> bool:
        room = self._rooms[backend]
        return room.occupied < room.limit and room.occupied < (backend.max_concurrent or math.inf)

    def load(self, backend: Backend) -> int:
        return self._rooms[backend].occupied

    def limit(self, backend: Backend) -> float:
        return min(self._rooms[backend].limit, backend.max_concurrent or math.inf)

    def enter(self, backend: Backend) -> None:
        self._rooms[backend].occupied += 1

    def leave(self, backend: Backend) -> None:
        self._rooms[backend].occupied -= 1

    def note_success(self, backend: Backend, load: int) -> None:
        room, now = self._rooms[backend], monotonic()
        room.failures_alone = 0
        # Only a limit that is in use has been shown to be safe.
        if max(load, room.occupied) >= room.limit and now - room.changed_at >= RAISE_EVERY:
            raised = room.limit + math.ceil(room.limit / 10)
            self._set_limit(backend, raised if raised <= 2 * room.crowd else math.inf)

    async def await_log(self, backend: Backend, sent_at: float) -> None:
        """The line that explains a failure comes by way of control, and so may trail it."""
        room = self._rooms[backend]

        def is_read() -> bool:
            found = backend.diagnosis if is_out_of_descriptors(backend) else None
            return found is None or sent_at < room.lowered_at or found.sightings > room.sightings

        await backend.changed.until(is_read, LOG_LAG)

    def lower_limit_if_crowded(self, backend: Backend, sent_at: float, load: int) -> bool:
        """Whether a live engine failed a request for want of descriptors. If so, it gets fewer."""
        room, found = self._rooms[backend], backend.diagnosis
        if found is None or not is_out_of_descriptors(backend):
            return False
        if sent_at < room.lowered_at:
            return True  # It was part of the crowd that has been thinned since.
        if found.sightings <= room.sightings:
            return False
        room.sightings, room.crowd = found.sightings, max(room.crowd, load)
        room.failures_alone += room.limit == 1
        room.lowered_at = monotonic()
        self._set_limit(backend, max(min(load, room.limit) // 2, 1))
        # A probe must fail too: one odd request could put those words into the log.
        if room.failures_alone >= FAILURES_ALONE and backend.evidence.canary in _FAILED_CANARIES:
            backend.condemn("it is out of file descriptors even with one request at a time")
        return True

    def _set_limit(self, backend: Backend, limit: float) -> None:
        room = self._rooms[backend]
        room.changed_at = monotonic()
        if limit != room.limit:
            room.limit = limit
            shown = None if limit == math.inf else int(limit)
            self._log.warning("concurrency limit", backend=backend.name, limit=shown)
            self._fleet.changed.fire()

    def _on_change(self, change: Change) -> None:
        if change.new is State.DEAD or change.is_planned_stop:
            room = self._rooms[change.backend]
            room.sightings = room.failures_alone = room.crowd = 0
            self._set_limit(change.backend, math.inf)
