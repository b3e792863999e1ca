"""Carries one attempt's events to the client: whole events only, and when their leg lets them go."""

from collections.abc import Callable
from time import monotonic

from proxy.apis import sse
from proxy.apis.dialects import Meaning
from proxy.apis.failures import Failure, FailureKind, parse_object
from proxy.worker.buffers import COUNT_EVERY
from proxy.worker.call import Call
from proxy.worker.downstream import Downstream
from proxy.worker.stream.leg import Leg
from proxy.worker.stream.transcript import MismatchError

_UNFIT = Failure(FailureKind.ERROR, "the answer does not fit what the client has")


class Relay:
    def __init__(
        self, call: Call, client: Downstream, leg: Leg, on_progress: Callable[[], None], limit: int
    ) -> None:
        self.failure: Failure | None = None
        self.mismatch: MismatchError | None = None
        self._call = call
        self._dialect = call.intent.dialect
        self._client = client
        self._share = client.share
        self._leg = leg
        self._on_progress = on_progress
        self._limit = limit
        self._framer = sse.EventFramer()
        self._rejection = bytearray()
        self._uncounted = COUNT_EVERY

    @property
    def is_over(self) -> bool:
        """A rejection is read to its end, since it will probably be passed on."""
        if self.failure is None:
            return self._leg.ending is not None
        return self.failure.kind is not FailureKind.REJECTED

    def feed(self, data: bytes) -> None:
        self._uncounted += len(data)
        is_due = self._uncounted >= COUNT_EVERY or self._leg.run is not None  # A run's tokens pass unseen.
        if is_due:
            self._leg.may_record = self._share.buffers.may_record(self._share.size)
        events = self._framer.feed(data)
        if events:
            if self._leg.passes_output_unread and not self.failure and self._dialect.is_plain_output(events):
                self._on_progress()
                self._client.send_events(events)
            else:
                self._read(events)
        if partial := self._framer.buffered:
            self._leg.end_run()  # The next bytes do not begin an event.
        unread = partial + len(self._rejection)
        if unread + self._leg.held_size > self._limit:
            self.failure = Failure(FailureKind.ERROR, "events kept back outgrew limits.max_answer_buffer")
        if is_due:
            self._uncounted = COUNT_EVERY if unread else 0  # The end of an event frees all of it.
            self._share.set_kept(unread + self._leg.memory)

    def end(self) -> None:
        """The engine ended the body in good order, which need not mean that the answer is whole."""
        if self._framer.buffered:
            last = self._framer.feed(b"\n\n")
            data = sse.data_of(last)
            if data == b"[DONE]" or parse_object(data or b"") is not None:
                self._read(last)
            elif data and not self._call.ended:
                self.failure = self.failure or Failure(FailureKind.CUT, "the stream ended inside an event")
        if self.failure or self._call.ended:
            return
        if self._dialect.has_end_event:
            self.failure = Failure(FailureKind.CUT, "the stream ended without its last event")
        else:
            self._call.ended = True
            self.release()

    def release(self) -> None:
        self._send(self._leg.release() + self._rejection or sse.KEEPALIVE)

    def close(self) -> None:
        del self._on_progress

    def _read(self, events: bytes) -> None:
        ready = []
        try:
            for event in sse.split_events(events if self._leg.has_output else self._leg.lighten(events)):
                ready.append(self._read_event(event))
                if self.is_over:
                    break
        except MismatchError as error:
            self.failure, self.mismatch = _UNFIT, error
        if any(ready):
            self._send(b"".join(ready))

    def _read_event(self, event: bytes) -> bytes:
        call, leg = self._call, self._leg
        if self.failure is not None:
            self._rejection += event
            return b""
        if call.ended:
            return event
        if leg.run is not None and (token := leg.run.take(event)) is not None:
            self._on_progress()
            return token
        leg.end_run()
        data = sse.data_of(event)
        document = parse_object(data) if data else None
        meaning = self._dialect.read_event(data, document)
        if isinstance(meaning, Failure):
            self.failure = meaning
            self._rejection += event
            return b""
        if data is None or meaning is Meaning.COMMENT:
            return event if leg.has_output else b""
        if meaning is not Meaning.PRELUDE:
            self._on_progress()
        ready = leg.take(event, data, document, meaning)
        if leg.ending is not None:
            call.ended = True
            return ready + leg.release() + leg.ending
        if meaning is Meaning.END:
            self.failure, call.ended = leg.doubt, leg.doubt is None
        return ready

    def _send(self, events: bytes) -> None:
        self._call.first_output_at = self._call.first_output_at or monotonic()
        self._call.awaits_engine = False
        self._client.send_events(events)
