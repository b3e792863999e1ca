"""Gives strikes to the requests on an engine that dies, lets them go on in order, and refuses the guilty."""

import asyncio
import time
from bisect import insort
from collections.abc import Callable
from time import monotonic

from proxy.apis.errors import ProxyError
from proxy.config import Live
from proxy.diagnose.diagnosis import Scope
from proxy.link.backend import VERDICT_WAIT, Backend, Change
from proxy.link.fleet import Fleet
from proxy.link.quarantine import Entry, Quarantine
from proxy.policy.health import Liveness
from proxy.policy.state import State
from proxy.worker.call import Call, FailedAttempt
from proxy.worker.poison.deaths import Deaths
from proxy.worker.poison.fingerprint import fingerprint
from proxy.worker.poison.strikes import (
    EVENTS_TO_PASS,
    HEAD_START,
    LIVES,
    Death,
    Manner,
    Strike,
    Suspect,
    Verdict,
    accuse,
    may_be_chance,
)
from proxy.worker.recorder import Recorder
from proxy.worker.scheduler import Scheduler

TICK = 0.05  # Longer with many suspects, since each of them polls.
LOG_LAG = 0.25  # A death's cause, its other suspects and other deaths with it are known this soon after.
HANG_PROOF_WAIT = 5.0
LIFETIME = 3600.0  # Of strikes, for a client that gave up and may try again.
MAX_SUSPECTS = 10_000


class PoisonDetector:
    def __init__(
        self, fleet: Fleet, quarantine: Quarantine, picker: Scheduler, live: Live, recorder: Recorder
    ) -> None:
        self.quarantine, self.deaths = quarantine, Deaths()
        self._fleet = fleet
        self._picker = picker
        self._live = live
        self._recorder = recorder
        self._suspects: dict[str, Suspect] = {}  # Oldest first.
        self._late_failures: dict[str, Strike] = {}  # Of requests that are not suspects yet. Oldest first.
        fleet.subscribe(self._on_change)

    def last_strike(self, call: Call) -> Strike | None:
        """Costs nothing while no request is in question. Raises ProxyError for one in quarantine."""
        if call.route.task is None or not (self._suspects or self.quarantine):
            return None
        call.fingerprint = call.fingerprint or fingerprint(call.request)
        if entry := self.quarantine.find(call.fingerprint):
            raise entry.refuse()
        for suspect in (next(iter(self._suspects.values()), None), self._suspects.get(call.fingerprint)):
            self._review(suspect)
        if (suspect := self._suspects.get(call.fingerprint)) is None:
            return None
        suspect.calls.add(call)
        return suspect.counted[-1]

    async def await_turn(self, call: Call, strike: Strike) -> None:
        """Returns early if `strike` is no longer its last. Raises ProxyError."""
        suspect, death, settings = self._suspects[call.fingerprint], strike.death, self._live.settings

        async def until(is_over: Callable[[], object], patience: float, *, to_be_sent: bool = False) -> bool:
            while self.last_strike(call) is strike:
                fit, tick = call.fit_backends(), TICK * (1 + len(death.suspects) / 100)
                if to_be_sent and (not fit or self._picker.prefers_fallback(call, fit)):
                    await self._picker.hold(call)
                elif patience < 0 or is_over():
                    return patience >= 0
                else:
                    patience -= tick
                    await asyncio.sleep(tick)
            return False

        await until(lambda: monotonic() - strike.at > LOG_LAG, LOG_LAG)
        if len(suspect.counted) > 1 and await until(lambda: _is_settled(strike), settings.hold.timeout):
            if not death.is_judged:
                death.is_judged = True
                accuse(death, self.deaths.unexplained(call.pool.backends))
            if (rivals := suspect.rivals) is not None:
                is_known = await until(lambda: not any(map(_is_on_its_way, rivals)), settings.hold.timeout)
                # A rival whose client has left is not cleared, and then only a third death can tell.
                is_sure = all(each.verdict is Verdict.CLEARED or each.calls for each in rivals)
                if is_known and len(suspect.counted) > (1 if is_sure else 2):
                    raise self._convict(call)
        await until(lambda: not _spares_last_replica(call, strike), 0.8 * settings.hold.timeout)
        patience, strikes = settings.poison.max_wait - LOG_LAG, suspect.counted
        if len(strikes) > 1 and not may_be_chance(strikes, self.deaths.unexplained(call.pool.backends)):
            patience = max(patience, settings.hold.timeout)  # A death under a group would name nobody.
        is_its_turn = await until(lambda: _take_turn(suspect, death), patience, to_be_sent=True)
        if not is_its_turn and self.last_strike(call) is strike:
            suspect.verdict = Verdict.UNTRIED
        call.preferred = suspect.backend

    async def begin_trial(self, call: Call, backend: Backend, strike: Strike) -> bool:
        """Whether the suspect may go to this backend now."""
        suspect = self._suspects[call.fingerprint]
        # Copies go where the first is, so that between them they kill one engine at most.
        if suspect.backend is not backend and suspect.backend in call.fit_backends():
            return False
        suspect.backend = backend
        # An engine that was dead or frozen already must not count against it.
        now, is_hang = monotonic(), strike.manner is Manner.HUNG
        since, asked_at = now if is_hang else now - LOG_LAG, backend.evidence.canary_pending_since or now
        patience = HANG_PROOF_WAIT if is_hang else asked_at + LOG_LAG - now
        await backend.changed.until(lambda: backend.liveness_since(since), patience)
        found = backend.liveness_since(since)
        call.went_to_broken_engine = found is Liveness.FAILING or (is_hang and found is None)
        return backend in call.fit_backends()

    def note_sending(self, call: Call) -> None:
        if suspect := self._suspects.get(call.fingerprint):
            now = monotonic()
            for strike in suspect.strikes:
                strike.death.first_retry_at = strike.death.first_retry_at or now
            if not call.intent.stream:
                suspect.passes_at = now + max(each.survival_time for each in suspect.strikes)

    def end_trial(self, call: Call, backend: Backend) -> None:
        call.preferred = None
        if (suspect := self._suspects.get(call.fingerprint)) and suspect.backend is backend:
            suspect.backend = suspect.passes_at = None

    def note_progress(self, call: Call, events: float) -> bool:
        """Whether the suspect has now passed. A whole answer is an infinite number of events."""
        if suspect := self._suspects.get(call.fingerprint):
            if events < EVENTS_TO_PASS + max(0 if each.is_early else each.events for each in suspect.strikes):
                return False
            self._close(suspect, Verdict.CLEARED if suspect.verdict is Verdict.SUSPECTED else suspect.verdict)
        return True

    def note_failure(self, call: Call, setback: FailedAttempt) -> None:
        applies = self._live.settings.poison.enabled and call.route.task is not None
        if not (applies and (strikes := self.deaths.strikes(call, [setback]))):
            return
        name = call.fingerprint = call.fingerprint or fingerprint(call.request)
        suspect, last = self._suspects.get(name), strikes[0]
        if self.quarantine.find(name) or (suspect and call.went_to_broken_engine):
            return
        if not last.is_early:  # Then it counts only as a repeat. Without events, any point may be the same.
            known = suspect.strikes if suspect else self._recall(call, last)
            earlier = (each for each in known if each.death is not last.death)
            strikes[:0] = [each for each in earlier if not call.intent.stream or each.is_at_same_point(last)]
            if len(strikes) == 1:
                return
        suspect = self._suspects.setdefault(name, Suspect(name, call.route.label, call.id, call.key_name))
        suspect.calls.add(call)
        for strike in strikes:
            if all(known.death is not strike.death for known in suspect.strikes):
                suspect.strikes.append(strike)
                suspect.verdict, suspect.rivals = Verdict.SUSPECTED, None
                insort(strike.death.suspects, suspect, key=lambda each: each.strikes[-1].arrived_at)
        self._recorder.suspected(setback.backend, suspect)
        if len(self._suspects) > MAX_SUSPECTS:
            self._close(next(iter(self._suspects.values())), Verdict.UNTRIED)

    def note_end(self, call: Call, *, is_answered: bool) -> None:
        if is_answered:
            self._late_failures.pop(call.fingerprint, None)
        if suspect := self._suspects.get(call.fingerprint):
            suspect.calls.discard(call)

    def adopt(self, call: Call, cause: str | None, incident: str | None) -> ProxyError:
        """A sidecar has quarantined the request. The other replicas must not have to find that out too."""
        call.fingerprint = call.fingerprint or fingerprint(call.request)
        return self._convict(call, cause, incident)

    def _recall(self, call: Call, last: Strike) -> list[Strike]:
        """Its failures so far. The last is kept, since it may be the client that tries again."""
        before = self._late_failures.pop(call.fingerprint, None)
        self._late_failures[call.fingerprint] = last
        if len(self._late_failures) > MAX_SUSPECTS:
            del self._late_failures[next(iter(self._late_failures))]
        own = self.deaths.strikes(call, call.setbacks)
        return [before, *own] if before and before.stands and last.at - before.at < LIFETIME else own

    def _convict(self, call: Call, cause: str | None = None, incident: str | None = None) -> ProxyError:
        suspect = self._suspects.get(call.fingerprint) or Suspect(call.fingerprint, call.route.label, call.id)
        deaths, settings = [strike.death for strike in suspect.counted], self._live.settings.poison
        for death in reversed(deaths):
            cause = cause or (death.diagnosis.cause if death.diagnosis else None)
            incident = incident or death.incident
            death.has_culprit = True
        named = suspect.fingerprint, suspect.route, suspect.request_id, cause or "unknown", incident
        since, body = time.time(), call.request.body if settings.keep_requests else None
        commands = frozenset(death.command for death in deaths)
        entry = Entry(*named, since, since + settings.quarantine_for, commands, body=body)
        if settings.enabled:
            self.quarantine.add(entry)
        self._close(suspect, Verdict.QUARANTINED)
        self._fleet.changed.fire()  # Its copies may be held with the rest.
        return entry.refuse()

    def _on_change(self, change: Change) -> None:
        self.deaths.observe(change.backend)
        if change.new is State.READY:
            commands = {backend.command for backend in self._fleet.backends}
            self.quarantine.release_unless_killed(commands)
            for suspect in list(self._suspects.values()):
                for strike in suspect.strikes:
                    strike.death.has_culprit |= strike.death.command not in commands
                self._review(suspect)

    def _review(self, suspect: Suspect | None) -> None:
        if suspect is not None:
            for strike in suspect.strikes:
                self.deaths.observe(strike.death.backend)
            if not suspect.counted:
                self._close(suspect, Verdict.CLEARED)
            elif not suspect.calls and monotonic() - suspect.strikes[-1].at > LIFETIME:
                self._close(suspect, Verdict.UNTRIED)

    def _close(self, suspect: Suspect, verdict: Verdict) -> None:
        if self._suspects.pop(suspect.fingerprint, None) is None:
            return
        suspect.verdict, suspect.calls = verdict, set()
        for strike in suspect.strikes:
            strike.death.suspects.remove(suspect)
        self._recorder.suspected(suspect.strikes[-1].death.backend, suspect)
        # Most suspicions begin with the error of an engine that turns out to be alive.
        if verdict is not Verdict.CLEARED or any(each.death.confirmed_at for each in suspect.strikes):
            self._recorder.judged(suspect)


def _is_settled(strike: Strike) -> bool:
    if (confirmed_at := strike.death.confirmed_at) is None:
        strike.death.backend.liveness_since(strike.at)  # Asks for the probes that will tell.
    return confirmed_at is not None and monotonic() - confirmed_at > LOG_LAG


def _is_on_its_way(suspect: Suspect) -> bool:
    """False once it is closed or its client has left, or its engine has outlived it."""
    backend, passes_at = suspect.backend, suspect.passes_at
    return bool(suspect.calls) and not (backend and passes_at and backend.liveness_since(passes_at) in LIVES)


def _spares_last_replica(call: Call, strike: Strike) -> bool:
    death = strike.death
    if (
        death.diagnosis is None
        or death.diagnosis.scope is not Scope.REQUEST
        or len(call.pool.available()) != 1
    ):
        return False
    will_restart = death.backend.driven or death.backend.is_looked_after
    return call.pool.is_recovering() or (will_restart and monotonic() - strike.at < VERDICT_WAIT)


def _take_turn(suspect: Suspect, death: Death) -> bool:
    """After one death they go together, behind the last to arrive. After two they go one by one."""
    if len(suspect.counted) > 1:
        ahead = death.on_trial
        if ahead is None or not _is_on_its_way(ahead) or ahead.strikes[-1].death is not death:
            death.on_trial = suspect
        return death.on_trial is suspect
    if death.first_retry_at is not None and monotonic() - death.first_retry_at > HEAD_START:
        return True
    able = (each for each in reversed(death.suspects) if any(call.fit_backends() for call in each.calls))
    return next((each for each in able if len(each.counted) == 1), None) is suspect
