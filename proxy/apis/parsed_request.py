"""What a streamed request asks for, as far as resuming goes, and how its API takes up an answer."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import msgspec
from msgspec import Struct
from pydantic import BaseModel, ValidationError

from proxy.apis.client_json import read_fields, read_value, write_fields
from proxy.apis.features import Features
from proxy.apis.grammar import Constraint
from proxy.apis.http import Request

Document = dict[str, Any]
Tokenize = Callable[[Document], Awaitable[list[int]]]  # Posts these fields to the engine's /tokenize.
_EMPTY = (b"null", b"false", b"[]", b"{}", b'""')


class Sampling(BaseModel):
    """Read by pydantic, so that `"yes"` or `2.0` means here what it does in the engine."""

    temperature: float | None = None
    top_k: int | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None


class Delivered(Struct, frozen=True):
    """What the client's part of an answer consists of, and what is known of its tokens."""

    text: bool
    reasoning: bool
    is_reasoning: bool  # The cut is inside its reasoning.
    other: bool  # Such as a tool call.
    has_all_ids: bool
    is_counted: bool


class AddedFields(Struct, frozen=True):
    """What Lifeline asks of an engine beyond what the client did. The codec removes their traces."""

    fields: Document = {}
    ids: bool = False
    running_usage: bool = False
    final_usage: bool = False
    reasoning: bool = False


class NewPrompt(Struct, frozen=True):
    """The client's prompt with the answer so far, as changes to the request."""

    changes: Document
    length: int | None = None  # In tokens.
    limit_fields: Sequence[str] = ("max_tokens",)  # Where the number of tokens that are left goes.
    needs_limit: bool = False
    trimmed: str = ""  # White space that was left off its end, and that the model may say again.
    # For a prompt that goes to another API: its path, and what gives its events the form of the client's.
    target: bytes | None = None
    translate: Callable[[Document], None] | None = None


class ParsedRequest:
    """As it stands it can only be replayed.

    To go on from a cut, an API either overrides `sources` to have another API do that, or all after it.
    """

    params_type: ClassVar[type[Sampling]] = Sampling

    can_be_continued = False  # Whether the answer so far can become part of a new prompt.
    prompts = choices_per_prompt = 1
    offers_tools = False
    has_grammar = False  # For the answer's text.
    hides_reasoning = False  # Lifeline asks for it all the same, and keeps it from the client.
    shows_tokens = False  # The client gets ids or log-probabilities.
    max_tokens: int | None = None
    min_tokens = 0
    stops: Sequence[str] = ()
    keeps_stop = False  # A stop string is part of the answer.
    may_show_last_token = False  # If the engine were told to keep stop strings.

    def __init__(self, request: Request) -> None:
        """Raises UNREADABLE for a body that only the engine can judge."""
        self.request = request
        self._fields = read_fields(request.body)
        names = self._fields.keys() & self.params_type.__pydantic_fields__.keys()
        try:
            self.params = self.params_type.model_validate({name: self.read(name) for name in names})
        except ValidationError:
            raise msgspec.DecodeError("a parameter has the wrong type") from None
        self.model = self.read("model")

    def read(self, name: str) -> Any:
        return read_value(self._fields[name]) if name in self._fields else None

    def sets(self, name: str) -> bool:
        raw = self._fields.get(name)
        return raw is not None and (len(raw) > 5 or bytes(raw) not in _EMPTY)

    def body_with(self, changes: Mapping[str, Any]) -> bytes:
        """Every other field keeps its bytes. `msgspec.UNSET` removes one."""
        return write_fields({**self._fields, **changes})

    def changed(self, changes: Mapping[str, Any]) -> Self:
        return type(self)(replace(self.request, body=self.body_with(changes)))

    @property
    def choices(self) -> int:
        return self.prompts * self.choices_per_prompt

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
    def text_lags(self) -> bool:
        """The engine keeps back text that could be the beginning of a stop string."""
        return any(len(stop) > 1 for stop in self.stops) and not self.keeps_stop

    def needs_steering(self, delivered: Delivered) -> bool:
        """A grammar starts over at a cut. That does no harm only while the model has done nothing but think.

        Ids may spell text that the client does not have, if a stop string kept it back.
        """
        return self.has_grammar and (delivered.text or not delivered.reasoning)

    def replay_changes(self, notes: Document) -> Document:
        """`notes` are the codec's own, of the stream so far."""
        return {}

    def added_fields(self, engine: Features) -> AddedFields:
        return AddedFields()

    def sources(self) -> Sequence["ParsedRequest"]:
        """The request for its codec's `source`. Of several, the one is right whose prompt is as long."""
        return [self] if self.can_be_continued else []

    def for_choice(self, choice: int) -> Self:
        """A request for that one alone."""
        return self

    def read_constraint(self) -> Constraint | None:
        """Its grammar, if that is of a kind that Lifeline can check."""
        return None

    def without_constraint(self) -> Self:
        """Called only if there is one."""
        raise NotImplementedError

    def constrain_to(self, regex: str, engine: Features) -> Document:
        raise NotImplementedError

    def can_rebuild_ids(self, delivered: Delivered, engine: Features) -> bool:
        """Whether ids that the engine did not give are to be had from its tokenizer."""
        return False

    async def tokenize_prompt(self, tokenize: Tokenize) -> list[int]:
        """Called only if `can_rebuild_ids`. Raises MismatchError."""
        raise NotImplementedError

    def tokens_are_safe(self, delivered: Delivered, engine: Features) -> bool:
        return False

    def text_is_safe(self, delivered: Delivered, engine: Features) -> bool:
        return False

    def may_lose_spaces(self, *, has_ids: bool) -> bool:
        """Whether a cut should not follow white space, since a new prompt might be trimmed of it."""
        return False

    def token_limit(self, engine: Features) -> int | None:
        """`max_tokens`, or what this engine takes in its place."""
        return self.max_tokens

    def prompt_from_ids(
        self, ids: list[int], answer: str, engine: Features, *, is_reasoning: bool
    ) -> NewPrompt:
        """Called only if `tokens_are_safe`. `ids` are of prompt and answer, and `answer` has its tags."""
        raise NotImplementedError

    async def prompt_from_text(
        self, answer: str, prompt_tokens: int | None, engine: Features, tokenize: Tokenize
    ) -> NewPrompt:
        """Called only if `text_is_safe`. `answer` has its tags. Raises MismatchError."""
        raise NotImplementedError
