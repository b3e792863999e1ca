"""Gives strikes to the requests on an engine that dies, lets them go on in order, and refuses the guilty."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from proxy.apis.errors import ProxyError
from proxy.config import Live
from proxy.diagnose.diagnosis import Scope
from proxy.link.backend import VERDICT_WAIT, Backend, Change
from proxy.link.fleet import Fleet
from proxy.link.quarantine import Entry, Quarantine
from proxy.policy import poison
from proxy.policy.health import Liveness
from proxy.policy.poison import LIVES, Manner, Verdict, may_be_chance
from proxy.policy.state import State
from proxy.worker.call import Call
from proxy.worker.history import FailedAttempt
from proxy.worker.poison.deaths import Deaths
from proxy.worker.record.recorder import Recorder
from proxy.worker.scheduling.scheduler import Scheduler

TICK = 0.05  # Longer with many suspects, since each of them polls.
LOG_LAG = 0.25  # A death's cause, its other suspects and other deaths with it are known this soon after.
HANG_PROOF_WAIT = 5.0
SHORTEST_TIMEOUT = 0.5  # A client that leaves sooner has changed its mind.
LIFETIME = 3600.0  # Of strikes, for a client that gave up and may try again.
MAX_SUSPECTS = 10_000

Strike = poison.Strike[Backend]
Suspect = poison.Suspect[Backend]


@dataclass(slots=True)
class _Trial:
    """A suspect's next attempt. An engine that survives it clears the suspect."""

    strike: Strike | None = None  # The one that it answers for. None while the request is not on trial.
    engine_was_broken: bool = False  # Already, so a failure there says nothing of the request.


class PoisonDetector:
    def __init__(
        self, fleet: Fleet, quarantine: Quarantine, scheduler: Scheduler, live: Live, recorder: Recorder
    ) -> None:
        self._fleet = fleet
        self._quarantine = quarantine
        self._scheduler = scheduler
        self._live = live
        self._recorder = recorder
        self._deaths = Deaths()
        self._suspects: dict[str, Suspect] = {}  # By fingerprint, oldest first.
        self._late_failures: dict[str, Strike] = {}  # Of requests that are not suspects yet. Oldest first.
        self._trials: dict[Call, _Trial] = {}  # The requests whose fingerprints have been needed.
        fleet.subscribe(self._on_change)

    async def screen(self, call: Call) -> None:
        """Returns at once, unless the request is a suspect. Raises ProxyError for one in quarantine."""
        while (strike := self._last_strike(call)) is not None:
            await self._await_turn(call, strike)
            if self._last_strike(call) is strike:
                break
        if trial := self._trials.get(call):
            trial.strike = strike

    async def may_send(self, call: Call, backend: Backend) -> bool:
        """False if the request must be screened again. Either way, the caller must `end_trial`."""
        # While it waited for a slot, a copy of it may have killed an engine.
        strike, trial = self._last_strike(call), self._trials.get(call)
        if trial is None or strike is None or strike is not trial.strike:
            return trial is None or strike is trial.strike
        suspect = self._suspects[call.request.fingerprint]
        # Copies go where the first is, so that between them they kill one engine at most.
        if suspect.backend is not backend and suspect.backend in call.fit_backends():
            return False
        suspect.go_to(backend)
        # An engine that was dead or frozen already must not count against it.
        now, is_hang = monotonic(), strike.manner is Manner.HUNG
        since, asked_at = now if is_hang else now - LOG_LAG, backend.evidence.canary_pending_since or now
        patience = HANG_PROOF_WAIT if is_hang else asked_at + LOG_LAG - now
        await backend.changed.until(lambda: backend.liveness_since(since), patience)
        found = backend.liveness_since(since)
        trial.engine_was_broken = found is Liveness.FAILING or (is_hang and found is None)
        return backend in call.fit_backends()

    def note_sent(self, call: Call) -> None:
        if suspect := self._on_trial(call):
            suspect.note_sent(monotonic(), is_stream=call.request.intent.stream)

    def note_progress(self, call: Call, events: float) -> bool:
        """Whether it has got past its danger, or had none."""
        if (suspect := self._on_trial(call)) is None:
            return True
        if events < suspect.events_to_pass:
            return False
        self._close(suspect, Verdict.CLEARED if suspect.verdict is Verdict.SUSPECTED else suspect.verdict)
        self._trials[call].strike = None
        return True

    def note_success(self, call: Call) -> None:
        self.note_progress(call, math.inf)

    def end_trial(self, call: Call, backend: Backend) -> None:
        if call in self._trials:
            call.target.prefer(None)
            if suspect := self._suspects.get(call.request.fingerprint):
                suspect.leave(backend)

    def note_hang_up(self, call: Call, failed: FailedAttempt) -> None:
        """A client that times out on a hung engine will take its request to the next one."""
        if self._on_trial(call) or failed.age - max(failed.outlived, 0) > SHORTEST_TIMEOUT:
            self.note_failure(call, failed)

    def note_failure(self, call: Call, failed: FailedAttempt) -> None:
        request = call.request
        applies = self._live.settings.poison.enabled and request.route.task is not None
        if not (applies and (strikes := self._deaths.strikes(call, [failed]))):
            return
        trial, name = self._trials.setdefault(call, _Trial()), request.fingerprint
        suspect, last = self._suspects.get(name), strikes[0]
        if self._quarantine.find(name) or (suspect and trial.engine_was_broken):
            return
        if not last.is_early:  # Then it counts only as a repeat. Without events, any point may be the same.
            known = suspect.strikes if suspect else self._recall(call, last)
            earlier = (each for each in known if each.death is not last.death)
            strikes[:0] = [
                each for each in earlier if not request.intent.stream or each.is_at_same_point(last)
            ]
            if len(strikes) == 1:
                return
        suspect = self._suspects.setdefault(
            name, Suspect(name, request.route.label, request.id, request.key_name)
        )
        suspect.calls.add(call)
        for strike in strikes:
            suspect.add_strike(strike)
        self._recorder.suspected(failed.backend, suspect)
        if len(self._suspects) > MAX_SUSPECTS:
            self._close(next(iter(self._suspects.values())), Verdict.UNTRIED)

    def note_end(self, call: Call, *, is_answered: bool) -> None:
        if self._trials.pop(call, None):
            if is_answered:
                self._late_failures.pop(call.request.fingerprint, None)
            if suspect := self._suspects.get(call.request.fingerprint):
                suspect.calls.discard(call)

    def excuse_death(self, backend: Backend) -> None:
        """Its engine is about to be broken on purpose."""
        self._deaths.of(backend, backend.deaths).excuse()

    def quarantine(self, call: Call, cause: str | None = None, incident: str | None = None) -> ProxyError:
        """Returns its refusal. `cause` and `incident` are given if it was a sidecar that found it guilty."""
        request, settings = call.request, self._live.settings.poison
        name = request.fingerprint
        suspect = self._suspects.get(name) or Suspect(name, request.route.label, request.id)
        deaths = [strike.death for strike in suspect.counted]
        for death in reversed(deaths):
            cause = cause or (death.diagnosis.cause if death.diagnosis else None)
            incident = incident or death.incident
            death.excuse()
        named = name, suspect.route, suspect.request_id, cause or "unknown", incident
        since, body = time.time(), request.message.body if settings.keep_requests else None
        commands = frozenset(death.command for death in deaths)
        entry = Entry(*named, since, since + settings.quarantine_for, commands, body=body)
        if settings.enabled:
            self._quarantine.add(entry)
        self._close(suspect, Verdict.QUARANTINED)
        self._fleet.changed.fire()  # Its copies may be held with the rest.
        return entry.refuse()

    def _on_trial(self, call: Call) -> Suspect | None:
        trial = self._trials.get(call)
        return self._suspects.get(call.request.fingerprint) if trial and trial.strike else None

    def _last_strike(self, call: Call) -> Strike | None:
        """Costs nothing while no request is in question. Raises ProxyError for one in quarantine."""
        if call.request.route.task is None or not (self._suspects or self._quarantine):
            return None
        name = call.request.fingerprint
        self._trials.setdefault(call, _Trial())
        if entry := self._quarantine.find(name):
            raise entry.refuse()
        for suspect in (next(iter(self._suspects.values()), None), self._suspects.get(name)):
            self._review(suspect)
        if (suspect := self._suspects.get(name)) is None:
            return None
        suspect.calls.add(call)
        return suspect.counted[-1]

    async def _await_turn(self, call: Call, strike: Strike) -> None:
        """Returns early if `strike` is no longer its last. Raises ProxyError."""
        suspect, death, settings = self._suspects[call.request.fingerprint], strike.death, self._live.settings
        longest = settings.hold.timeout

        async def until(is_over: Callable[[], object], patience: float, *, to_be_sent: bool = False) -> bool:
            while self._last_strike(call) is strike:
                fit, tick = call.fit_backends(), TICK * (1 + len(death.suspects) / 100)
                if to_be_sent and (not fit or self._scheduler.prefers_fallback(call, fit)):
                    await self._scheduler.hold(call)
                elif patience < 0 or is_over():
                    return patience >= 0
                else:
                    patience -= tick
                    await asyncio.sleep(tick)
            return False

        await until(lambda: monotonic() - strike.at > LOG_LAG, LOG_LAG)
        if len(suspect.counted) > 1 and await until(lambda: _is_settled(strike), longest):
            death.accuse(self._deaths.unexplained(call.pool.backends))
            if (rivals := suspect.rivals) is not None:
                have_run = await until(lambda: not any(map(_is_on_its_way, rivals)), longest)
                if have_run and suspect.is_guilty_beside(rivals):
                    raise self.quarantine(call)
        await until(lambda: not _spares_last_replica(call, strike), 0.8 * longest)
        patience, strikes = settings.poison.max_wait - LOG_LAG, suspect.counted
        if len(strikes) > 1 and not may_be_chance(strikes, self._deaths.unexplained(call.pool.backends)):
            patience = max(patience, longest)  # A death under a group would name nobody.
        has_turn = await until(
            lambda: death.take_turn(suspect, monotonic(), _is_on_its_way), patience, to_be_sent=True
        )
        if not has_turn and self._last_strike(call) is strike:
            suspect.skip_turn()
        call.target.prefer(suspect.backend)

    def _recall(self, call: Call, last: Strike) -> list[Strike]:
        """Its failures so far. The last is kept, since it may be the client that tries again."""
        before = self._late_failures.pop(call.request.fingerprint, None)
        self._late_failures[call.request.fingerprint] = last
        if len(self._late_failures) > MAX_SUSPECTS:
            del self._late_failures[next(iter(self._late_failures))]
        own = self._deaths.strikes(call, call.history.failures)
        return [before, *own] if before and before.stands and last.at - before.at < LIFETIME else own

    def _on_change(self, change: Change) -> None:
        self._deaths.observe(change.backend)
        if change.new is State.READY:
            commands = {backend.command for backend in self._fleet.backends}
            self._quarantine.release_unless_killed(commands)
            for suspect in list(self._suspects.values()):
                for strike in suspect.strikes:
                    if strike.death.command not in commands:
                        strike.death.excuse()
                self._review(suspect)

    def _review(self, suspect: Suspect | None) -> None:
        if suspect is not None:
            for strike in suspect.strikes:
                self._deaths.observe(strike.death.backend)
            if not suspect.counted:
                self._close(suspect, Verdict.CLEARED)
            elif not suspect.calls and monotonic() - suspect.strikes[-1].at > LIFETIME:
                self._close(suspect, Verdict.UNTRIED)

    def _close(self, suspect: Suspect, verdict: Verdict) -> None:
        if self._suspects.pop(suspect.fingerprint, None) is None:
            return
        suspect.close(verdict)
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
    death, pool = strike.death, call.pool
    if death.diagnosis is None or death.diagnosis.scope is not Scope.REQUEST or len(pool.available()) != 1:
        return False
    will_restart = death.backend.driven or death.backend.is_looked_after
    return pool.is_recovering() or (will_restart and monotonic() - strike.at < VERDICT_WAIT)
