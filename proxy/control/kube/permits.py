"""Permits to kill for silence that outlive an evicted pod, and that Leases share among Lifelines."""

import asyncio
import random
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from urllib.parse import urlsplit

from structlog.typing import FilteringBoundLogger

from proxy.config import Settings
from proxy.control.kube.api import ApiError
from proxy.control.kube.leases import Leases
from proxy.control.supervise.permits import KillPermits
from proxy.control.supervise.preflight import THIS_MACHINE
from proxy.link.backend import Backend, Change
from proxy.link.fleet import Fleet
from proxy.policy.state import State
from proxy.runtime.isolation import contained
from proxy.runtime.notifier import Notifier

RETRY_AFTER = 2.0
USE_WITHIN = 2.0  # A supervisor that wants its permit takes it at once.
CLOSE_TIMEOUT = 2.0


@dataclass(eq=False, slots=True)
class _Claim:
    backend: Backend
    engine: str
    is_granted: bool
    has_lease: bool = False
    is_used: bool = False
    is_over: bool = False
    # Those who were there when it was granted, and so cannot be the pod's replacement.
    peers: set[Backend] = field(default_factory=set)
    awaits_successor: bool = False


class ClusterPermits(KillPermits):
    def __init__(
        self, fleet: Fleet, leases: Leases | None, holder: str, settings: Settings, log: FilteringBoundLogger
    ) -> None:
        super().__init__(fleet, settings.restart.max_concurrent)
        if leases is not None:
            self.setting = "kubernetes.leases"
        self._fleet = fleet
        self._leases = leases
        self._holder = holder
        self._settings = settings.kubernetes
        self._log = log
        self._claims: dict[Backend, _Claim] = {}
        self._new_claims: asyncio.Queue[_Claim] = asyncio.Queue()
        self._claim_changed = Notifier()
        self._turn = asyncio.Lock()

    @property
    def leases_held(self) -> int:
        return sum(claim.has_lease for claim in self._claims.values())

    def take(self, backend: Backend) -> bool:
        claim = self._claims.get(backend)
        if claim is None and (self._leases or self._has_room()):
            claim = self._claims[backend] = _Claim(backend, self._engine_of(backend), not self._leases)
            self._new_claims.put_nowait(claim)
        if claim is None:
            return False
        if claim.is_granted and not claim.is_used:
            claim.is_used, claim.peers = True, set(self._fleet.backends)
        self._claim_changed.fire()
        return claim.is_granted

    def release(self, backend: Backend) -> None:
        if claim := self._claims.get(backend):
            self._end(claim)

    async def run(self) -> None:
        """Until cancelled."""
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(self._keep(await self._new_claims.get()))

    async def close(self) -> None:
        """A Lease stays held if its engine's restart goes on without this Lifeline."""
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(CLOSE_TIMEOUT):
                for claim in list(self._claims.values()):
                    goes_on = claim.is_used and not _is_local(claim.backend)
                    if self._leases and claim.has_lease and not goes_on:
                        await self._leases.release(claim.engine)

    async def _keep(self, claim: _Claim) -> None:
        with contained():
            await self._hold(claim)
        self._end(claim)  # After a bug, the supervisor claims again.

    async def _hold(self, claim: _Claim) -> None:
        if self._leases:
            await self._acquire(claim, self._leases)
        deadline = monotonic() + self._settings.lease_duration
        await self._claim_changed.until(lambda: claim.is_used or claim.is_over, USE_WITHIN)
        if claim.is_used:
            await self._claim_changed.until(lambda: claim.is_over, deadline - monotonic())
        self._end(claim)
        if self._leases:  # Even without `has_lease`: a write that timed out may have arrived.
            await self._give_back(claim, self._leases, deadline)

    async def _acquire(self, claim: _Claim, leases: Leases) -> None:
        log, gives_up_at = self._log.bind(backend=claim.backend.name), None
        while not claim.is_over:
            try:
                async with self._turn:
                    claim.has_lease = not claim.is_over and await leases.take(claim.engine)
                gives_up_at = None
            except ApiError as error:
                if gives_up_at is None:
                    # Spread out, since every other Lifeline may be in the same position.
                    timeout = self._settings.lease_patience * random.uniform(1, 2)
                    gives_up_at = monotonic() + timeout
                    log.warning("cannot take a Lease", reason=str(error), going_without_in=round(timeout))
            if claim.has_lease or (gives_up_at and monotonic() >= gives_up_at and self._has_room()):
                log.info("took a Lease" if claim.has_lease else "going ahead without a Lease")
                claim.is_granted = True
                self.changed.fire()
                return
            await self._claim_changed.until(lambda: claim.is_over, RETRY_AFTER * random.uniform(0.5, 1))

    async def _give_back(self, claim: _Claim, leases: Leases, deadline: float) -> None:
        delay = RETRY_AFTER
        while monotonic() < deadline:
            with suppress(ApiError):
                async with self._turn:
                    # A later claim for the same engine takes the Lease over.
                    if claim.backend in self._claims or await leases.release(claim.engine):
                        return
            await asyncio.sleep(delay)
            delay = min(2 * delay, 30)

    def _has_room(self) -> bool:
        return sum(claim.is_granted for claim in self._claims.values()) < self._limit

    def _end(self, claim: _Claim) -> None:
        if not claim.is_over:
            claim.is_over = True
            del self._claims[claim.backend]
            self._claim_changed.fire()
            self.changed.fire()

    def _engine_of(self, backend: Backend) -> str:
        """Every sidecar has its engine at the same address."""
        return f"{self._holder}/{backend.name}" if _is_local(backend) else backend.identity

    def _on_change(self, change: Change) -> None:
        backend = change.backend
        if claim := self._claims.get(backend):
            if change.new is State.DRAINING and claim.is_used:
                claim.awaits_successor = True
            elif change.new not in (State.RESTARTING, State.STARTING):
                self._end(claim)
        elif change.new is State.READY and change.old is State.STARTING:
            waiting = [claim for claim in self._claims.values() if claim.is_used and claim.awaits_successor]
            if relieved := next((claim for claim in waiting if backend not in claim.peers), None):
                self._end(relieved)
            for claim in waiting:  # It replaces one pod only.
                claim.peers.add(backend)


def _is_local(backend: Backend) -> bool:
    return backend.supervised or urlsplit(backend.identity).hostname in {*THIS_MACHINE, "::1"}
