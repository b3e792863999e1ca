"""Takes a request from backend to backend until one answers it, or it must be given up."""

import asyncio
from functools import partial
from time import monotonic
from typing import NoReturn

from proxy.apis.errors import Code, ProxyError
from proxy.apis.failures import Failure, FailureKind
from proxy.config import Live
from proxy.engine.client import NoReplyError
from proxy.link.backend import VERDICT_WAIT, Backend, Drain
from proxy.policy.retry_budget import RetryBudget
from proxy.policy.state import UP
from proxy.worker.attempt import Attempt, Means, Outcome
from proxy.worker.call import Call, FailedAttempt
from proxy.worker.downstream import Answer, Downstream
from proxy.worker.giving_up import after_setback
from proxy.worker.limiter import is_out_of_descriptors
from proxy.worker.poison.detector import LOG_LAG
from proxy.worker.recorder import Recorder
from proxy.worker.relayed import has_queued_enough, reached_no_engine, take_in
from proxy.worker.routing.router import Router
from proxy.worker.scheduler import Scheduler
from proxy.worker.stream import Relay, Stream, Streams
from proxy.worker.tracing.tracer import Tracer
from proxy.worker.turn import Turn, Usher
from proxy.worker.upstream import Upstream

# A 400 this late was no check at the engine's door: the request was running.
VALIDATION_TIME = 0.25
FREE_RETRIES_WHEN_CROWDED = 16
SHORTEST_TIMEOUT = 0.5  # A client that leaves sooner has changed its mind.
DOUBT_PATIENCE = 30.0  # An engine that has aborted its work may be silent for seconds before it exits.
_NO_SIGN_OF_ILLNESS = (FailureKind.BUSY, FailureKind.STALLED, FailureKind.DRAINED)
_LEFT = Failure(FailureKind.STALLED, "the client left")
_SIGNS_OF_CROWDING = (FailureKind.ERROR, FailureKind.CUT)


class Dispatcher:
    def __init__(
        self,
        live: Live,
        router: Router,
        usher: Usher,
        upstream: Upstream,
        resumer: Streams,
        recorder: Recorder,
        tracer: Tracer | None,
    ) -> None:
        self._router = router
        self._usher = usher
        self._means = Means(live, upstream, router.stored, tracer)
        self._resumer = resumer
        self._retry = retry = live.settings.retry
        self._recorder = recorder
        self._budget = RetryBudget(retry.budget_ratio, retry.budget_per_second)

    async def dispatch(self, call: Call, client: Downstream) -> Answer | None:
        """The answer, or None if it went to the client as it came. Raises ProxyError."""
        self._budget.deposit(monotonic())
        outcome = None
        await call.give_way()
        stream = self._resumer.follow(call, call.request, client.share, partial(self._recorder.resumed, call))
        try:
            while (outcome := await self._try_a_backend(call, client, stream)) is None:
                if reason := _why_not_resumed(call, stream):
                    await _give_up(call, reason)
        except ProxyError:
            if call.first_output_at:
                stream.note_loss()
            raise
        finally:
            self._usher.poison.note_end(call, is_answered=outcome is not None)
            stream.close()
        return outcome.answer

    async def _try_a_backend(self, call: Call, client: Downstream, stream: Stream) -> Outcome | None:
        """None if the request must be tried again."""
        turn = await self._usher.begin_turn(call)
        attempt, outcome = None, None
        deaths, attempts = turn.backend.deaths, call.attempts
        try:
            try:
                if (leg := await self._next_leg(call, stream, turn.backend)) is None:
                    return None
                may_move = partial(_may_move, call, turn, stream, self._usher.picker)
                attempt = Attempt(call, turn, client, leg, self._means, may_move)
                if turn.is_on_trial:
                    self._usher.poison.note_sending(call)
                outcome = await attempt.run()
            finally:
                self._usher.end_turn(turn)
            if relayed := outcome.failure and outcome.failure.relayed:
                await take_in(call, turn.backend, relayed, self._usher.poison, self._means.live.settings)
            if outcome.failure is not None:
                outcome = await self._examine(call, turn.backend, attempt, outcome)
            if stream.takes_blame(
                attempt.relay, turn.backend, outcome.failure, outcome.answer.body if outcome.answer else None
            ):
                call.attempts = attempts
                return None
            answer = outcome.answer
            if answer and answer.status > 400 and await self._router.redirects(call, turn.backend, answer):
                call.attempts = attempts
                return None
            if (failure := outcome.failure) is None or failure.kind is FailureKind.REJECTED:
                self._conclude(call, turn, attempt, outcome)
                return outcome
            if not self._note_failure(call, turn, attempt, failure, deaths, stream):
                call.attempts = attempts
                return None
        except asyncio.CancelledError:
            if attempt and attempt.sent_at and outcome is None:
                self._note_hang_up(
                    call, turn, FailedAttempt(turn.backend, _LEFT, deaths, visit=attempt.visit())
                )
            raise
        await self._recover(call, call.setbacks[-1], stream)
        return None

    def _note_hang_up(self, call: Call, turn: Turn, setback: FailedAttempt) -> None:
        """A client that times out on a hung engine will take its request to the next one."""
        if turn.is_on_trial or setback.visit.age - max(setback.visit.outlived, 0) > SHORTEST_TIMEOUT:
            self._usher.poison.note_failure(call, setback)

    def _conclude(self, call: Call, turn: Turn, attempt: Attempt, outcome: Outcome) -> None:
        is_refusal = outcome.failure is not None and not attempt.relay.is_in_doubt
        if is_refusal:
            call.outcome = "client_error"
        elif outcome.answer is None or outcome.answer.status < 400:
            self._usher.note_success(turn)
        if outcome.failure is not None and attempt.has_events:
            attempt.pass_on(attempt.relay.release())

    def _note_failure(
        self, call: Call, turn: Turn, attempt: Attempt, failure: Failure, deaths: int, stream: Stream
    ) -> bool:
        """Whether it counts as one of the request's attempts."""
        backend, kind = turn.backend, failure.kind
        is_sidecars_bug = failure.relayed is not None and failure.relayed.code == Code.INTERNAL_ERROR.label
        if kind not in _NO_SIGN_OF_ILLNESS and backend.deaths == deaths and not is_sidecars_bug:
            backend.report(failure)
        setback = FailedAttempt(backend, failure, deaths, visit=attempt.visit())
        is_unseen = not attempt.relay.has_output
        if attempt.sent_at is None or (
            is_unseen
            and (reached_no_engine(failure) or kind is FailureKind.PAUSED or call.awaits_verdict_on(backend))
        ):
            call.turn_away(backend)
            return False
        is_harmless = call.intent.repeatable and not attempt.events and kind in _SIGNS_OF_CROWDING
        if is_harmless and self._usher.crowding.explains_failure(backend, attempt.sent_at, turn.load):
            call.crowded_out += 1
            if call.crowded_out <= FREE_RETRIES_WHEN_CROWDED and not call.is_hop:
                self._recorder.retried(call, setback)
                return False
        stream.note_break(attempt.relay)
        self._usher.note_setback(call, setback)
        return True

    async def _next_leg(self, call: Call, stream: Stream, backend: Backend) -> Relay | None:
        deaths = backend.deaths
        try:
            leg = None
            if await self._router.may_send(call, backend):
                leg = await stream.next_leg(backend, has_begun=call.first_output_at is not None)
        except NoReplyError as error:
            if not error.local:
                backend.report(Failure(FailureKind.UNREACHABLE, f"a question {error}"))
            call.turn_away(backend)
            return None
        if backend.deaths != deaths or backend.state not in UP:
            return None
        if leg is None:
            call.unfit.add(backend)
        return leg

    async def _examine(self, call: Call, backend: Backend, attempt: Attempt, outcome: Outcome) -> Outcome:
        """A 400 is the client's own, and a doubtful answer whole, unless a probe shows the engine dead."""
        rejection = outcome.failure
        if rejection is None or rejection.kind is not FailureKind.REJECTED or call.route.task is None:
            return outcome
        if attempt.relay.is_in_doubt and not backend.answers_canaries:
            return outcome
        if not attempt.relay.is_in_doubt and backend.sidecar:
            return outcome  # The sidecar has asked already.
        was_running = attempt.events > 0 or attempt.visit().age > VALIDATION_TIME
        patience = DOUBT_PATIENCE if attempt.relay.is_in_doubt else VERDICT_WAIT
        if await backend.rejection_was_death(rejection, was_running=was_running, patience=patience):
            return Outcome(Failure(FailureKind.DEAD, rejection.detail, rejection.claims_death))
        if attempt.relay.is_in_doubt and backend.evidence.asleep:  # Going to sleep aborts what runs.
            return Outcome(Failure(FailureKind.ABORTED, rejection.detail))
        return outcome

    async def _recover(self, call: Call, setback: FailedAttempt, stream: Stream) -> None:
        """Raises ProxyError if there is to be no further attempt."""
        if reason := await self._reason_to_give_up(call, setback, stream):
            await _give_up(call, reason)
        self._recorder.retried(call, setback)
        if call.attempts >= 2:
            await setback.backend.await_verdict()

    async def _reason_to_give_up(self, call: Call, setback: FailedAttempt, stream: Stream) -> str | None:
        kind = setback.failure.kind
        if not call.is_safe_to_repeat:
            return "It has side effects, so it was not sent again."
        if call.is_hop:
            return "Its sender decides whether to retry."
        if reason := _why_not_resumed(call, stream):
            return reason
        if call.attempts - call.free_attempts >= self._retry.max_attempts:
            return f"All {call.attempts} attempts failed." if call.attempts > 1 else "Retries are off."
        if kind is FailureKind.BUSY and not self._usher.picker.has_untried(call):
            return "Every replica is busy."
        if kind is FailureKind.BUSY and has_queued_enough(call, self._means.live.settings):
            return "It has waited long enough in the sidecars' queues."
        if kind is FailureKind.ERROR and not self._budget.withdraw(monotonic()):
            # An opaque 500 may be a death, or a want of descriptors. A rescue from those is free.
            await setback.backend.await_verdict()
            await asyncio.sleep(0 if setback.engine_died else setback.at + LOG_LAG - monotonic())
            if not (setback.engine_died or is_out_of_descriptors(setback.backend)):
                self._recorder.budget_spent()
                return "The retry budget is spent."
        return None


def _may_move(call: Call, turn: Turn, stream: Stream, picker: Scheduler) -> bool:
    others = [each for each in call.pool.ready() if each is not turn.backend and each not in call.unfit]
    if turn.backend.drains.keys() == {Drain.RESTART} and call.may_wait:
        others.append(turn.backend)  # It is held, and goes on at the new engine.
    if call.is_hop or call.first_output_at is None:
        has_a_way = bool(others) or picker.prefers_fallback(call, [turn.backend])
        return has_a_way and call.intent.repeatable and not call.is_hop
    return any(map(stream.could_go_on_at, others))


def _why_not_resumed(call: Call, stream: Stream) -> str | None:
    if call.first_output_at is None:
        return None
    if call.unfit and call.unfit.issuperset(call.pool.backends):
        return "The answer is incomplete. No engine here has a safe way to resume it."
    return (why := stream.why_it_cannot_go_on()) and f"The answer is incomplete. {why}"


async def _give_up(call: Call, reason: str) -> NoReturn:
    # The verdict makes for a better message. Another Lifeline would rather know at once, unless this
    # is its only way to learn of a death: /health stays good while one of several engines serves.
    if not call.is_hop or len(call.pool.backends) > 1:
        await call.setbacks[-1].backend.await_verdict()
    raise after_setback(call, reason)
