"""One engine's part of a stream. It decides what the client gets of each event, and when."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

import msgspec

from proxy.apis import sse
from proxy.apis.codec import Document, Meaning
from proxy.apis.failures import Failure
from proxy.apis.http import Request
from proxy.worker.stream.held import HeldEvents
from proxy.worker.stream.methods import Method, Mode
from proxy.worker.stream.record import Record
from proxy.worker.stream.token_run import TokenRun
from proxy.worker.stream.transcript import Cursor, Key, MismatchError, whole

# Some streams never hold text, only ids or log-probabilities.
MAX_TEXTLESS = 32


class Leg:
    """Keeps no record. It only holds back what comes before the first real output."""

    method: Method | None = None  # How it takes up an earlier leg, if it does.
    run: TokenRun | None = None  # It may take the next event in place of `take`.
    may_record = True  # False while all records together take too much memory.

    def __init__(self, build_request: Callable[[], Request]) -> None:
        self.build_request = build_request  # A rewritten body is not worth keeping.
        self.has_output = False
        self.ending: bytes | None = None  # Set when Lifeline ends the answer ahead of the engine.
        self.doubt: Failure | None = None  # The answer claims to be whole, but may be cut short.
        self._held = HeldEvents()

    @property
    def passes_output_unread(self) -> bool:
        return self.has_output

    @property
    def held_size(self) -> int:
        return self._held.size

    @property
    def memory(self) -> int:
        return self._held.memory

    def take(self, event: bytes, data: bytes, document: Document | None, meaning: Meaning) -> bytes:
        """Returns what the client is to get now. Raises MismatchError."""
        if meaning is Meaning.PRELUDE and not self.has_output:
            self._held.add(event)
            return b""
        return self.release() + event

    def release(self) -> bytes:
        self.has_output = True
        return self._held.drain()

    def lighten(self, events: bytes) -> bytes:
        """Takes out of the first events what need not be parsed."""
        return events

    def end_run(self) -> None:
        """Brings the record up to date. It is called before `take`, and when the leg is over."""


@dataclass(frozen=True, slots=True)
class Terms:
    """What all legs of a stream share."""

    record: Record
    mode: Mode
    max_kept: int
    max_held: int  # As the events will be sent.
    on_first_output: Callable[["RecordingLeg"], None]


class RecordingLeg(Leg, ABC):
    """Records what it sends. Events wait until one brings text, so that a cut falls where text ends."""

    def __init__(
        self,
        build_request: Callable[[], Request],
        terms: Terms,
        method: Method | None,
        behind: dict[Key, int] | None = None,
    ) -> None:
        super().__init__(build_request)
        self.method = method
        self._terms = terms
        self._record = record = terms.record
        self._text = Cursor(record.text, whole(record.text) if behind is None else behind, ordered=True)
        self._size_before = record.size
        self._rewrites = method is not None
        self._holds_to_the_end = False
        self._is_due = False  # Set by an event that the client should not have to wait for.
        self._textless = 0
        self._max_textless: float = MAX_TEXTLESS

    @property
    def passes_output_unread(self) -> bool:
        return self._record.why_lost is not None and not self._rewrites and self.has_output

    @property
    def memory(self) -> int:
        record = self._record
        if record.why_lost is not None:
            return self._held.memory
        return self._held.memory + self._size_before + self._added() + len(record.prompt_ids or b"")

    @property
    def holds_output(self) -> bool:
        return bool(self._text.staged())

    def take(self, event: bytes, data: bytes, document: Document | None, meaning: Meaning) -> bytes:
        self._is_due, original = False, event
        if document is not None:
            event = self._rewrite(event, data, document)
        elif meaning is not Meaning.END:
            self._lose_track()
        kept = self._size_before + self._added() + self._held.memory
        if kept > self._terms.max_kept and not self._text.is_behind:
            self._record.why_lost = "It had grown past resume.max_kept."
        elif self._held.size > self._terms.max_held and not self._text.is_behind:
            self._record.why_lost = "Its held part had grown past half of limits.max_answer_buffer."
        elif not self.may_record and not self._text.is_behind:
            self._record.why_lost = "Lifeline had no room left for its record (limits.max_total_answers)."
        if meaning is Meaning.END:
            if self._text.is_behind:
                raise MismatchError("the new answer ends before what the client has")
            if self.doubt is None:
                return self.release() + event
        elif self._record.why_lost is not None:
            return self.release() + event
        elif not self._holds_to_the_end and not self._text.is_behind:
            self._textless += bool(event)
            if self._is_due and document is not None:
                self._begin_run(original, event, document, self._terms.max_kept - kept)
            if self._is_due or self._textless > self._max_textless:
                return self.release() + event
        self._held.add(event)
        return b""

    def release(self) -> bytes:
        if not self.has_output:
            self.has_output = True
            self._terms.on_first_output(self)
        self._textless = 0
        self._commit()
        record = self._record
        record.sent_at, record.size = monotonic(), self._size_before + self._added()
        if record.why_lost is not None:
            record.lose(record.why_lost)
        return self._held.drain()

    @abstractmethod
    def _splice(self, document: Document) -> bool:
        """Stages an event and edits it in place. Returns whether the client is to get it."""

    def _begin_run(self, event: bytes, sent: bytes, document: Document, spare_bytes: int) -> None:
        """`event` is about to go out as `sent`."""

    def _added(self) -> int:
        return self._text.added

    def _commit(self) -> None:
        self._text.commit()

    def _new_text(self, key: Key, text: str) -> str:
        data = text.encode()
        new = self._text.advance(key, data)
        return text if new is data else new.decode()

    def _hold_tool_call(self) -> None:
        self._holds_to_the_end |= self._terms.mode is not Mode.LIVE

    def _rewrite(self, event: bytes, data: bytes, document: Document) -> bytes:
        try:
            if not self._splice(document):
                return b""
        except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
            self._lose_track()
            return event
        has_traces = self._rewrites and (b'token_ids"' in data or b'"usage"' in data)
        if self.method is None and not has_traces:
            return event
        rewritten = msgspec.json.encode(document)
        before, found, after = event.partition(data)
        return before + rewritten + after if found else sse.encode_event(rewritten)

    def _lose_track(self) -> None:
        if self.method is not None and not self.has_output:
            raise MismatchError("the new stream has an unknown form", engine_refused=True)
        self._record.why_lost = "It held an event of an unknown form."
