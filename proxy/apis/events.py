"""What an event of any API says, in neutral terms. A codec reads these, and writes them back once edited."""

from collections.abc import Hashable
from enum import StrEnum, auto

from msgspec import Struct

from proxy.apis.failures import Failure


class Kind(StrEnum):
    TEXT = auto()
    REASONING = auto()
    CALL_NAME = auto()
    CALL_ARGUMENTS = auto()
    # These two stand for something that has no text. Their value is only compared with a replay's.
    CALL_START = auto()
    STRUCTURE = auto()  # Such as the start or the end of a block.


# A part of an answer that only ever grows: its kind, and then whatever tells it from others of that kind.
Channel = tuple[Hashable, ...]
TEXT: Channel = (Kind.TEXT,)
REASONING: Channel = (Kind.REASONING,)
CALL_KINDS = frozenset({Kind.CALL_START, Kind.CALL_NAME, Kind.CALL_ARGUMENTS})
TEXTLESS_KINDS = frozenset({Kind.CALL_START, Kind.STRUCTURE})
# The reasons for a finish that Lifeline has to know.
STOP, LENGTH, TOOL_CALLS = "stop", "length", "tool_calls"
# These end a leg that was only to finish the reasoning, with its tag or without. No client sees them.
REASONING_CLOSED, REASONING_LEFT_OPEN = REASONING_ENDS = "reasoning_closed", "reasoning_left_open"


class Delta(Struct):
    """What one event adds to one choice."""

    parts: dict[Channel, str]  # In the order in which the model wrote them.
    choice: int = 0
    token_ids: list[int] | None = None
    logprobs: int = 0  # The number of entries. When it is lowered, the last ones remain.
    finish: str | None = None
    stop_string: str | None = None
    call_ids: dict[Hashable, str] | None = None  # Of the calls that begin here, by their index.
    is_first: bool = False  # Lifeline sets it: the client has nothing of this choice yet.

    def has_news(self, *, shows_ids: bool) -> bool:
        return any(self.parts.values()) or bool(
            self.finish or self.logprobs or (shows_ids and self.token_ids)
        )


class Usage(Struct):
    prompt: int | None
    completion: int
    # Lifeline sets these for the codec.
    reasoning: int = 0
    is_only_total: bool = False  # The engine was asked for running usage, and gave just this.


class Event(Struct):
    deltas: list[Delta]
    model: str | None = None  # None for an event that never names one.
    prompt_ids: list[int] | None = None
    usage: Usage | None = None
    possible_truncation: Failure | None = None  # It ends the answer in a way that an abort would too.
