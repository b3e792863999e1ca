"""Edits the events of a continuation, so that they read as the rest of the first answer."""

from array import array

from proxy.apis.codec import ResumableCodec
from proxy.apis.events import CALL_KINDS, REASONING, STOP, TEXT, Delta, Event
from proxy.apis.failures import MismatchError
from proxy.apis.parsed_request import Document, NewPrompt
from proxy.worker.stream.cut import shared_length
from proxy.worker.stream.steering import Steering
from proxy.worker.stream.stops import StopScanner
from proxy.worker.stream.transcript import Cut, Transcript


class ContinuationRewriter:
    def __init__(
        self,
        transcript: Transcript,
        prompt_tokens: int | None,
        cut: Cut,
        prompt: NewPrompt,
        ids: list[int] | None,
        scanner: StopScanner | None,
        steering: Steering | None,
    ) -> None:
        self.cut = cut
        self.has_found_stop = False  # One that the engine cannot see.
        self.is_steered = steering is not None
        self._transcript = transcript
        self._first_prompt_tokens = prompt_tokens
        self._channel = transcript.last_channel
        self._translate = prompt.translate
        self._trimmed = prompt.trimmed
        self._expected_ids = None if ids is None else array("I", ids)  # The engine must echo them.
        self._scanner = scanner
        self._steering = steering
        self._has_spoken = False
        self._prompt_tokens: int | None = None  # Of this leg.

    @property
    def is_done(self) -> bool:
        """Whether text passes unchanged from here on."""
        return self._has_spoken and not (self._trimmed or self._scanner or self._steering or self.cut.finish)

    def decode(self, codec: ResumableCodec, document: Document) -> Event:
        """Gives the document the form of the client's API, and checks the prompt that it names."""
        if self._translate is not None:
            self._translate(document)
        event = codec.decode(document)
        if event.deltas and self._expected_ids is not None:
            if array("I", event.prompt_ids or []) != self._expected_ids:
                raise MismatchError("the engine did not take up the prompt ids", engine_refused=True)
            self._expected_ids = None
        if event.deltas and self._prompt_tokens is None:
            reported = event.usage.prompt if event.usage else None
            self._prompt_tokens = len(event.prompt_ids) if event.prompt_ids else reported
        if self.cut.finish:
            self._drop_output(event)
        return event

    def rewrite(self, delta: Delta, tokens: int | None) -> None:
        """`tokens` is the count of the whole answer so far. Raises MismatchError and StrayError."""
        self._join(delta, tokens)
        if self._steering:
            # The client's own stop strings may end an answer anywhere.
            is_last = delta.finish == STOP and delta.stop_string is None
            self._steering.check(delta.parts.get(TEXT, ""), is_last=is_last)

    def _drop_output(self, event: Event) -> None:
        """All that is wanted of the leg's one token is the chunk with the finish."""
        for delta in event.deltas:
            delta.parts, delta.token_ids, delta.logprobs, delta.stop_string = {}, [], 0, None
            delta.finish = delta.finish and self.cut.finish
        if usage := event.usage:
            usage.completion = 0

    def _join(self, delta: Delta, tokens: int | None) -> None:
        parts, channel = delta.parts, self._channel
        text = parts.get(channel, "")
        moves_on = bool(delta.finish) or any(each[0] in CALL_KINDS for each in parts)
        moves_on |= channel == REASONING and TEXT in parts
        if not (text or moves_on or REASONING in parts):
            return
        pending = ""
        if not self._has_spoken:
            self._has_spoken, pending = True, self.cut.pending
            self._check_first_words(delta, text, tokens)
        if self._trimmed:
            repeated = shared_length(text, self._trimmed)
            text, self._trimmed = text[repeated:], self._trimmed[repeated:] if repeated == len(text) else ""
        if (scanner := self._scanner) is None:
            text = pending + text
        else:
            text = scanner.feed(text, tokens or self.cut.tokens or 0)  # It was given the pending text.
            if scanner.found is not None:
                self.has_found_stop, parts = True, {channel: ""}
                delta.finish, delta.stop_string = STOP, scanner.found
            elif moves_on or not (scanner.sees_all_stops or scanner.is_inside_a_stop):
                self._scanner, text = None, text + scanner.flush()
        if text or channel in parts:
            # It comes before whatever the model has moved on to.
            delta.parts = {channel: text} | {key: part for key, part in parts.items() if key != channel}

    def add_up_usage(self, event: Event, whole: Transcript) -> None:
        before, usage = self.cut.tokens, event.usage
        if usage is None or before is None:
            event.usage = None  # It would describe only this leg.
            return
        usage.prompt = self._first_prompt_tokens or (usage.prompt and usage.prompt - before)
        is_running = event.deltas and whole.tokens is not None
        usage.completion = (whole.tokens or 0) if is_running else before + usage.completion
        # Parsers miscount once the tags are in the prompt: qwen3 takes the answer for thought.
        usage.reasoning = whole.reasoning_tokens

    def _check_first_words(self, delta: Delta, text: str, tokens: int | None) -> None:
        # A reasoning parser that misreads the prompt puts the answer in the wrong field.
        if self._channel == REASONING:
            is_first_token = tokens == (self.cut.tokens or 0) + 1
            is_misplaced = is_first_token and TEXT in delta.parts and REASONING not in delta.parts
        else:
            is_misplaced = REASONING in delta.parts and bool(self._transcript.text_channels)
        if is_misplaced:
            raise MismatchError("the reasoning parser lost its place", engine_refused=True)
        if self.cut.tokens and self._prompt_tokens and self._prompt_tokens == self._first_prompt_tokens:
            delivered = self._transcript.read(self._channel)
            if shared_length(text, delivered) >= min(len(text), len(delivered)) > 0:
                raise MismatchError("the engine began the answer again", engine_refused=True)
