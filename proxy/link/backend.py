"""One backend: its state, the requests on it, and the questions that they may ask about it."""

import asyncio
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from time import monotonic
from typing import Any

from proxy.apis.failures import Failure, FailureKind
from proxy.apis.hop import Report
from proxy.apis.routes import Task
from proxy.diagnose.diagnosis import Diagnosis
from proxy.link.borrowed_key import BorrowedKey
from proxy.link.lease import Lease
from proxy.policy.evidence import NEVER, Canary, Evidence, Health
from proxy.policy.health import HEALTH_LAG, Liveness, is_settled, is_sinking, liveness, outage_start
from proxy.policy.sidecar import gist, is_brought_back
from proxy.policy.state import DOWN, UP, State, check_move
from proxy.runtime.notifier import Notifier

VERDICT_WAIT = 1.0


class Drain(StrEnum):
    """Why a backend gets no new requests, whatever its engine's state."""

    OPERATOR = "operator"
    RESTART = "restart"  # It will be back, so requests may wait for it.
    LEAVING = "leaving"
    SIDECAR = "sidecar"  # The Lifeline at this address is draining.


@dataclass(frozen=True, slots=True)
class Change:
    backend: "Backend"
    old: State
    new: State
    reason: str
    outage: float | None  # Seconds since the last progress before a death, when this change ends one.
    hung: bool = False
    is_expected: bool = False  # The engine stopped while it was idle and in an operator's hands.

    @property
    def is_death(self) -> bool:
        return self.new is State.DEAD and self.old in UP

    @property
    def is_planned_stop(self) -> bool:
        """An operator is replacing an engine that has not died."""
        return self.new is State.RESTARTING and self.old not in DOWN


class Backend:
    def __init__(
        self,
        name: str,
        url: str,
        announce: Callable[[Change], None],
        *,
        probe_key: str | None,
        supervised: bool,
    ) -> None:
        self.name = name
        self.url = url
        self.identity = url or name  # The same in every Lifeline that fronts this engine.
        self.command = ""  # Stands for how its engine is run, where Lifeline knows that.
        self.probe_key = probe_key
        self.borrowed_key = BorrowedKey()
        self.tls: ssl.SSLContext | None = None
        self.server_name: str | None = None  # For TLS and the Host header, if the url has a bare address.
        self.weight = 1.0
        self.max_concurrent: int | None = None
        self.expected_models: tuple[str, ...] = ()  # What it serves until it has said so itself.
        self.is_missed = True  # For a while after it has left, requests for its models wait for a successor.
        self.drains: dict[Drain, float] = {}  # With the time at which its requests are to move.
        self.serving_since = NEVER  # When its engine last came into service.
        self.supervised = supervised  # Its engine is Lifeline's own child.
        self.driven = supervised  # If its engine dies, a driver will restart it.
        self.is_awaited = False  # Something other than a driver is known to be starting its engine.
        self.is_examined = False  # The evidence of its latest death is still being fetched.
        self.has_sidecar = False  # Another Lifeline answers at this address, and looks after the engine.
        self.restarts_paused = False  # Only an operator's order restarts it.
        self.sidecar: Report | None = None  # Its latest word, for as long as it answers.
        self.sidecar_changed = Notifier()  # What it says has changed.
        self.may_return = not supervised  # While it is down, probes look for it to come back by itself.
        self.condemned = False  # It is to be restarted even if it answers.
        self.only_suspected = False  # Its latest death was judged from silence, so the engine may be alive.
        self.spared_until = NEVER  # An operator's own restart may be under way: see `spare`.
        self.fallbacks: tuple[str, ...] = ()  # The causes whose `restart.fallbacks` are in force.
        self.state = State.STARTING
        self.reason = "no answer yet"
        self.evidence = Evidence(born_at=monotonic(), is_new=supervised)
        self.leases: set[Lease] = set()
        self.deaths = 0
        # Of the engine's present run, or of the last while it is down. None while the log shows no failure.
        self.diagnosis: Diagnosis | None = None
        self.incident: str | None = None  # The id of its latest.
        self.ended_on_purpose = False  # Its latest death was a SIGTERM, an operator's doing or a clean stop.
        self.expected_at: float | None = None  # When a restart should be over.
        self.task: Task | None = None  # What its model has been seen to do.
        self.canary_task: Task | None = None  # The kind of canary that it has been seen to finish.
        self.attachments: dict[object, Any] = {}  # See PerBackend.
        self.changed = Notifier()  # A probe result or a change of state.
        self.attention = asyncio.Event()  # Asks the monitor to look now.
        self._announce = announce
        self._down_since: float | None = None
        self._spared_since = NEVER
        self._last_report: Report | None = None

    @property
    def authorization(self) -> str | None:
        return self.probe_key and f"Bearer {self.probe_key}"

    @property
    def is_last_resort(self) -> bool:
        if self.sidecar and not self.sidecar.is_in_service:
            return False
        return self.state is State.SUSPECT and not self.drains and not is_sinking(self.evidence)

    @property
    def is_stalled(self) -> bool:
        """It may still get requests, as a last resort, but it answers none."""
        return self.state is State.SUSPECT and self.evidence.down_since is not None

    @property
    def down_since(self) -> float | None:
        """The last progress of an engine that is stalled, or has died and is not back."""
        return self.evidence.down_since if self.is_stalled else self._down_since

    @property
    def is_looked_after(self) -> bool:
        """Whether a sidecar answers that restarts the engine itself. Nothing else may then kill it."""
        return self.sidecar is not None and self.sidecar.restarts

    @property
    def shown_state(self) -> State:
        """A drained engine is still judged, since it may die under its last requests."""
        if self.sidecar and self.state in (State.DEAD, State.STARTING):
            return State.STARTING if self.sidecar.is_in_service else State(self.sidecar.state)
        return State.DRAINING if self.drains and self.state in UP else self.state

    @property
    def is_set_aside(self) -> bool:
        """Drained, and not in order to come back by itself."""
        return Drain.OPERATOR in self.drains or Drain.LEAVING in self.drains

    @property
    def is_spared(self) -> bool:
        """Only meaningful while it is down."""
        return monotonic() < self.spared_until

    @property
    def is_recovering(self) -> bool:
        """Whether it is known to be on its way back. Nothing is known of an engine without a driver."""
        if self.sidecar and self.drains.keys() <= {Drain.SIDECAR}:
            is_coming = is_brought_back(self.sidecar, self.state)
            if is_coming or self.sidecar.restarts or self.drains:
                return is_coming
        if self.drains and (self.is_set_aside or self.state in UP):
            return not self.is_set_aside
        if self.is_awaited and self.state not in (*UP, State.FAILED, State.DRAINING):
            return True
        if Drain.RESTART in self.drains:
            return self.state is not State.FAILED
        if self.restarts_paused and self.state is not State.STARTING:
            return False
        if self.state is State.SUSPECT:
            return self.driven and is_sinking(self.evidence)
        if self.state is State.DEAD:
            return self.driven
        return (self.driven or self.supervised) and self.state in (State.STARTING, State.RESTARTING)

    @property
    def answers_canaries(self) -> bool:
        return self.evidence.canary is not Canary.INCONCLUSIVE

    def move(self, new: State, reason: str, *, hung: bool = False) -> None:
        old, now, outage, is_expected = self.state, monotonic(), None, False
        check_move(old, new)
        self.state, self.reason = new, reason
        if new is State.SUSPECT:
            self.evidence.suspected_at = now
        elif new is State.STARTING:
            self.evidence, self.condemned = self.evidence.successor(now, is_new=True), False
        elif new is State.DEAD:
            if max(self.evidence.healthy_at, self.evidence.progress_at) > self._spared_since:
                self.spared_until = NEVER
            is_operators = Drain.OPERATOR in self.drains or self.is_spared
            is_expected = is_operators and old in UP and not (hung or self.leases)
            self._bury(old, now, hung)
        elif new is State.RESTARTING and old not in DOWN:
            self._retire(old, now)
        elif new is State.READY and self._down_since is not None:
            outage, self._down_since = now - self._down_since, None
        if new is State.READY and old is not State.SUSPECT:
            self.serving_since = now
        if old is State.SLEEPING:
            self.evidence.watching_since = now
        self._announce(Change(self, old, new, reason, outage, hung, is_expected))
        self.changed.fire()
        self.attention.set()

    def spare(self, seconds: float) -> None:
        """An operator hands it back, and may have restarted its engine, which then needs time to load.

        The stop may not have been noticed yet, so this also covers a death with no sign of life before it.
        """
        if not self.supervised:
            self._spared_since = self.evidence.health_wanted_at = monotonic()
            self.spared_until = self._spared_since + seconds
            self.attention.set()

    def condemn(self, reason: str) -> bool:
        """Has an engine restarted although it still answers. False if nothing will do that."""
        if not self.driven or self.restarts_paused or self.state not in UP:
            return False
        self.condemned, self.spared_until = True, NEVER
        self.move(State.DEAD, reason)
        return True

    def report(self, failure: Failure) -> None:
        """A request failed here. That is grounds for a probe, never for more."""
        now = monotonic()
        if failure.claims_death:
            self.evidence.death_claimed_at = now
        if self.state is State.READY:
            self.move(State.SUSPECT, f"a request failed: {failure.detail}")
            self.evidence.health_wanted_at = self.evidence.canary_wanted_at = self.evidence.suspected_at

    def report_sidecar(self, report: Report | None) -> None:
        """What the Lifeline at this address says. None if it did not answer, or is no Lifeline."""
        before, last = self.sidecar, self._last_report
        if report and last and report.is_older_than(last):
            return
        self.sidecar = report
        if report is not None:
            self.has_sidecar, self._last_report = True, report
            has_lost_one = last and last.instance == report.instance and report.deaths > last.deaths
            if has_lost_one and self.state in UP and not report.is_down:
                self.deaths += 1  # One of its several engines, or one that is back already.
            if not report.is_in_service:
                self.expected_at = None if report.ready_in is None else monotonic() + report.ready_in
        if gist(report) != gist(before):
            self.sidecar_changed.fire()
            self.attention.set()

    def liveness_since(self, since: float) -> Liveness | None:
        """None while that is open. Then the probes that will settle it are asked for."""
        evidence, now = self.evidence, monotonic()
        found = liveness(evidence, since)
        if found is None and evidence.canary_wanted_at < since <= now:
            evidence.canary_wanted_at = evidence.health_wanted_at = now
            self.attention.set()
        return found

    async def await_verdict(self) -> None:
        await self.changed.until(
            lambda: self.state is not State.SUSPECT or is_settled(self.evidence), VERDICT_WAIT
        )

    async def rejection_was_death(
        self, rejection: Failure, *, was_running: bool, patience: float = VERDICT_WAIT
    ) -> bool:
        """Whether a 400 was really this engine's death. Asking does not count against it."""
        if self.state not in UP:
            return self.state is not State.DRAINING
        evidence, since = self.evidence, monotonic()
        thorough = rejection.claims_death or was_running
        # /health lags a death, and a canary does not. With no canary, only a likely death waits out the lag.
        asks_canary = thorough or self.answers_canaries
        evidence.health_wanted_at = since
        if asks_canary:
            evidence.canary_wanted_at = since
        self.attention.set()

        def answered() -> bool:
            # A canary can wait inside a sleeping engine, and says nothing of the time before it woke.
            if evidence is not self.evidence or self.state is State.SLEEPING:
                return True
            if asks_canary:
                return liveness(evidence, since) is not None
            return evidence.health_at >= since

        await self.changed.until(answered, patience if thorough else HEALTH_LAG)
        if evidence is not self.evidence:
            return True
        found = liveness(evidence, since)
        return found is not Liveness.ALIVE if rejection.claims_death else found is Liveness.FAILING

    def _retire(self, old: State, now: float) -> None:
        self.evidence, self.only_suspected, self.ended_on_purpose = Evidence(born_at=now), False, True
        self.deaths += old in UP  # What the engine held is gone, as after a death.
        for lease in list(self.leases):
            lease.request.evict(Failure(FailureKind.DRAINED, self.reason))

    def _bury(self, old: State, now: float, hung: bool) -> None:
        evidence, health = self.evidence, self.evidence.health
        self.only_suspected = hung or health is Health.NO_ROUTE
        self.evidence = evidence.successor(
            now, must_generate=health is Health.OK, is_new=old is State.STARTING
        )
        if old in UP:
            self.deaths += 1
            self._down_since = outage_start(old, evidence, now)
        failure = Failure(FailureKind.STALLED if hung else FailureKind.DEAD, self.reason)
        for lease in list(self.leases):
            lease.request.evict(failure)
