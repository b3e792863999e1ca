"""One engine's part of a stream. It decides what the client gets of each parsed event, and when."""

import math
from collections.abc import Callable
from time import monotonic

import msgspec

from proxy.apis import sse
from proxy.apis.codec import Codec, LegContext, Meaning, ResumableCodec
from proxy.apis.events import CALL_KINDS, TEXTLESS_KINDS, TOOL_CALLS, Delta, Event
from proxy.apis.failures import Failure, FailureKind, MismatchError
from proxy.apis.http import Request
from proxy.apis.parsed_request import Document
from proxy.worker.stream.methods import Method, Mode, safe_methods
from proxy.worker.stream.record import Record
from proxy.worker.stream.rewriter import ContinuationRewriter
from proxy.worker.stream.shape import Shape
from proxy.worker.stream.transcript import TranscriptWriter
from proxy.worker.stream.withheld import WithheldEvents

MAX_TEXTLESS = 32  # Some streams never hold text, only ids or log-probabilities.
LONGEST_RUN = 512  # In tokens.
_RUN_BYTES = LONGEST_RUN * 256  # What a run may hold before its record hears of it.
_CUT_CALL = Failure(FailureKind.REJECTED, "a tool call ends inside its arguments")
_UNKNOWN_FORM = (LookupError, TypeError, AttributeError, ValueError, OverflowError)


class Leg:
    """Keeps no record. It only withholds what comes before the first real output."""

    method: Method | None = None  # How it takes up an earlier leg, if it does.

    def __init__(self, codec: Codec, build_request: Callable[[], Request]) -> None:
        self.codec = codec
        self.build_request = build_request  # A rewritten body is not worth keeping.
        self.withheld = WithheldEvents()
        self.has_output = False
        self.fast_room = LONGEST_RUN  # How many tokens may pass unparsed, in events like the latest.
        self.ending: bytes | None = None  # Set when Lifeline ends the answer ahead of the engine.
        self.doubt: Failure | None = None  # The answer claims to be whole, but may be cut short.

    @property
    def memory(self) -> int:
        return self.withheld.memory

    @property
    def withholds_output(self) -> bool:
        return False

    def take_prompt_ids(self, event: bytes) -> bytes:
        """Takes out of one of the first events what need not be parsed."""
        return event

    def take(self, event: bytes, data: bytes, document: Document | None, meaning: Meaning) -> bytes:
        """Returns what the client is to get now. Raises MismatchError."""
        if meaning is Meaning.PRELUDE and not self.has_output:
            self.withheld.add(event)
            return b""
        return self.release() + event

    def release(self) -> bytes:
        self.has_output = True
        return self.withheld.drain()

    def learn_shape(self, event: bytes) -> Shape | None:
        """Of the event that it has just taken."""
        return Shape.learn(event, event, self.codec.token_keys + self.codec.unrecorded_keys)

    def record_run(self, merged: bytes, events: int, sent_at: float) -> None:
        """The client got this many events by the fast route. `merged` says what they said."""


class RecordingLeg(Leg):
    """Records what it sends. Events wait until one brings text, so that a cut falls where text ends."""

    codec: ResumableCodec

    def __init__(
        self,
        codec: ResumableCodec,
        build_request: Callable[[], Request],
        record: Record,
        context: LegContext,
        mode: Mode,
        on_first_output: Callable[[Method | None], None],
        method: Method | None = None,
        rewriter: ContinuationRewriter | None = None,
    ) -> None:
        super().__init__(codec, build_request)
        self.method = method
        self._record = record
        self._context = context
        self._request = request = context.request
        self._mode = mode
        self._on_first_output = on_first_output
        self._rewriter = rewriter
        cut = rewriter.cut if rewriter else None
        self._writers = {choice: TranscriptWriter(each, cut) for choice, each in record.transcripts.items()}
        self._behind = {choice for choice, writer in self._writers.items() if writer.is_behind}
        self._uncommitted: set[TranscriptWriter] = set()
        self._size, self._events = record.size, record.events  # With what is withheld.
        self._latest, self._latest_sent = Event([]), b""
        self._textless = 0  # Events since the last release.
        self._has_new_text = False
        self._withholds_to_the_end = False
        # Some parsers show nothing until a call is whole.
        self._max_textless = math.inf if request.offers_tools and mode is not Mode.LIVE else MAX_TEXTLESS
        has_ids = context.engine.returns_ids and self._writers[0].follows_all_ids
        self._waits_out_spaces = request.may_lose_spaces(has_ids=has_ids)

    @property
    def memory(self) -> int:
        record = self._record
        return self.withheld.memory + (0 if record.why_lost else self._size + len(record.prompt_ids or b""))

    @property
    def withholds_output(self) -> bool:
        return any(writer.withheld.text_channels for writer in self._uncommitted)

    def take_prompt_ids(self, event: bytes) -> bytes:
        if self.method is None and self._context.added.ids and not self._record.knows_prompt:
            event, ids = self.codec.take_prompt_ids(event)
            self._record.note_prompt(ids)
        return event

    def take(self, event: bytes, data: bytes, document: Document | None, meaning: Meaning) -> bytes:
        self.fast_room, self._has_new_text = 0, False
        if document is not None:
            event = self._edit(event, data, document)
        elif meaning is not Meaning.END:
            self._lose_track()
        if not self._behind:
            self._record.check_room(self._size + self.withheld.memory, self.withheld.size)
        elif meaning is Meaning.END:
            raise MismatchError("the new answer ends before what the client has")
        self._textless += bool(event) and not self._behind
        if not (self.doubt is None if meaning is Meaning.END else self._may_release()):
            self.withheld.add(event)
            return b""
        ready = self.release() + event
        if self._has_new_text:
            self._latest_sent, self.fast_room = event, self._find_fast_room()
        return ready

    def release(self) -> bytes:
        if not self.has_output:
            self._on_first_output(self.method)
        self._commit(monotonic())
        return super().release()

    def learn_shape(self, event: bytes) -> Shape | None:
        shape = Shape.learn(event, self._latest_sent, self.codec.token_keys)
        return (
            shape if shape and shape.can_be_merged(has_ids=bool(self._latest.deltas[0].token_ids)) else None
        )

    def record_run(self, merged: bytes, events: int, sent_at: float) -> None:
        self._events += events - 1
        try:
            self._splice(msgspec.json.decode(sse.data_of(merged) or b""))
        except _UNKNOWN_FORM:  # Such as text that is not UTF-8.
            self._lose_track()
        self._commit(sent_at)

    def _edit(self, event: bytes, data: bytes, document: Document) -> bytes:
        """What the client is to get for it."""
        try:
            if not self._splice(document):
                return b""
        except _UNKNOWN_FORM:
            self._lose_track()
            return event
        if self.method is None and not (self._context.added.fields and self.codec.shows_added_fields(data)):
            return event
        edited = msgspec.json.encode(document)
        before, found, after = event.partition(data)
        return before + edited + after if found else sse.encode_event(edited)

    def _splice(self, document: Document) -> bool:
        """Records an event, and edits it to follow the client's last. Returns whether it is to be sent."""
        record, rewriter = self._record, self._rewriter
        event = self._latest = (
            rewriter.decode(self.codec, document) if rewriter else self.codec.decode(document)
        )
        if event.model != record.model and event.model is not None:
            if self.method is not None:
                raise MismatchError("the engine serves another model", engine_refused=True)
            record.note_model(event.model)
        if not rewriter and event.deltas and self._request.has_one_choice and not record.knows_prompt:
            ids = msgspec.json.encode(event.prompt_ids) if event.prompt_ids else None
            record.note_prompt(ids, event.usage.prompt if event.usage else None)
        is_new = not event.deltas
        for delta in event.deltas:
            is_new |= self._add(delta, event)
        if rewriter:
            whole = self._writers[0].withheld
            rewriter.add_up_usage(event, whole)
            if rewriter.has_found_stop:
                self.ending = self.codec.encode_end(rewriter.final_usage(whole), document, self._context)
        self.doubt, event.number = event.doubt or self.doubt, self._events
        is_sent = self.codec.encode(event, document, self._context) and (is_new or self.method is None)
        self._events += is_sent
        return is_sent

    def _add(self, delta: Delta, event: Event) -> bool:
        """Cuts a delta down to what is new to the client. Returns whether anything is."""
        request, withholds_calls = self._request, self._mode is not Mode.LIVE
        if (writer := self._writers.get(delta.choice)) is None:
            writer = self._writers[delta.choice] = TranscriptWriter(self._record.add_choice(delta.choice))
        self._uncommitted.add(writer)
        writer.count(delta, event.usage)
        if self._rewriter:
            self._rewriter.rewrite(delta, writer.withheld.tokens)
        self._size += writer.add(delta)
        if self._behind and not writer.is_behind:
            self._behind.discard(delta.choice)
        is_new = bool(delta.finish or delta.logprobs or (delta.token_ids and not self._context.added.ids))
        for channel, text in delta.parts.items():
            self._withholds_to_the_end |= withholds_calls and channel[0] in CALL_KINDS
            is_new |= bool(text)
            if text and channel[0] not in TEXTLESS_KINDS:
                self._has_new_text |= not (self._waits_out_spaces and text.isspace())
        if not request.has_one_choice:
            self._has_new_text |= bool(delta.finish)
        elif delta.finish or (writer.withheld.tokens or 0) >= (request.max_tokens or math.inf):
            # No request can ask for zero tokens, so until the end a death rewinds to before the last one.
            self._withholds_to_the_end = True
        if (
            delta.finish == TOOL_CALLS
            and withholds_calls
            and not self._record.why_lost
            and writer.has_cut_call()
        ):
            self.doubt = _CUT_CALL  # Release 0.20 reports an abort this way.
        return is_new

    def _may_release(self) -> bool:
        if self._record.why_lost is not None:
            return True
        if self._withholds_to_the_end or self._behind:
            return False
        if not (self._has_new_text or self._textless > self._max_textless):
            return False
        if self._mode is Mode.HOLD:
            delivered = self._record.delivered(self._writers[0].withheld)
            self._withholds_to_the_end = not safe_methods(self._request, delivered, self._context.engine)
        return not self._withholds_to_the_end

    def _find_fast_room(self) -> int:
        """There is none unless the latest event held one text and its ids, and the next needs no decision."""
        request, writer, [delta, *others] = self._request, self._writers[0], self._latest.deltas
        if others or len(delta.parts) > 1 or delta.logprobs or delta.finish or not request.has_one_choice:
            return 0
        if self._waits_out_spaces or writer.repeats_tokens or (self._rewriter and not self._rewriter.is_done):
            return 0
        if not self._record.has_room_for(self._size + _RUN_BYTES):
            return 0
        if (tokens := writer.withheld.tokens) is None:
            return LONGEST_RUN
        # The token that reaches the limit is withheld, and only ids show which that is.
        left = request.max_tokens - tokens - 1 if request.max_tokens else LONGEST_RUN
        return min(left, LONGEST_RUN) if delta.token_ids else 0

    def _commit(self, sent_at: float) -> None:
        for writer in self._uncommitted:
            writer.commit(keeps_text=self._record.why_lost is None)
        self._uncommitted.clear()
        self._textless = 0
        self._record.note_sent(self._size, self._events, self._context.notes, sent_at)

    def _lose_track(self) -> None:
        if self.method is not None and not self.has_output:
            raise MismatchError("the new stream has an unknown form", engine_refused=True)
        self._has_new_text = False
        self._record.lose("It held an event of an unknown form.")
