"""A worker's copy of a backend: what control last said, and what the worker has seen since."""

import asyncio
from dataclasses import replace
from time import monotonic

from proxy.apis.failures import Failure, FailureKind
from proxy.apis.hop import Report
from proxy.link.backend import VERDICT_WAIT, Backend, Change
from proxy.link.fleet import Fleet
from proxy.link.messages import Condemn, Emptied, Failed, SidecarSaid, Update, WantProbes
from proxy.link.table import Table
from proxy.link.traffic import Traffic
from proxy.policy.evidence import NEVER, Evidence, Observations
from proxy.policy.state import State
from proxy.worker.copies.connection import ControlConnection

LONGEST_SUSPICION = 20.0  # With no word from control. A frozen one is replaced well before that.


class _CopiedEvidence(Evidence):
    def set_observed(self, observed: Observations) -> None:
        self._observed = observed


class BackendCopy(Backend):
    def __init__(self, first: Update, fleet: Fleet, table: Table, control: ControlConnection) -> None:
        assert first.snapshot is not None
        assert first.observed is not None
        super().__init__(first.backend, first.snapshot, Traffic(table, first.backend, first.run))
        self._fleet, self._table, self._control = fleet, table, control
        self._given, self._given_observed = first.snapshot, first.observed
        self._evidence = _CopiedEvidence(first.observed, self._traffic)
        self._traffic.begin_counting(is_new_backend=True)
        self._unheard: tuple[float, Failure] | None = None  # A report that control has yet to take up.
        self._canary_wanted_at = NEVER
        self._may_have_missed_orders = False

    @property
    def evidence(self) -> Evidence:
        return self._evidence

    def apply(self, update: Update) -> None:
        before, evidence = self._given, self._evidence
        self._given, self._given_observed = update.snapshot or before, update.observed or self._given_observed
        if self._may_have_missed_orders and self._given.deaths > before.deaths:
            self.evict_requests(Failure(FailureKind.DEAD, self._given.reason))
        self._may_have_missed_orders = False
        if update.run != self._traffic.run:
            self._traffic = Traffic(self._table, self.column, update.run, self._traffic)
            self._traffic.begin_counting(is_new_backend=False)
            self._evidence = _CopiedEvidence(self._given_observed, self._traffic)
            self._unheard, self._canary_wanted_at = None, NEVER
        self._review()
        if self._given.state is not before.state:
            self._fleet.announce(Change(self, before.state, self._given.state, self._given.reason, evidence))

    def evict_requests(self, failure: Failure) -> None:
        for lease in list(self._traffic.leases):
            lease.request.evict(failure)

    def meet_new_control(self) -> None:
        """What was said between the two controls may be lost, in either direction."""
        self._canary_wanted_at, self._may_have_missed_orders = NEVER, True
        if self._unheard:
            self._control.send(Failed(self.column, self._traffic.run, self._unheard[1], self._unheard[0]))

    def report(self, failure: Failure) -> None:
        """It is suspect here at once, so that no request waits for control to say so."""
        now = monotonic()
        self._control.send(Failed(self.column, self._traffic.run, failure, now))
        if self._unheard:
            self._unheard = self._unheard[0], failure
        elif self.state is State.READY:
            self._unheard = now, failure
            self.request_probes(canary=True)  # Control sends none for a backend that it suspects already.
            self._review()
            asyncio.get_running_loop().call_later(VERDICT_WAIT, self._keep_reviewing, now)

    def report_sidecar(self, report: Report | None) -> None:
        self._control.send(SidecarSaid(self.column, report))

    def request_probes(self, *, canary: bool) -> None:
        self._control.send(WantProbes(self.column, canary))
        if canary:
            self._canary_wanted_at = monotonic()
            self._combine()

    def condemn(self, reason: str) -> None:
        self._control.send(Condemn(self.column, self._traffic.run, reason))

    def note_emptied(self) -> None:
        self._control.send(Emptied(self.column))

    def _keep_reviewing(self, reported_at: float) -> None:
        if self._unheard and self._unheard[0] == reported_at:
            self._review()
            asyncio.get_running_loop().call_later(VERDICT_WAIT, self._keep_reviewing, reported_at)

    def _review(self) -> None:
        was_unheard = self._unheard is not None
        self._combine()
        if was_unheard:
            self._fleet.changed.fire()
        self.changed.fire()

    def _combine(self) -> None:
        snapshot, observed = self._given, self._given_observed
        if self._unheard:
            at, failure = self._unheard
            age = monotonic() - at
            if observed.reported_at >= at or snapshot.state is not State.READY or age > LONGEST_SUSPICION:
                self._unheard = None
            else:
                # With no probe to ask, a refused connection stands for one. Requests then wait for a restart.
                is_gone = failure.kind is FailureKind.UNREACHABLE and age > VERDICT_WAIT / 2
                snapshot = replace(snapshot, state=State.SUSPECT)
                observed = replace(observed, suspected_at=at, health_failures=int(is_gone))
        if self._canary_wanted_at > observed.canary_wanted_at:
            observed = replace(observed, canary_wanted_at=self._canary_wanted_at)
        self._snapshot = snapshot
        self._evidence.set_observed(observed)
