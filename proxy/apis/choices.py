"""What chat and completions share, with the other routes that answer with `choices`."""

import re
from abc import abstractmethod
from typing import Self, get_args

import msgspec
from pydantic import BaseModel

from proxy.apis import sse
from proxy.apis.client_json import write_value
from proxy.apis.codec import ABORTED, MARKED_FAILED, Codec, LegContext, Meaning, ResumableCodec, objects
from proxy.apis.events import Channel, Delta, Event, Usage
from proxy.apis.failures import Failure
from proxy.apis.features import RUNNING_USAGE, Features
from proxy.apis.grammar import Constraint, ConstraintKind
from proxy.apis.http import Request
from proxy.apis.parsed_request import AddedFields, Delivered, Document, ParsedRequest, Sampling

# Each has had its effect on the first leg, and would have it again in a continuation.
SPENT_FIELDS = dict.fromkeys(
    ("echo", "truncate_prompt_tokens", "prompt_logprobs", "return_prompt_text"), msgspec.UNSET
)
_CONSTRAINT_KINDS = get_args(ConstraintKind)
_GRAMMAR_FIELDS = ("structured_outputs", "structural_tag", *(f"guided_{kind}" for kind in _CONSTRAINT_KINDS))
_ANY_OBJECT = Constraint("json", {"type": "object"})
# Each makes the answer depend on more than a prompt that Lifeline can write.
_REPLAY_ONLY_FIELDS = ("use_beam_search", "prompt_embeds", "kv_transfer_params", "mm_payload", "suffix")
# After a cut, Lifeline searches each token for the stop strings. With more bytes of them, it only replays.
_LONGEST_STOP_FIELD = 4096
BORROWED_PROMPT_IDS = "lifeline_prompt_ids"  # Of a translated chunk, until it is decoded.
_IDENTITY = ("id", "object", "created", "model")
_PROMPT_IDS = re.compile(rb'"prompt_token_ids" *: *(?=\[ *\d)')


class _StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChoicesParams(Sampling):
    n: int | None = None
    best_of: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    logprobs: bool | int | None = None
    top_logprobs: int | None = None
    return_token_ids: bool | None = None
    include_reasoning: bool | None = None
    echo: bool | None = None
    continue_final_message: bool | None = None
    stream_options: _StreamOptions | None = None


class ChoicesRequest(ParsedRequest):
    params_type = ChoicesParams
    params: ChoicesParams

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        params, fields = self.params, self._fields
        has_endless_stops = len(fields.get("stop", b"")) > _LONGEST_STOP_FIELD
        if not has_endless_stops and (stop := self.read("stop")):
            stops = msgspec.convert([stop] if isinstance(stop, str) else stop, list[str])
            self.stops = [each for each in stops if each]
        self.keeps_stop = bool(params.include_stop_str_in_output)
        # That field makes vLLM spell out the token that ends an answer, unless it skips special tokens.
        self.may_show_last_token = params.skip_special_tokens is False or self.sets("stop_token_ids")
        self.max_tokens, self.min_tokens = params.max_tokens, params.min_tokens or 0
        form = self.read("response_format")
        is_formatted = isinstance(form, dict) and form.get("type") not in (None, "text")
        self.has_grammar = is_formatted or any(map(self.sets, fields.keys() & _GRAMMAR_FIELDS))
        self.choices_per_prompt = params.n or 1
        needs_replay = has_endless_stops or any(map(self.sets, fields.keys() & _REPLAY_ONLY_FIELDS))
        self.can_be_continued = (params.best_of or 0) <= self.choices_per_prompt and not needs_replay

    def for_choice(self, choice: int) -> Self:
        return self.changed(self._only(choice)) if self.choices > 1 else self

    def read_constraint(self) -> Constraint | None:
        """None also if it has several, since releases differ in which of them counts."""
        found: list[Constraint | None] = []
        match self.read("response_format"):
            case {"type": "json_schema", "json_schema": {"schema": schema}}:
                found.append(Constraint("json", schema))
            case {"type": kind} if kind != "text":
                found.append(_ANY_OBJECT if kind == "json_object" else None)
        given = self.read("structured_outputs")
        given = given if isinstance(given, dict) else {}
        found += [_ANY_OBJECT] * bool(given.get("json_object"))
        found += [None] * bool(given.get("structural_tag") or self.sets("structural_tag"))
        for kind in _CONSTRAINT_KINDS:
            values = given.get(kind), self.read(f"guided_{kind}")
            found += [Constraint(kind, value) for value in values if value is not None]
        return found[0] if len(found) == 1 else None

    def without_constraint(self) -> Self:
        changes: Document = dict.fromkeys(("response_format", *_GRAMMAR_FIELDS), msgspec.UNSET)
        # Its text has begun, so the answer is no call.
        return self.changed(changes | ({"tool_choice": "none"} if self.offers_tools else {}))

    def constrain_to(self, regex: str, engine: Features) -> Document:
        return {"guided_regex": regex} if engine.strict else {"structured_outputs": {"regex": regex}}

    def text_is_safe(self, delivered: Delivered, engine: Features) -> bool:
        return not self.sets("truncate_prompt_tokens")

    def _only(self, choice: int) -> Document:
        changes: Document = dict.fromkeys(("n", "best_of"), msgspec.UNSET)
        if (seed := self.params.seed) not in (None, -1):
            changes["seed"] = seed + choice % self.choices_per_prompt  # As vLLM seeds them.
        return changes

    def _ask_for(self, engine: Features, *, ids: bool, usage: bool) -> AddedFields:
        """Asks for ids and for running usage, unless the client has."""
        ids &= not self.params.return_token_ids
        fields: Document = {"return_token_ids": True} if ids else {}
        if not (usage and engine.counts):
            return AddedFields(fields, ids)
        options = self.params.stream_options
        final, running = (
            (options.include_usage, options.continuous_usage_stats) if options else (False, False)
        )
        if engine.strict:  # There, both are on unless they are turned off.
            final, running = final is not False, running is not False
        if not (final and running):
            fields["stream_options"] = write_value((self.read("stream_options") or {}) | RUNNING_USAGE)
        return AddedFields(fields, ids, running_usage=not (final and running), final_usage=not final)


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
