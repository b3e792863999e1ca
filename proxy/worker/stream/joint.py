"""Edits the chunks of a continuation, so that they read as the rest of the first answer."""

from dataclasses import dataclass

from proxy.apis.codec import Document
from proxy.worker.stream import redress
from proxy.worker.stream.ask import Ask
from proxy.worker.stream.extras import prompt_ids_in
from proxy.worker.stream.record import REASONING, Record, pack_ids
from proxy.worker.stream.seam import Seam, shared_length
from proxy.worker.stream.stops import StopScanner
from proxy.worker.stream.transcript import MismatchError

REASONING_FIELDS = ("reasoning", "reasoning_content")


@dataclass(slots=True)
class Joint:
    ask: Ask
    record: Record
    seam: Seam
    expected_prompt: bytes | None = None  # The ids that the engine must echo.
    is_redressed: bool = False
    trimmed: str = ""  # White space that was left off the prompt, and that the model may say again.
    scanner: StopScanner | None = None
    scans_to_the_end: bool = False  # The engine was told to leave stop strings in.
    stopped_early: bool = False  # At a stop string that the engine cannot see.
    _has_spoken: bool = False
    _prompt_tokens: int | None = None

    def receive(self, chunk: Document) -> None:
        """Checks a chunk and gives it the form of the client's API."""
        if self.expected_prompt is not None and chunk["choices"]:
            if pack_ids(prompt_ids_in(chunk, chunk["choices"][0]) or []) != self.expected_prompt:
                raise MismatchError("the engine did not take up the prompt ids", engine_refused=True)
            self.expected_prompt = None
        if self._prompt_tokens is None and chunk["choices"]:
            ids = prompt_ids_in(chunk, chunk["choices"][0])
            self._prompt_tokens = len(ids) if ids else (chunk.get("usage") or {}).get("prompt_tokens")
        if self.is_redressed:
            redress.as_chat(chunk, self.ask)

    def join(self, choice: Document, count: int | None) -> None:
        """`count` is the number of this leg's tokens so far. Reasoning is under the key `reasoning`."""
        delta = choice.get("delta", choice)
        is_thought = self.record.last_channel == REASONING
        field = "reasoning" if is_thought else "content" if "delta" in choice else "text"
        text = delta.get(field) or ""
        moves_on = bool(choice.get("finish_reason") or delta.get("tool_calls"))
        moves_on |= is_thought and bool(delta.get("content"))
        if not (text or moves_on or delta.get("reasoning")):
            return
        if not self._has_spoken:
            self._has_spoken = True
            self._check_phase(delta, is_thought, count)
            self._check_for_a_new_start(text)
            text = self._untrimmed(text) if self.scanner else self.seam.pending + self._untrimmed(text)
        else:
            text = self._untrimmed(text)
        if self.scanner is not None:
            text = self._scan(self.scanner, text, choice, count, moves_on)
        if text or delta.get(field):
            delta[field] = text

    def add_up(self, usage: Document, reasoning_tokens: int) -> None:
        before = self.seam.count or 0
        prompt = self.record.prompt_tokens or usage["prompt_tokens"] - before
        usage["completion_tokens"] = before + (usage.get("completion_tokens") or 0)
        usage["prompt_tokens"], usage["total_tokens"] = prompt, prompt + usage["completion_tokens"]
        if (details := usage.get("prompt_tokens_details")) and details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], prompt)
        if (details := usage.get("completion_tokens_details")) and "reasoning_tokens" in details:
            # Parsers miscount once the tags are in the prompt: qwen3 takes the answer for thought.
            details["reasoning_tokens"] = reasoning_tokens

    def _check_phase(self, delta: Document, is_thought: bool, count: int | None) -> None:
        """A reasoning parser that misreads the prompt puts the answer in the wrong field."""
        skipped_the_tag = is_thought and count == 1 and delta.get("content") and not delta.get("reasoning")
        if skipped_the_tag or (not is_thought and delta.get("reasoning")):
            raise MismatchError("the reasoning parser lost its place", engine_refused=True)

    def _check_for_a_new_start(self, text: str) -> None:
        has_same_prompt = self._prompt_tokens is not None and self._prompt_tokens == self.record.prompt_tokens
        delivered = self.record.read(self.record.last_channel)
        if (
            has_same_prompt
            and self.seam.count
            and shared_length(text, delivered) >= min(len(text), len(delivered)) > 0
        ):
            raise MismatchError("the engine began the answer again", engine_refused=True)

    def _untrimmed(self, text: str) -> str:
        if not self.trimmed:
            return text
        repeated = shared_length(text, self.trimmed)
        self.trimmed = self.trimmed[repeated:] if repeated == len(text) else ""
        return text[repeated:]

    def _scan(self, scanner: StopScanner, text: str, choice: Document, count: int | None, ends: bool) -> str:
        least = self.ask.params.min_tokens or 0
        text = scanner.feed(text, armed=not least or (self.seam.count or 0) + (count or 0) > least)
        if scanner.found is not None:
            self.stopped_early = True
            for later in (
                ("content", "tool_calls") if self.record.last_channel == REASONING else ("tool_calls",)
            ):
                choice.get("delta", {}).pop(later, None)
            choice["finish_reason"], choice["stop_reason"] = "stop", scanner.found
        elif ends or not (self.scans_to_the_end or scanner.is_inside_a_stop):
            self.scanner = None
            text += scanner.flush()
        return text
