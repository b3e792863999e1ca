"""What a streamed request asks for, as far as that decides how it can be resumed."""

import re
from collections.abc import Mapping
from enum import Enum
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Raw
from pydantic import BaseModel, ValidationError

from proxy.apis.client_json import first_byte, read_fields, read_value, split, write_fields
from proxy.apis.http import Request
from proxy.apis.nesting import UNREADABLE

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")
_GRAMMAR_FIELDS = (
    *("structured_outputs", "guided_json", "guided_regex"),
    *("guided_choice", "guided_grammar", "structural_tag"),
)
# Each makes the answer depend on more than a prompt that Lifeline can write.
_REPLAY_ONLY_FIELDS = ("use_beam_search", "prompt_embeds", "kv_transfer_params", "mm_payload", "suffix")
# After a cut, Lifeline searches each token for the stop strings. With more bytes of them, it only replays.
_LONGEST_STOP_FIELD = 4096
_SEVERAL_PROMPTS = re.compile(rb'\[\s*["\[]')
_EMPTY = (b"null", b"false", b"[]", b"{}", b'""')


class Api(Enum):
    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    MESSAGES = "/v1/messages"
    RESPONSES = "/v1/responses"


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Params(BaseModel):
    """Read by pydantic, so that `"yes"` or `2.0` means here what it does in the engine."""

    temperature: float | None = None
    top_k: int | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    n: int | None = None
    best_of: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    logprobs: bool | int | None = None
    top_logprobs: int | None = None
    return_token_ids: bool | None = None
    include_reasoning: bool | None = None
    echo: bool | None = None
    continue_final_message: bool | None = None
    stream_options: StreamOptions | None = None


_PARAMS = frozenset(Params.model_fields)


class _Typed(msgspec.Struct):
    type: Any = None


class _Message(msgspec.Struct):
    content: Raw = Raw()


class Ask:
    def __init__(self, api: Api, request: Request) -> None:
        """Raises msgspec.DecodeError for a body that only the engine can judge."""
        self.api = api
        self.request = request
        self._fields = read_fields(request.body)
        self._has_endless_stops = len(self._fields.get("stop", b"")) > _LONGEST_STOP_FIELD
        wanted = {
            name: self.read(name)
            for name in self._fields.keys() & _PARAMS
            if name != "stop" or not self._has_endless_stops
        }
        try:
            self.params = params = Params.model_validate(wanted)
        except ValidationError:
            raise msgspec.DecodeError("a parameter has the wrong type") from None
        stops = [params.stop] if isinstance(params.stop, str) else params.stop or []
        self.stops = [stop for stop in stops if stop]
        choice, answer_format = self.read("tool_choice"), self.read("response_format")
        self.offers_tools = self.sets("tools") and choice != "none"
        is_formatted = isinstance(answer_format, dict) and answer_format.get("type") not in (None, "text")
        is_forced = self.offers_tools and choice not in (None, "auto")
        self.has_grammar = is_formatted or is_forced or any(map(self.sets, _GRAMMAR_FIELDS))
        self.has_one_choice = (params.n or 1) == 1 and self._count_prompts() == 1
        self.model = self.read("model")

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def read(self, name: str) -> Any:
        return read_value(self._fields[name]) if name in self._fields else None

    def is_text(self, name: str) -> bool:
        return name in self._fields and first_byte(self._fields[name]) == b'"'

    def sets(self, name: str) -> bool:
        raw = self._fields.get(name)
        return raw is not None and (len(raw) > 5 or bytes(raw) not in _EMPTY)

    def body_with(self, changes: Mapping[str, Any]) -> bytes:
        """Every other field keeps its bytes. `msgspec.UNSET` removes one."""
        return write_fields({**self._fields, **changes})

    @property
    def is_deterministic(self) -> bool:
        params = self.params
        return params.temperature == 0 or params.top_k == 1 or params.seed not in (None, -1)

    @property
    def depends_on_history(self) -> bool:
        """A cut restarts the random generator and the counts behind these penalties."""
        params = self.params
        is_seeded = params.seed is not None and params.temperature != 0
        return is_seeded or bool(params.presence_penalty or params.frequency_penalty)

    @property
    def shows_logprobs(self) -> bool:
        return bool(self.params.logprobs) if self.api is Api.CHAT else self.params.logprobs is not None

    @property
    def shows_tokens(self) -> bool:
        return self.shows_logprobs or bool(self.params.return_token_ids)

    @property
    def text_lags(self) -> bool:
        """The engine keeps back text that could be the beginning of a stop string."""
        return any(len(stop) > 1 for stop in self.stops) and not self.params.include_stop_str_in_output

    @property
    def max_tokens(self) -> int | None:
        return (self.api is Api.CHAT and self.params.max_completion_tokens) or self.params.max_tokens

    def _count_prompts(self) -> int:
        prompt = self._fields.get("prompt")
        if (
            self.api is not Api.COMPLETIONS
            or prompt is None
            or not _SEVERAL_PROMPTS.match(memoryview(prompt))
        ):
            return 1
        return len(split(prompt, list[Raw]))

    @cached_property
    def can_be_continued(self) -> bool:
        """Whether the answer so far can become part of a new prompt."""
        if self.api not in (Api.CHAT, Api.COMPLETIONS) or (self.params.best_of or 1) != 1:
            return False
        return (
            self.has_one_choice
            and not self._has_endless_stops
            and not any(map(self.sets, _REPLAY_ONLY_FIELDS))
        )

    @cached_property
    def has_media(self) -> bool:
        try:
            messages = split(self._fields.get("messages", b"[]"), list[_Message])
            # Plain text is left undecoded: it can be megabytes.
            contents = [each.content for each in messages if first_byte(each.content) not in b'"n']
            parts = [part for each in contents for part in split(each, list[str | _Typed])]
        except UNREADABLE:
            return True
        return any(isinstance(part, _Typed) and part.type not in _TEXT_PARTS for part in parts)
