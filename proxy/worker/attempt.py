"""One try of one request on one backend."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import TypeVar

from proxy.apis.errors import Code, ProxyError
from proxy.apis.failures import Failure, FailureKind, parse_object
from proxy.apis.http import RawHeaders, header_value
from proxy.apis.responses import RESPONSES
from proxy.config import Live
from proxy.link.lease import Lease
from proxy.worker.call import Call, Visit
from proxy.worker.downstream import Answer, Downstream
from proxy.worker.routing.stored import StoredResponses
from proxy.worker.stream import Relay
from proxy.worker.tracing.tracer import Tracer
from proxy.worker.turn import Turn
from proxy.worker.upstream import ConnectError, Connection, Upstream

END_OF_BODY_PATIENCE = 1.0  # After the last event, the end of the body only saves the connection.
_RESPONSE_ID = re.compile(rb'"id":\s*"([^"\\]{1,200})"')
_ID_COMES_WITHIN = 4096
COUNT_EVERY = 8 * 1024
_LONGEST_SIGN = 64  # Of an abort, which two reads may share.
_T = TypeVar("_T")


@dataclass(slots=True)
class Outcome:
    """With neither field set, the answer went to the client as it came."""

    failure: Failure | None = None
    answer: Answer | None = None


@dataclass(frozen=True, slots=True)
class Means:
    """What all attempts share."""

    live: Live
    upstream: Upstream
    stored: StoredResponses
    tracer: Tracer | None
    # Kept, since asking for it is a system call.
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)


def _contained(callback: Callable[["Attempt", _T], None]) -> Callable[["Attempt", _T], None]:
    """For what others call on an attempt. A bug in it must end this request, and not their work."""

    def call(attempt: "Attempt", argument: _T) -> None:
        try:
            callback(attempt, argument)
        except Exception as error:  # noqa: BLE001 - `run` raises it.
            attempt.on_crash(error)

    return call


class Attempt:
    def __init__(
        self,
        call: Call,
        turn: Turn,
        client: Downstream,
        relay: Relay,
        means: Means,
        may_move: Callable[[], bool],
    ) -> None:
        self.relay = relay
        self.has_events = False
        self.sent_at: float | None = None  # None while the request has not reached the engine.
        self._events = 0
        self._call = call
        self._turn = turn
        self._backend = backend = turn.backend
        self._evidence = backend.evidence
        self._client = client
        self._buffer_limit = means.live.settings.limits.max_answer_buffer
        self._means = means
        self._may_move = may_move
        self._lease = Lease(backend, self, call.route.task, call.authorization)
        self._connection: Connection | None = None
        self._loop = means.loop
        self._done: asyncio.Future[Outcome] = self._loop.create_future()
        self._crash: Exception | None = None
        self._stale = False
        self._status = 0
        self._headers: RawHeaders = []
        self._body: bytearray | None = bytearray()  # None once it is passed on unread.
        self._last_passed = b""
        self._deadline: asyncio.TimerHandle | None = None
        self._opening = b"" if call.route.codec is RESPONSES else None  # Until it has shown its id.

    @property
    def call(self) -> Call:
        return self._call

    @property
    def events(self) -> int:
        return self._events

    async def run(self) -> Outcome:
        outcome = None
        try:
            # A request with side effects must not be caught by the closing of an idle connection.
            outcome = await self._exchange(reuse=self._call.intent.repeatable)
            if self._stale and self._crash is None:
                self._done = self._loop.create_future()
                outcome = await self._exchange(reuse=False)
            if self._crash is not None:
                raise self._crash
            return outcome
        finally:
            self._lease.release()  # First, or a bug below would leave the engine owing an answer for ever.
            self._hang_up()
            self._break_cycles()
            if self._means.tracer is not None:
                failure = outcome.failure if outcome else None
                self._means.tracer.end_attempt(self._call, self._backend, self._status, failure)

    def visit(self) -> Visit:
        sent_at = self.sent_at or monotonic()
        return Visit(self.events, monotonic() - sent_at, self._evidence.progress_at - sent_at)

    @_contained
    def evict(self, failure: Failure) -> None:
        self._stale = False
        self._settle(Outcome(None if self._call.ended else failure))
        self._client.share.set_kept(self.relay.kept)

    @_contained
    def offer_move(self, reason: Failure) -> None:
        # Only once for a stall, so that one slow prefill does not tour the fleet.
        kinds = [reason.kind, *(setback.failure.kind for setback in self._call.setbacks)]
        has_toured = reason.kind is FailureKind.STALLED and kinds.count(reason.kind) > 1
        if not has_toured and self._may_move():
            self.evict(reason)

    def on_crash(self, error: Exception) -> None:
        """A bug of Lifeline's says nothing of the engine. `run` raises it, whatever else has happened."""
        self._crash = self._crash or error
        self._settle(Outcome())

    def on_head(self, status: int, headers: RawHeaders) -> None:
        self._status, self._headers = status, headers
        if status != 200 or not header_value(headers, b"content-type").startswith(b"text/event-stream"):
            return
        if header_value(headers, b"content-encoding") not in (b"", b"identity"):
            self._pass_on_unread()
            return
        self._client.expect_events(headers)
        self.has_events = True

    def on_body(self, data: bytes) -> None:
        if self._opening is not None:
            self._look_for_id(self._opening + data[:_ID_COMES_WITHIN])
        if self.has_events:
            relay = self.relay
            self.pass_on(relay.feed(data))
            if relay.is_over:
                self._settle(Outcome(relay.failure))
            elif (self._call.ended or relay.failure) and self._deadline is None:
                self._deadline = self._loop.call_later(
                    END_OF_BODY_PATIENCE, self._settle, Outcome(relay.failure)
                )
        elif self._body is None:
            self._record_progress()
            if not self._ends_in_abort(self._last_passed + data):
                self._client.send(data)
        else:
            self._body += data
            if (size := len(self._body)) > min(COUNT_EVERY, self._buffer_limit):
                self._keep_or_pass_on(size)

    def pass_on(self, events: bytes) -> None:
        if self.relay.events > self._events:
            self._events = self.relay.events - 1
            self._record_progress()
        self._call.ended |= self.relay.is_complete
        if events:
            self._call.first_output_at = self._call.first_output_at or monotonic()
            self._call.awaits_engine = False
            self._client.send_events(events)

    def on_end(self, *, by_close: bool) -> None:
        self._connection = None
        if self.has_events:
            self.pass_on(self.relay.end())
            self._settle(Outcome(self.relay.failure))
        elif self._body is None:
            self._call.ended = True
            self._settle(Outcome())
        else:
            answer = Answer(self._status, self._headers, bytes(self._body), from_engine=True)
            self._body.clear()
            self._settle(self._judge_answer(answer, by_close))

    def on_break(self, detail: str, *, stale: bool) -> None:
        self._connection = None
        self.evict(self.relay.failure or Failure(FailureKind.CUT, detail))
        self._stale = stale

    async def _exchange(self, *, reuse: bool) -> Outcome:
        call, backend = self._call, self._backend
        try:
            self._connection = await self._means.upstream.connect(
                backend.url, reuse=reuse, tls=backend.tls, server_name=backend.server_name
            )
        except ConnectError as error:
            if error.local:
                raise ProxyError(Code.OVERLOADED, "Lifeline has too many open connections.", 1) from None
            # If the request did go out once, the closing of that connection was a death after all.
            return Outcome(Failure(FailureKind.CUT if self.sent_at else FailureKind.UNREACHABLE, str(error)))
        if not self._done.done():
            call.attempts += self.sent_at is None
            call.backend, self.sent_at = backend, self.sent_at or monotonic()
            call.awaits_engine &= call.intent.stream  # A stream waits until its output goes on.
            request = call.request_for(backend, self.relay.build_request())
            if self._means.tracer is not None:
                request = self._means.tracer.begin_attempt(call, request, self.relay.method)
            self._connection.start(request, self)
            del request  # A rewritten body would stay in memory for as long as the stream.
            self._client.outbox.throttle_with(self._throttle)
        return await self._done

    def _look_for_id(self, opening: bytes) -> None:
        """At once, since a client may cancel a response that is still streaming."""
        if found := _RESPONSE_ID.search(opening):
            self._means.stored.note(found[1].decode(errors="replace"), self._backend)
        self._opening = None if found or len(opening) >= _ID_COMES_WITHIN else opening

    def _judge_answer(self, answer: Answer, by_close: bool) -> Outcome:
        failure = self._call.intent.codec.read_body(answer.status, answer.body)
        if failure is None and answer.status < 300:
            is_json = by_close and header_value(answer.headers, b"content-type").startswith(
                b"application/json"
            )
            if is_json and parse_object(answer.body) is None:
                return Outcome(Failure(FailureKind.CUT, "the connection closed inside the answer"))
            if self._call.request.method == "POST":
                self._record_progress()
        return Outcome(failure, answer)

    def _keep_or_pass_on(self, size: int) -> None:
        client = self._client
        # An error has to be read whole, and a lack of room must not become the engine's failure.
        may_pass = self._status < 300 and client.response is None
        if size > self._buffer_limit or (may_pass and not client.share.buffers.may_collect(size)):
            self._pass_on_unread()
        else:
            client.share.set_kept(size + self.relay.kept)

    def _pass_on_unread(self) -> None:
        """For an answer that is too large to keep, or encoded. From here on, a break cannot be hidden."""
        if self._client.response is not None or self._status >= 500:
            self._settle(Outcome(Failure(FailureKind.ERROR, "the answer cannot be read")))
            return
        body, self._body = bytes(self._body or b""), None
        self._client.share.set_kept(0)
        if not self._ends_in_abort(body):
            self._call.first_output_at = monotonic()
            self._client.begin(self._status, self._headers, body)

    def _ends_in_abort(self, part: bytes) -> bool:
        """An answer that is passed on unread must not look whole either, if the engine has aborted it."""
        self._last_passed = part[-_LONGEST_SIGN:]
        failure = self._call.intent.codec.read_part(part) if self._status < 300 else None
        if failure is not None:
            self._settle(Outcome(failure))
        return failure is not None

    def _record_progress(self) -> None:
        self._lease.record_progress()
        self._events += 1
        if self._turn.slot or self._turn.is_on_trial:
            self._turn.note_progress(self._events)

    @_contained
    def _throttle(self, paused: bool) -> None:
        if self._connection is not None:
            self._connection.set_paused(paused)
            self._lease.set_waiting(not paused)

    def _settle(self, outcome: Outcome) -> None:
        if not self._done.done():
            self._done.set_result(outcome)
        try:
            self._hang_up()
        except Exception as error:  # noqa: BLE001 - `run` raises it.
            self._crash = self._crash or error

    def _break_cycles(self) -> None:
        """Or the request's body would stay in memory until the collector came."""
        del self._lease

    def _hang_up(self) -> None:
        self._client.outbox.throttle_with(None)
        if self._deadline is not None:
            self._deadline.cancel()
        if self._connection is not None:
            self._connection.close()
            self._connection = None
        self.relay.close()
