"""Records a leg's events, and edits them so that they follow what the client has."""

import msgspec

from proxy.apis import sse
from proxy.apis.codec import LegContext, ResumableCodec
from proxy.apis.events import Delta, Event
from proxy.apis.failures import MismatchError
from proxy.apis.parsed_request import Document
from proxy.worker.stream.record import ResumeRecord
from proxy.worker.stream.rewriter import ContinuationRewriter
from proxy.worker.stream.transcript import TranscriptWriter

UNKNOWN_FORM = (LookupError, TypeError, AttributeError, ValueError, OverflowError)  # What such events raise.
_CHOICE_COST = 1000  # Bytes.


class Splicer:
    def __init__(
        self,
        codec: ResumableCodec,
        record: ResumeRecord,
        context: LegContext,
        rewriter: ContinuationRewriter | None,
    ) -> None:
        self.codec = codec
        self.record = record
        self.context = context
        cut = rewriter.cut if rewriter else None
        self.writers = {choice: TranscriptWriter(each, cut) for choice, each in record.transcripts.items()}
        self.behind = {choice for choice, writer in self.writers.items() if writer.is_behind}
        self.size, self._events = record.size, record.events  # With what is not yet committed.
        self.latest = Event([])  # As edited.
        self.ending: bytes | None = None  # The end of a stream that Lifeline has stopped itself.
        self._rewriter = rewriter
        self._uncommitted: set[TranscriptWriter] = set()

    @property
    def has_uncommitted_text(self) -> bool:
        return any(writer.draft.text_channels for writer in self._uncommitted)

    @property
    def is_past_the_cut(self) -> bool:
        """Whether text and ids pass unchanged from here on."""
        return not self.writers[0].repeats_tokens and (self._rewriter is None or self._rewriter.is_done)

    def edit(self, event: bytes, data: bytes, document: Document) -> bytes:
        """What the client is to get for an event. Raises MismatchError and UNKNOWN_FORM."""
        if not self._splice(document):
            return b""
        if not (
            self.context.is_resumed or (self.context.added.fields and self.codec.shows_added_fields(data))
        ):
            return event
        edited = msgspec.json.encode(document)
        before, found, after = event.partition(data)
        return before + edited + after if found else sse.encode_event(edited)

    def add_merged(self, merged: bytes, events: int) -> None:
        """For events that the client has got by the fast route. Raises UNKNOWN_FORM."""
        self._events += events - 1
        self._splice(msgspec.json.decode(sse.data_of(merged) or b""))

    def commit(self) -> None:
        """The client has got every event so far."""
        for writer in self._uncommitted:
            writer.commit(keeps_text=self.record.why_lost is None)
        self._uncommitted.clear()
        self.record.note_sent(self.size, self._events, self.context.notes)

    def _splice(self, document: Document) -> bool:
        """Edits the document in place. Returns whether the client is to get it."""
        codec, record, context, rewriter = self.codec, self.record, self.context, self._rewriter
        event = self.latest = rewriter.decode(codec, document) if rewriter else codec.decode(document)
        if event.model != record.model and event.model is not None:
            if context.is_resumed:
                raise MismatchError("the engine serves another model", engine_refused=True)
            record.note_model(event.model)
        if not rewriter and event.deltas and context.request.has_one_choice and not record.knows_prompt:
            ids = msgspec.json.encode(event.prompt_ids) if event.prompt_ids else None
            record.note_prompt(ids, event.usage.prompt if event.usage else None)
        is_new = not (event.deltas and context.is_resumed)
        for delta in event.deltas:
            self._add(delta, event)
            is_new = is_new or delta.has_news(shows_ids=not context.added.ids)
        if rewriter:
            draft = self.writers[0].draft
            rewriter.add_up_usage(event, draft)
            if rewriter.has_found_stop:
                self.ending = codec.encode_end(rewriter.final_usage(draft), document, context)
        event.number = self._events
        is_sent = codec.encode(event, document, context) and is_new
        self._events += is_sent
        return is_sent

    def _add(self, delta: Delta, event: Event) -> None:
        """Cuts a delta down to what is new to the client."""
        if delta.choice not in self.writers and self.record.why_lost is None:
            self.writers[delta.choice] = TranscriptWriter(self.record.add_choice(delta.choice))
            self.size += _CHOICE_COST
        writer = self.writers.get(delta.choice) or self.writers[0]
        self._uncommitted.add(writer)
        writer.count(delta, event.usage)
        if self._rewriter:
            self._rewriter.rewrite(delta, writer.draft.tokens)
        self.size += writer.add(delta)
        if self.behind and not writer.is_behind:
            self.behind.discard(delta.choice)
