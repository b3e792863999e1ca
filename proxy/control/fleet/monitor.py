"""Watches one backend: runs the probes that are due and applies the judge's verdicts."""

import asyncio
import math
from contextlib import suppress
from time import monotonic

from structlog.typing import FilteringBoundLogger

from proxy.apis.failures import Failure, FailureKind
from proxy.config import HealthSettings
from proxy.control.fleet.probes import Probes
from proxy.engine.client import EngineClient
from proxy.link.backend import Backend, Drain
from proxy.link.fleet import Fleet
from proxy.policy.evidence import NEVER, Canary, Evidence, Health
from proxy.policy.health import (
    has_overslept,
    is_overdue,
    is_stall_proven,
    is_stalled,
    judge,
    last_progress_of_stall,
)
from proxy.policy.probes import Probe, due_probes, tick
from proxy.policy.sidecar import describe, gist, heed
from proxy.policy.state import DOWN, State
from proxy.runtime.isolation import contained

# Waking this much too late means that Lifeline was stopped, and saw nothing meanwhile.
OWN_PAUSE = 0.5
_STALLED = Failure(FailureKind.STALLED, "no progress, and another replica is ready")
_DRAINED = Failure(FailureKind.DRAINED, "its backend is being drained")


class Monitor:
    def __init__(
        self,
        backend: Backend,
        fleet: Fleet,
        client: EngineClient,
        settings: HealthSettings,
        log: FilteringBoundLogger,
    ) -> None:
        self._backend = backend
        self._fleet = fleet
        self._client = client
        self._settings = settings
        self._log = log.bind(backend=backend.name)
        self._warned: set[str] = set()
        self._look_by = self._resumed_at = NEVER
        self._heard: object = None

    async def run(self) -> None:
        backend = self._backend
        while True:
            await backend.changed.until(self._is_watched, None)
            async with asyncio.TaskGroup() as group:
                running: dict[Probe, asyncio.Task[None]] = {}
                await self._watch_one_life(group, running)
                for task in running.values():
                    task.cancel()

    def _is_watched(self) -> bool:
        backend = self._backend
        if not backend.url:  # Its pod has no address yet.
            return False
        if backend.state in DOWN:
            return backend.may_return and not backend.condemned
        return backend.state is not State.DRAINING

    async def _watch_one_life(
        self, group: asyncio.TaskGroup, running: dict[Probe, asyncio.Task[None]]
    ) -> None:
        backend, settings = self._backend, self._settings
        evidence, probes = backend.evidence, Probes(backend, self._client, settings)
        self._look_by = monotonic()
        while backend.evidence is evidence and self._is_watched():
            now = self._read_clock(evidence)
            if self._old_engine_has_left(evidence):
                backend.evidence = Evidence(born_at=evidence.born_at, is_new=True)
                return
            if not evidence.asleep and is_stall_proven(evidence, now, settings):
                evidence.record_stall(now)
            evidence.down_since = last_progress_of_stall(evidence, now, settings)
            backend.borrowed_key.review(backend.leases if probes.lacks_key else (), evidence.progress_at, now)
            self._follow_sidecar(evidence, now)
            verdict = judge(backend.state, evidence, now, settings)
            if backend.sidecar:
                verdict = heed(backend.sidecar, backend.state, verdict)
            if verdict and verdict.state is not backend.state:
                backend.move(verdict.state, verdict.reason, hung=verdict.hung)
                continue
            with contained():  # Without the probes below, a healthy engine would look silent.
                self._attend_to_waiting_requests(evidence, now)
            for probe in due_probes(backend.state, evidence, now, settings):
                is_idle = probe not in running or running[probe].done()
                if is_idle and (probe is Probe.HEALTH or self._takes_requests()):
                    running[probe] = group.create_task(self._probe(probe, probes, evidence))
            backend.changed.fire()
            if backend.state is State.SUSPECT:
                self._fleet.changed.fire()
            backend.attention.clear()
            self._look_by = now + tick(evidence, now, settings)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._look_by - now):
                    await backend.attention.wait()

    def _follow_sidecar(self, evidence: Evidence, now: float) -> None:
        backend, report = self._backend, self._backend.sidecar
        if report and report.state == "draining":
            evidence.watching_since = now  # No canary can explain a silence.
        if gist(report) == self._heard:
            return
        self._heard = gist(report)
        if report is None or report.state != "draining":
            self._fleet.undrain(backend, Drain.SIDECAR)
        elif Drain.SIDECAR not in backend.drains:
            self._fleet.drain(backend, Drain.SIDECAR, math.inf)  # The sidecar has a deadline of its own.
        if report is not None and report.is_down:
            self._log.info(describe(report), restarting=report.restarting)
        self._fleet.changed.fire()

    def _takes_requests(self) -> bool:
        return self._backend.sidecar is None or self._backend.sidecar.is_in_service

    def _old_engine_has_left(self, evidence: Evidence) -> bool:
        awaited = self._backend.state is State.STARTING and evidence.lingers_until is not None
        return awaited and evidence.health in (Health.UNREACHABLE, Health.NO_ROUTE)

    def _read_clock(self, evidence: Evidence) -> float:
        now = monotonic()
        if now - self._look_by > OWN_PAUSE:
            evidence.discount(self._look_by, now)
            self._look_by = self._resumed_at = now
        return now

    async def _probe(self, probe: Probe, probes: Probes, evidence: Evidence) -> None:
        started = monotonic()
        if probe is Probe.HEALTH:
            health, detail = Health.UNKNOWN, ""
            with contained():
                health, detail = await probes.health()
            # A deadline that passed while Lifeline was stopped is no fault of the engine's.
            self._read_clock(evidence)
            if health is not Health.SILENT or started >= self._resumed_at:
                evidence.record_health(health, detail, started)
            if health is Health.ODD or (health is not Health.OK and self._waits_for_a_stranger()):
                self._warn_once(f"{detail}; waiting for the engine. Check its address if this lasts")
        elif probe is Probe.STATS:
            stats = None
            with contained():
                stats = await probes.stats()
            if stats:
                evidence.record_stats(stats, started)
            else:
                evidence.record_no_stats(started)
        else:
            evidence.record_canary_sent(started)
            canary = Canary.INCONCLUSIVE  # A bug here must not look like an engine that never answers.
            with contained():
                canary = await probes.canary()
            evidence.record_canary(canary, started, monotonic())
            # A sidecar turns canaries away whenever its engine is in trouble, and has canaries of its own.
            if evidence.canary is Canary.INCONCLUSIVE and (probes.lacks_key or not self._backend.has_sidecar):
                advice = ". Does it need health.api_key?" if probes.lacks_key else ""
                self._warn_once(f"a canary proved nothing, so only traffic can show a hang{advice}")
        self._backend.attention.set()

    def _waits_for_a_stranger(self) -> bool:
        backend = self._backend
        return backend.state is State.STARTING and not (
            backend.supervised or backend.deaths or backend.sidecar
        )

    def _attend_to_waiting_requests(self, evidence: Evidence, now: float) -> None:
        backend, settings = self._backend, self._settings
        if not backend.leases:
            return
        if backend.drains and now >= min(backend.drains.values()):
            for lease in list(backend.leases):
                lease.request.offer_move(_DRAINED)
        if backend.state is State.SLEEPING or is_stalled(evidence, now, settings):
            for lease in list(backend.leases):
                lease.request.offer_move(_STALLED)
            # Asleep, or with nothing to confirm a hang, the engine is spared. Its requests still end.
            is_late = has_overslept if backend.state is State.SLEEPING else is_overdue
            if is_late(evidence, now, settings):
                failure = Failure(FailureKind.STALLED, f"no progress for {evidence.silence(now):.0f}s")
                for lease in list(backend.leases):
                    lease.request.evict(failure)
        elif evidence.silence(now) >= settings.stall_after:
            self._warn_once("no progress, but without engine metrics a hang looks like a long queue")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._log.warning(message, url=self._backend.url)
