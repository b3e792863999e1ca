"""What the requests of chat and completions share."""

from typing import Self, get_args

import msgspec
from pydantic import BaseModel

from proxy.apis.client_json import write_value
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
_MOST_CHOICES = 4096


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
        self.prompts, self.choices_per_prompt = self._count_prompts(), max(params.n or 1, 1)
        needs_replay = has_endless_stops or any(map(self.sets, fields.keys() & _REPLAY_ONLY_FIELDS))
        needs_replay |= self.choices > _MOST_CHOICES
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

    def _count_prompts(self) -> int:
        return 1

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
