"""All that is kept of a stream for a resume. It holds only what the client has been sent."""

from collections.abc import Callable

from proxy.apis.events import REASONING, TEXT
from proxy.apis.parsed_request import Delivered, Document
from proxy.config import Settings
from proxy.worker.stream.transcript import Transcript


class ResumeRecord:
    def __init__(self, settings: Settings, may_record: Callable[[], bool]) -> None:
        self.transcripts = {0: Transcript()}  # By choice.
        self.notes: Document = {}  # The codec's.
        self.model: str | None = None
        self.prompt_ids: bytes | None = None  # As JSON, since few streams ever need them.
        self.size = self.events = 0
        self.has_sent = False
        self.why_lost: str | None = None  # Set once the record is no longer complete.
        self._prompt_tokens: int | None = None  # As the engine reported them.
        self._max_kept, self._max_withheld = settings.resume.max_kept, settings.limits.max_answer_buffer // 2
        self._may_record = may_record

    @property
    def knows_prompt(self) -> bool:
        return self.prompt_ids is not None or self._prompt_tokens is not None

    @property
    def prompt_tokens(self) -> int | None:
        return self.prompt_ids.count(b",") + 1 if self.prompt_ids else self._prompt_tokens

    def delivered(self, draft: Transcript | None = None) -> Delivered:
        """With a draft, as it would be if the client got that too."""
        latest = draft or self.transcripts[0]
        channels = self.transcripts[0].text_channels | latest.text_channels
        other = len(self.transcripts) > 1 or not channels <= {TEXT, REASONING}
        has_all_ids = latest.has_all_ids and self.prompt_ids is not None
        return Delivered(
            TEXT in channels, REASONING in channels, other, has_all_ids, latest.tokens is not None
        )

    def add_choice(self, choice: int) -> Transcript:
        return self.transcripts.setdefault(choice, Transcript())

    def note_model(self, model: str) -> None:
        self.model = model if self.model is None else self.model

    def note_prompt(self, ids: bytes | None, tokens: int | None = None) -> None:
        self.prompt_ids, self._prompt_tokens = ids, tokens

    def note_sent(self, size: int, events: int, notes: Document) -> None:
        self.size, self.events, self.notes, self.has_sent = size, events, notes.copy(), True

    def has_room_for(self, size: int) -> bool:
        return size <= self._max_kept or self.why_lost is not None

    def check_room(self, size: int, withheld_size: int) -> None:
        """`withheld_size` is that of the events as they will be sent."""
        if size > self._max_kept:
            self.lose("It had grown past resume.max_kept.")
        elif withheld_size > self._max_withheld:
            self.lose("Its held part had grown past half of limits.max_answer_buffer.")
        elif not self._may_record():
            self.lose("Lifeline had no room left for its record (limits.max_total_answers).")

    def lose(self, why: str) -> None:
        if self.why_lost is None:
            self.why_lost = why
            self.note_prompt(None, self.prompt_tokens)
            for transcript in self.transcripts.values():
                transcript.channels.clear()
