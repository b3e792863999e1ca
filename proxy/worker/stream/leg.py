"""One engine's part of a stream. It decides what the client gets of each parsed event, and when."""

import math
from collections.abc import Callable

from proxy.apis.codec import Codec, Meaning
from proxy.apis.events import CALL_KINDS, TEXTLESS_KINDS, TOOL_CALLS, Delta
from proxy.apis.failures import Failure, FailureKind, MismatchError
from proxy.apis.http import Request
from proxy.apis.parsed_request import Document
from proxy.worker.stream.fast_route import FastRoute
from proxy.worker.stream.methods import Method, Mode, safe_methods
from proxy.worker.stream.splicer import UNKNOWN_FORM, Splicer
from proxy.worker.stream.withheld import WithheldEvents

MAX_TEXTLESS = 32  # Some streams never hold text, only ids or log-probabilities.
MAX_FAST_TOKENS = 512  # In a row. Then they are recorded.
_FAST_BYTES = MAX_FAST_TOKENS * 256  # What they may hold meanwhile.
_TRUNCATED_CALL = Failure(FailureKind.REJECTED, "a tool call ends inside its arguments")


class Leg:
    """Keeps no record. It only withholds what comes before the first real output."""

    method: Method | None = None  # How it takes up an earlier leg, if it does.

    def __init__(self, codec: Codec, build_request: Callable[[], Request]) -> None:
        self.codec = codec
        self.build_request = build_request  # A rewritten body is not worth keeping.
        self.withheld = WithheldEvents()
        self.has_output = False
        self.fast_room = MAX_FAST_TOKENS  # How many tokens may pass unparsed, in events like the latest.
        self.ending: bytes | None = None  # Set when Lifeline ends the answer ahead of the engine.
        self.possible_truncation: Failure | None = (
            None  # The answer claims to be whole, but may be cut short.
        )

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

    def open_fast_route(self, event: bytes, counts: dict[str, int]) -> FastRoute | None:
        """For events like the one that it has just taken."""
        keys = self.codec.token_keys + self.codec.unrecorded_keys
        return FastRoute.learn(event, event, keys, self.fast_room, counts)

    def add_to_transcript(self, fast: FastRoute) -> None:
        """The client has got them."""


class ResumableLeg(Leg):
    """Records what it sends. Events wait until one brings text, so that a cut falls where text ends."""

    def __init__(
        self,
        splicer: Splicer,
        build_request: Callable[[], Request],
        mode: Mode,
        method: Method | None,
        on_first_output: Callable[[Method | None], None],
    ) -> None:
        super().__init__(splicer.codec, build_request)
        self.method = method
        self._splicer = splicer
        self._record = splicer.record
        self._request = request = splicer.context.request
        self._mode = mode
        self._on_first_output = on_first_output
        self._latest_sent = b""
        self._textless = 0  # Events since the last release.
        self._is_due = False  # The latest event is one that the client should not have to wait for.
        self._withholds_calls = mode is not Mode.LIVE
        self._withholds_to_the_end = False
        # Some parsers show nothing until a call is whole.
        self._max_textless = math.inf if request.offers_tools and self._withholds_calls else MAX_TEXTLESS
        has_ids = splicer.context.engine.returns_ids and splicer.writers[0].follows_all_ids
        self._waits_out_spaces = request.may_lose_spaces(has_ids=has_ids)

    @property
    def memory(self) -> int:
        kept = 0 if self._record.why_lost else self._splicer.size + len(self._record.prompt_ids or b"")
        return self.withheld.memory + kept

    @property
    def withholds_output(self) -> bool:
        return self._splicer.has_uncommitted_text

    def take_prompt_ids(self, event: bytes) -> bytes:
        if self.method is None and self._splicer.context.added.ids and not self._record.knows_prompt:
            event, ids = self._splicer.codec.take_prompt_ids(event)
            self._record.note_prompt(ids)
        return event

    def take(self, event: bytes, data: bytes, document: Document | None, meaning: Meaning) -> bytes:
        splicer, is_end = self._splicer, meaning is Meaning.END
        self.fast_room, self._is_due = 0, False
        if document is not None:
            event = self._edit(event, data, document)
        elif not is_end:
            self._lose_track()
        if not splicer.behind:
            self._record.check_room(splicer.size + self.withheld.memory, self.withheld.size)
            self._textless += bool(event)
        elif is_end:
            raise MismatchError("the new answer ends before what the client has")
        if not (self.possible_truncation is None if is_end else self._may_release()):
            self.withheld.add(event)
            return b""
        if self._is_due:
            self._latest_sent, self.fast_room = event, self._find_fast_room()
        return self.release() + event

    def release(self) -> bytes:
        if not self.has_output:
            self._on_first_output(self.method)
        self.has_output, self._textless = True, 0
        self._splicer.commit()
        return self.withheld.drain()

    def open_fast_route(self, event: bytes, counts: dict[str, int]) -> FastRoute | None:
        fast = FastRoute.learn(event, self._latest_sent, self.codec.token_keys, self.fast_room, counts)
        has_ids = bool(self._splicer.latest.deltas[0].token_ids)
        return fast if fast and fast.can_be_merged(has_ids=has_ids) else None

    def add_to_transcript(self, fast: FastRoute) -> None:
        try:
            self._splicer.add_merged(fast.merge(), fast.events)
        except UNKNOWN_FORM:  # Such as text that is not UTF-8.
            self._lose_track()
        self._splicer.commit()

    def _edit(self, event: bytes, data: bytes, document: Document) -> bytes:
        splicer = self._splicer
        try:
            edited = splicer.edit(event, data, document)
        except UNKNOWN_FORM:
            self._lose_track()
            return event
        self.ending, self.possible_truncation = (
            splicer.ending,
            splicer.latest.possible_truncation or self.possible_truncation,
        )
        for delta in splicer.latest.deltas:
            self._decide_on(delta)
        return edited

    def _decide_on(self, delta: Delta) -> None:
        request, writers = self._request, self._splicer.writers
        for channel, text in delta.parts.items():
            self._withholds_to_the_end |= self._withholds_calls and channel[0] in CALL_KINDS
            if text and channel[0] not in TEXTLESS_KINDS:
                self._is_due |= not (self._waits_out_spaces and text.isspace())
        if not request.has_one_choice:
            self._is_due |= bool(delta.finish)
        elif delta.finish or (writers[0].draft.tokens or 0) >= (request.max_tokens or math.inf):
            # No request can ask for zero tokens, so until the end a death rewinds to before the last one.
            self._withholds_to_the_end = True
        ends_calls = delta.finish == TOOL_CALLS and self._withholds_calls and not self._record.why_lost
        if ends_calls and writers[delta.choice].has_truncated_call():
            self.possible_truncation = _TRUNCATED_CALL  # Release 0.20 reports an abort this way.

    def _may_release(self) -> bool:
        if self._record.why_lost is not None:
            return True
        if self._withholds_to_the_end or self._splicer.behind:
            return False
        if not (self._is_due or self._textless > self._max_textless):
            return False
        if self._mode is Mode.HOLD:
            delivered = self._record.delivered(self._splicer.writers[0].draft)
            self._withholds_to_the_end = not safe_methods(
                self._request, delivered, self._splicer.context.engine
            )
        return not self._withholds_to_the_end

    def _find_fast_room(self) -> int:
        """There is none unless the latest event held one text and its ids, and the next needs no decision."""
        request, splicer = self._request, self._splicer
        deltas = splicer.latest.deltas
        if len(deltas) > 1 or len((delta := deltas[0]).parts) > 1 or delta.logprobs or delta.finish:
            return 0
        if self._waits_out_spaces or not (request.has_one_choice and splicer.is_past_the_cut):
            return 0
        if not self._record.has_room_for(splicer.size + _FAST_BYTES):
            return 0
        if (tokens := splicer.writers[0].draft.tokens) is None:
            return MAX_FAST_TOKENS
        # The token that reaches the limit is withheld, and only ids show which that is.
        left = request.max_tokens - tokens - 1 if request.max_tokens else MAX_FAST_TOKENS
        return min(left, MAX_FAST_TOKENS) if delta.token_ids else 0

    def _lose_track(self) -> None:
        if self.method is not None and not self.has_output:
            raise MismatchError("the new stream has an unknown form", engine_refused=True)
        self._record.lose("It held an event of an unknown form.")
