"""The events of chat and completions, and of the other routes that answer with `choices`."""

import re
from abc import abstractmethod

import msgspec

from proxy.apis import sse
from proxy.apis.choices_request import ChoicesRequest
from proxy.apis.codec import ABORTED, MARKED_FAILED, Codec, LegContext, Meaning, ResumableCodec, objects
from proxy.apis.events import Channel, Delta, Event, Usage
from proxy.apis.failures import Failure
from proxy.apis.parsed_request import Document

BORROWED_PROMPT_IDS = "lifeline_prompt_ids"  # Of a translated chunk, until it is decoded.
_IDENTITY = ("id", "object", "created", "model")
_PROMPT_IDS = re.compile(rb'"prompt_token_ids" *: *(?=\[ *\d)')


class Choices(Codec):
    streams = True
    has_end_event = True
    token_keys = (
        *("text", "content", "reasoning", "reasoning_content", "arguments", "token_ids"),
        *("completion_tokens", "reasoning_tokens", "total_tokens"),
    )
    unrecorded_keys = ("index", "token", "logprob", "bytes")
    _notable_body = _sign_of_abort = re.compile(rb'"finish_reason"\s*:\s*"(?:abort|error)"')

    def _read_payload(self, document: Document) -> Meaning | Failure:
        choices = objects(document.get("choices"))
        for choice in choices:
            if choice.get("finish_reason"):
                return self._read_answer(document) or Meaning.FINISH
        return Meaning.PRELUDE if choices and all(map(_says_nothing, choices)) else Meaning.OUTPUT

    def _read_answer(self, document: Document) -> Failure | None:
        reasons = [choice.get("finish_reason") for choice in objects(document.get("choices"))]
        if "abort" in reasons:
            return ABORTED
        return MARKED_FAILED if "error" in reasons else None


class ResumableChoices(Choices, ResumableCodec):
    has_reasoning = False

    def decode(self, document: Document) -> Event:
        prompt_ids = document.pop(BORROWED_PROMPT_IDS, None) or document.get("prompt_token_ids")
        event = Event([], document.get("model") or "", prompt_ids)
        for choice in document["choices"]:
            parts, ids = self._read_parts(choice), choice.get("token_ids")
            logprobs = choice.get("logprobs")
            entries = len(logprobs.get("content") or logprobs.get("tokens") or ()) if logprobs else 0
            delta = Delta(parts, choice.get("index", 0), ids, entries, choice.get("finish_reason"))
            if delta.finish and isinstance(stop := choice.get("stop_reason"), str):
                delta.stop_string = stop
            if calls := choice.get("delta", {}).get("tool_calls"):
                delta.call_ids = {call.get("index", 0): call["id"] for call in calls if call.get("id")}
            event.deltas.append(delta)
            event.prompt_ids = event.prompt_ids or choice.get("prompt_token_ids")
        if usage := document.get("usage"):
            event.usage = Usage(usage.get("prompt_tokens"), usage.get("completion_tokens") or 0)
        return event

    def encode(self, event: Event, document: Document, leg: LegContext) -> bool:
        if "identity" not in leg.notes:
            leg.notes["identity"] = {name: document[name] for name in _IDENTITY if name in document}
        if leg.is_resumed:
            document.update(leg.notes["identity"])
        for delta, choice in zip(event.deltas, document["choices"], strict=True):
            if leg.is_resumed:
                _write_tokens_and_finish(delta, choice)
            if leg.added.ids or (leg.is_resumed and not delta.is_first):
                _blank(choice, "prompt_token_ids", leg)
            self._write_choice(delta, choice, leg)
        if leg.added.ids or leg.is_resumed:
            _blank(document, "prompt_token_ids", leg)
        if leg.is_continued and document.get("usage"):
            _write_usage(event.usage, document)
        return self._remove_traces(event, document, leg)

    def encode_end(self, usage: Usage | None, leg: LegContext) -> bytes:
        assert isinstance(leg.request, ChoicesRequest)
        options, done = leg.request.params.stream_options, sse.encode_event(b"[DONE]")
        if usage is None or not (options and options.include_usage):
            return done
        counts_reasoning = leg.engine.reasons and self.has_reasoning
        details = {"completion_tokens_details": {"reasoning_tokens": 0}} if counts_reasoning else {}
        chunk = {**leg.notes["identity"], "choices": [], "usage": details}
        chunk |= {"system_fingerprint": leg.engine.fingerprint} if leg.engine.fingerprint else {}
        _write_usage(usage, chunk)
        return sse.encode_event(msgspec.json.encode(chunk)) + done

    def shows_added_fields(self, data: bytes) -> bool:
        return b'token_ids"' in data or b'"usage"' in data

    def take_prompt_ids(self, event: bytes) -> tuple[bytes, bytes | None]:
        found = _PROMPT_IDS.search(event)
        end = event.find(b"]", found.end()) + 1 if found else 0
        if not (found and end) or event.find(b"\n", found.end(), end) >= 0:
            return event, None
        return event[: found.end()] + b"null" + event[end:], event[found.end() : end]

    @abstractmethod
    def _read_parts(self, choice: Document) -> dict[Channel, str]: ...

    @abstractmethod
    def _write_choice(self, delta: Delta, choice: Document, leg: LegContext) -> None: ...

    def _has_null_usage(self, leg: LegContext) -> bool:
        """Whether the chunks of a stream without running usage have that key."""
        return leg.engine.strict and not leg.added.final_usage

    def _remove_traces(self, event: Event, chunk: Document, leg: LegContext) -> bool:
        """Returns whether a stream without the added fields would hold this chunk at all."""
        added = leg.added
        if not chunk["choices"]:
            return not added.final_usage and leg.choice is None
        choice = chunk["choices"][0]
        finish = choice.get("finish_reason")
        is_wanted = finish and event.usage and event.usage.is_only_total and not added.final_usage
        if added.running_usage and not is_wanted:
            chunk["usage"] = None
            if not self._has_null_usage(leg):
                del chunk["usage"]
        if finish and added.final_usage and leg.engine.fingerprint:
            chunk["system_fingerprint"] = leg.engine.fingerprint  # Asking for usage moves it to that chunk.
        if added.ids:
            if choice.get("token_ids") == [] and choice.get("text") == "" and not finish:
                return False  # The Rust frontend gives the prompt's ids a chunk of their own.
            _blank(choice, "token_ids", leg)
        elif not added.reasoning:
            return True
        return choice.get("delta") != {} or bool(finish or choice.get("logprobs"))


def _says_nothing(choice: Document) -> bool:
    delta = choice.get("delta")
    if not isinstance(delta, dict) or choice.get("token_ids") or choice.get("logprobs"):
        return False
    return not any(value for key, value in delta.items() if key != "role")


def _write_tokens_and_finish(delta: Delta, choice: Document) -> None:
    choice["index"] = delta.choice
    if choice.get("token_ids"):
        choice["token_ids"] = delta.token_ids
    logprobs = choice.get("logprobs") or {}
    if repeated := len(logprobs.get("content") or logprobs.get("tokens") or ()) - delta.logprobs:
        choice["logprobs"] = {name: column and column[repeated:] for name, column in logprobs.items()}
    if delta.finish or choice.get("finish_reason"):
        choice["finish_reason"] = delta.finish
    if delta.stop_string is not None:
        choice["stop_reason"] = delta.stop_string


def _write_usage(usage: Usage | None, chunk: Document) -> None:
    if usage is None or usage.prompt is None:
        del chunk["usage"]
        return
    counts, total = chunk["usage"], usage.prompt + usage.completion
    counts.update(prompt_tokens=usage.prompt, total_tokens=total, completion_tokens=usage.completion)
    if (details := counts.get("prompt_tokens_details")) and details.get("cached_tokens"):
        details["cached_tokens"] = min(details["cached_tokens"], usage.prompt)
    details = counts.get("completion_tokens_details") or {}
    if usage.reasoning or "reasoning_tokens" in details:
        counts["completion_tokens_details"] = details | {"reasoning_tokens": usage.reasoning}


def _blank(holder: Document, key: str, leg: LegContext) -> None:
    if leg.engine.omits_nulls:
        holder.pop(key, None)
    elif key in holder:
        holder[key] = None


CHOICES = Choices()
