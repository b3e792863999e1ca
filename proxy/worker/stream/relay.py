"""Turns one engine's bytes into the client's: whole events only, and when their leg lets them go. No I/O."""

from typing import Protocol

from proxy.apis import sse
from proxy.apis.codec import Codec, Meaning
from proxy.apis.failures import Failure, FailureKind, parse_object
from proxy.apis.http import Request
from proxy.worker.stream.leg import Leg
from proxy.worker.stream.methods import Method
from proxy.worker.stream.transcript import MismatchError

COUNT_EVERY = 8 * 1024  # Bytes from an engine. Counting each token would add to its cost.
_UNFIT = Failure(FailureKind.ERROR, "the answer does not fit what the client has")


class Memory(Protocol):
    """A request's part of the bound on all that is kept of answers."""

    def may_record(self) -> bool: ...
    def set_kept(self, size: int) -> None: ...


class Relay:
    def __init__(self, codec: Codec, leg: Leg, memory: Memory, limit: int) -> None:
        self.events = 0  # Those that show the engine's progress.
        self.is_complete = False  # The end of the answer has been let go.
        self.failure: Failure | None = None
        self.mismatch: MismatchError | None = None
        self.leg = leg
        self._codec = codec
        self._memory = memory
        self._limit = limit
        self._framer = sse.EventFramer()
        self._rejection = bytearray()
        self._uncounted = COUNT_EVERY

    @property
    def method(self) -> Method | None:
        """How it takes up an earlier leg, if it does."""
        return self.leg.method

    @property
    def has_output(self) -> bool:
        return self.leg.has_output

    @property
    def is_in_doubt(self) -> bool:
        """Whether `failure` is only a doubt: the answer claims to be whole, but may be cut short."""
        return self.failure is not None and self.failure is self.leg.doubt

    @property
    def kept(self) -> int:
        """Bytes in memory, without an event that has come only in part."""
        return self.leg.memory

    @property
    def is_over(self) -> bool:
        """Whether to hang up on the engine. A rejection is read to its end, since it may be passed on."""
        if self.failure is None:
            return self.leg.ending is not None
        return self.failure.kind is not FailureKind.REJECTED

    def build_request(self) -> Request:
        return self.leg.build_request()

    def feed(self, data: bytes) -> bytes:
        """Returns what the client is to get now. `is_over` implies `failure` or `is_complete`."""
        leg = self.leg
        if leg.run is not None and (token := leg.run.take(data)) is not None:
            self.events += 1
            return token
        self._uncounted += len(data)
        is_due = self._uncounted >= COUNT_EVERY or leg.run is not None  # A run's tokens pass unseen.
        if is_due:
            leg.may_record = self._memory.may_record()
        ready = self._framer.feed(data)
        if ready:
            if leg.passes_output_unread and not self.failure and self._codec.is_plain_output(ready):
                self.events += 1
            else:
                ready = self._read(ready)
        if partial := self._framer.buffered:
            leg.end_run()  # The next bytes do not begin an event.
        unread = partial + len(self._rejection)
        if unread + leg.held_size > self._limit:
            self.failure = Failure(FailureKind.ERROR, "events kept back outgrew limits.max_answer_buffer")
        if is_due:
            self._uncounted = COUNT_EVERY if unread else 0  # The end of an event frees all of it.
            self._memory.set_kept(unread + leg.memory)
        return ready

    def end(self) -> bytes:
        """The engine ended the body in good order, which need not mean that the answer is whole."""
        ready = b""
        if self._framer.buffered:
            last = self._framer.feed(b"\n\n")
            data = sse.data_of(last)
            if data == b"[DONE]" or parse_object(data or b"") is not None:
                ready = self._read(last)
            elif data and not self.is_complete:
                self.failure = self.failure or Failure(FailureKind.CUT, "the stream ended inside an event")
        if self.failure or self.is_complete:
            return ready
        if self._codec.has_end_event:
            self.failure = Failure(FailureKind.CUT, "the stream ended without its last event")
            return ready
        self.is_complete = True
        return ready + self.release()

    def release(self) -> bytes:
        """All that it has kept back, for when a rejection or a doubtful answer is to be passed on."""
        return self.leg.release() + self._rejection or sse.KEEPALIVE

    def close(self) -> None:
        """The engine will say no more. It brings the record up to date, and may be called again."""
        self.leg.end_run()

    def _read(self, events: bytes) -> bytes:
        ready = []
        try:
            for event in sse.split_events(events if self.leg.has_output else self.leg.lighten(events)):
                ready.append(self._read_event(event))
                if self.is_over:
                    break
        except MismatchError as error:
            self.failure, self.mismatch = _UNFIT, error
        return b"".join(ready)

    def _read_event(self, event: bytes) -> bytes:
        leg = self.leg
        if self.failure is not None:
            self._rejection += event
            return b""
        if self.is_complete:
            return event
        if leg.run is not None and (token := leg.run.take(event)) is not None:
            self.events += 1
            return token
        leg.end_run()
        data = sse.data_of(event)
        document = parse_object(data) if data else None
        meaning = self._codec.read_event(data, document)
        if isinstance(meaning, Failure):
            self.failure = meaning
            self._rejection += event
            return b""
        if data is None or meaning is Meaning.COMMENT:
            return event if leg.has_output else b""
        self.events += meaning is not Meaning.PRELUDE
        ready = leg.take(event, data, document, meaning)
        if leg.ending is not None:
            self.is_complete = True
            return ready + leg.release() + leg.ending
        if meaning is Meaning.END:
            self.failure, self.is_complete = leg.doubt, leg.doubt is None
        return ready
