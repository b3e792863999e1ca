"""Counts and limits all workers' requests on each backend. One that is out of file descriptors gets fewer."""

import math
from functools import cache, partial
from time import monotonic

from msgspec import Struct
from structlog.typing import FilteringBoundLogger

from proxy.link.backend import Backend, Change
from proxy.link.cells import REQUESTS
from proxy.link.per_backend import PerBackend
from proxy.policy.evidence import Canary
from proxy.policy.poison import LOG_LAG
from proxy.policy.state import UP, State
from proxy.worker.copies.fleet import FleetCopy
from proxy.worker.shared.peers import Peers

RAISE_EVERY = 2.0
FAILURES_ALONE = 5  # With one request at a time, the descriptors have leaked, and only a restart frees them.
_FAILED_CANARIES = (Canary.ERROR, Canary.LOST, Canary.UNANSWERED)


class DescriptorLimit(Struct):
    """Of one backend. A worker that changes it tells the others, and the latest change stands."""

    backend: int = 0
    deaths: int = 0
    set_by: int = 0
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
    def __init__(self, fleet: FleetCopy, peers: Peers, log: FilteringBoundLogger) -> None:
        self._fleet, self._peers, self._log = fleet, peers, log
        self._requests = cache(partial(peers.count, REQUESTS))  # By column.
        self._limits = PerBackend(DescriptorLimit)
        fleet.subscribe(self._on_change)
        fleet.on(DescriptorLimit, self._adopt)

    def load(self, backend: Backend) -> int:
        return self._requests(backend.column).total

    def limit(self, backend: Backend) -> float:
        return min(self._limits[backend].limit, backend.max_concurrent or math.inf)

    def enter(self, backend: Backend, *, is_limited: bool) -> bool:
        """False if there is no room."""
        return self._requests(backend.column).take(self.limit(backend) if is_limited else math.inf)

    def leave(self, backend: Backend) -> None:
        self._requests(backend.column).add(-1)

    def note_success(self, backend: Backend, load: int) -> None:
        known = self._limits[backend]
        if known.limit == math.inf:
            return
        had_failures, known.failures_alone = known.failures_alone, 0
        # Only a limit that is in use has been shown to be safe.
        if max(load, self.load(backend)) >= known.limit and monotonic() - known.changed_at >= RAISE_EVERY:
            raised = known.limit + math.ceil(known.limit / 10)
            self._set_limit(backend, raised if raised <= 2 * known.crowd else math.inf)
        elif had_failures:
            self._peers.tell(known)

    async def await_log(self, backend: Backend, sent_at: float) -> None:
        """The line that explains a failure comes by way of control, and so may trail it."""

        def is_read() -> bool:
            known, found = (
                self._limits[backend],
                backend.diagnosis if is_out_of_descriptors(backend) else None,
            )
            return found is None or sent_at < known.lowered_at or found.sightings > known.sightings

        await backend.changed.until(is_read, LOG_LAG)

    def lower_limit_if_crowded(self, backend: Backend, sent_at: float, load: int) -> bool:
        """Whether a live engine failed a request for want of descriptors. If so, it gets fewer."""
        known, found = self._limits[backend], backend.diagnosis
        if found is None or not is_out_of_descriptors(backend):
            return False
        if sent_at < known.lowered_at:
            return True  # It was part of the crowd that has been thinned since.
        if found.sightings <= known.sightings:
            return False
        known.sightings, known.crowd = found.sightings, max(known.crowd, load)
        known.failures_alone += known.limit == 1
        known.lowered_at = monotonic()
        self._set_limit(backend, max(min(load, known.limit) // 2, 1))
        # A probe must fail too: one odd request could put those words into the log.
        if known.failures_alone >= FAILURES_ALONE and backend.evidence.canary in _FAILED_CANARIES:
            backend.condemn("it is out of file descriptors even with one request at a time")
        return True

    def _set_limit(self, backend: Backend, limit: float) -> None:
        known = self._limits[backend]
        known.backend, known.deaths, known.set_by = backend.column, backend.deaths, self._peers.number
        before, known.limit, known.changed_at = known.limit, limit, monotonic()
        self._peers.tell(known)
        if limit != before:
            self._show(backend, limit)
            self._fleet.changed.fire()

    def _adopt(self, backend: Backend, told: DescriptorLimit) -> None:
        known = self._limits[backend]
        if told.deaths == backend.deaths and told.changed_at >= known.changed_at:
            self._limits[backend] = told
            backend.changed.fire()
            if told.limit != known.limit:
                self._fleet.changed.fire()

    def _on_change(self, change: Change) -> None:
        if change.new is State.DEAD or change.is_planned_stop:
            known = self._limits[change.backend]
            self._limits[change.backend] = DescriptorLimit(
                lowered_at=known.lowered_at, changed_at=monotonic()
            )
            if known.limit != math.inf:
                if known.set_by == self._peers.number:  # Every worker sees the change, and one line will do.
                    self._show(change.backend, math.inf)
                self._fleet.changed.fire()

    def _show(self, backend: Backend, limit: float) -> None:
        shown = None if limit == math.inf else int(limit)
        self._log.warning("concurrency limit", backend=backend.name, limit=shown)
