"""Turns one engine's bytes into the client's: whole events only, and when their leg lets them go. No I/O.

An event takes one of two routes. If it has the shape of the last one that was parsed, it takes the fast one,
and is passed on at once. Any other is parsed. A run of fast events is recorded later, as if it were one.
"""

from collections.abc import Callable
from time import monotonic

from proxy.apis import sse
from proxy.apis.codec import Meaning
from proxy.apis.failures import Failure, FailureKind, MismatchError, parse_object
from proxy.apis.http import Request
from proxy.worker.stream.leg import Leg
from proxy.worker.stream.shape import Shape

COUNT_EVERY = 8 * 1024  # Bytes from an engine. Counting each token would add to its cost.
_COMMA = ord(",")
_UNFIT = Failure(FailureKind.ERROR, "the answer does not fit what the client has")


class Relay:
    def __init__(self, leg: Leg, set_kept: Callable[[int], None], limit: int, counts: dict[str, int]) -> None:
        self.leg = leg
        self.method = leg.method
        self.events = 0  # Those that show the engine's progress.
        self.is_complete = False  # The end of the answer has been let go.
        self.failure: Failure | None = None
        self.mismatch: MismatchError | None = None
        self._set_kept = set_kept
        self._limit = limit
        self._counts = counts  # Of all streams' events, by route.
        self._framer = sse.EventFramer()
        self.is_inside_event = False
        self._rejection = bytearray()
        self._uncounted = COUNT_EVERY
        # The run of fast events.
        self._shape: Shape | None = None
        self._room = 0  # In tokens.
        self._text, self._ids = bytearray(), bytearray()
        self._last = b""
        self._sent_at = 0.0
        self._events_before = 0
        self._misses = 0  # Events since the last run that could have begun one.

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
        self._uncounted += len(data)
        is_due = self._uncounted >= COUNT_EVERY or self._shape is not None  # Fast events went uncounted.
        ready = []
        for event in sse.split_events(self._framer.feed(data)):
            ready.append(self.take_fast(event) or self._parse(event))
            if self._shape is None and self.is_over:
                break
        partial = self._framer.buffered
        self.is_inside_event, unread = partial > 0, partial + len(self._rejection)
        if unread + self.leg.withheld.size > self._limit:
            self.failure = Failure(FailureKind.ERROR, "events kept back outgrew limits.max_answer_buffer")
            self._end_run()
        if is_due:
            self._uncounted = COUNT_EVERY if unread else 0  # The end of an event frees all of it.
            self._set_kept(unread + self.leg.memory)
        return b"".join(ready)

    def take_fast(self, event: bytes) -> bytes | None:
        """What the client is to get, or None if this is not one event of the known shape."""
        shape = self._shape
        if shape is None or (found := shape.pattern.fullmatch(event)) is None:
            return None
        pieces = found.groups()
        ids = pieces[shape.ids_at]
        room = self._room - (ids.count(_COMMA) + 1 if _COMMA in ids else 1)
        if room < 0 or pieces[::2] != shape.fixed:
            return None
        self._room, self._last, self._sent_at = room, event, monotonic()
        self._text += pieces[shape.text_at]
        self._ids += ids
        self.events += 1
        self._counts["fast"] += 1
        return event if shape.template is None else shape.template % shape.pick(pieces)

    def end(self) -> bytes:
        """The engine ended the body in good order, which need not mean that the answer is whole."""
        ready = b""
        if self.is_inside_event:
            last = self._framer.feed(b"\n\n")
            data = sse.data_of(last)
            if data == b"[DONE]" or parse_object(data or b"") is not None:
                ready = self._parse(last)
            elif data and not self.is_complete:
                self.failure = self.failure or Failure(FailureKind.CUT, "the stream ended inside an event")
        if self.failure or self.is_complete:
            return ready
        if self.leg.codec.has_end_event:
            self.failure = Failure(FailureKind.CUT, "the stream ended without its last event")
            return ready
        self.is_complete = True
        return ready + self.release()

    def release(self) -> bytes:
        """All that it has kept back, for when a rejection or a doubtful answer is to be passed on."""
        return self.leg.release() + self._rejection or sse.KEEPALIVE

    def close(self) -> None:
        """The engine will say no more. It brings the record up to date, and may be called again."""
        self._end_run()

    def _parse(self, event: bytes) -> bytes:
        leg = self.leg
        if self.failure is not None:
            self._rejection += event
            return b""
        if self.is_complete:
            return event
        if self._shape is not None:
            self._end_run()
        if not leg.has_output:
            event = leg.take_prompt_ids(event)
        data = sse.data_of(event)
        document = parse_object(data) if data else None
        meaning = leg.codec.read_event(data, document)
        if data is None or meaning is Meaning.COMMENT:
            return event if leg.has_output else b""
        self._counts["parsed"] += 1
        if isinstance(meaning, Failure):
            self.failure = meaning
            self._rejection += event
            return b""
        self.events += meaning is not Meaning.PRELUDE
        try:
            ready = leg.take(event, data, document, meaning)
        except MismatchError as error:
            self.failure, self.mismatch = _UNFIT, error.with_traceback(None)  # Which would make a cycle.
            return b""
        if leg.ending is not None:
            self.is_complete = True
            return ready + leg.release() + leg.ending
        if meaning is Meaning.END:
            self.failure, self.is_complete = leg.doubt, leg.doubt is None
        elif leg.fast_room > 0 and document is not None and meaning is Meaning.OUTPUT:
            self._begin_run(event)
        return ready

    def _begin_run(self, event: bytes) -> None:
        self._misses += 1
        if self._misses.bit_count() == 1:  # Ever more rarely, in a stream whose events have no one shape.
            self._shape = self.leg.learn_shape(event)
            self._room, self._events_before = self.leg.fast_room, self.events

    def _end_run(self) -> None:
        shape, self._shape = self._shape, None
        if shape is not None and self._last:
            merged = shape.merge(self._last, self._text, self._ids)
            self._text, self._ids, self._last, self._misses = bytearray(), bytearray(), b"", 0
            self.leg.record_run(merged, self.events - self._events_before, self._sent_at)
