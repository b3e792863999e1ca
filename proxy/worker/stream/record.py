"""All that is kept of a stream for a resume. It holds only what the client has been sent."""

from array import array
from dataclasses import dataclass, field
from typing import Any

from proxy.worker.stream.transcript import Key, Transcript

CONTENT: Key = (0, "content")
REASONING: Key = (0, "reasoning")
IDS: Key = (0, "ids")
LOGPROBS: Key = (0, "logprobs")  # A byte for each entry: only their number matters.
ID_SIZE = array("I").itemsize


@dataclass(slots=True)
class Record:
    text: Transcript = field(default_factory=dict)
    tokens: Transcript = field(default_factory=dict)
    size: int = 0
    sent_at: float | None = None  # When the client last got output.
    why_lost: str | None = None  # Set once the record is no longer complete.

    identity: dict[str, Any] = field(default_factory=dict)  # What names the stream, such as its id.
    reasoning_fields: tuple[str, ...] = ()
    events: int = 0

    # Of the only choice, where there is only one.
    prompt_ids: bytes | None = None  # As JSON, since few streams ever need them.
    reported_prompt_tokens: int | None = None
    count: int | None = None
    has_all_ids: bool = False
    reasoning_span: tuple[int, int] = (0, 0)  # The counts before its first token and at its last.
    last_channel: Key = CONTENT
    next_offset: int = 0  # For the `text_offset` of log-probabilities.

    @property
    def knows_prompt(self) -> bool:
        return self.prompt_ids is not None or self.reported_prompt_tokens is not None

    @property
    def prompt_tokens(self) -> int | None:
        return self.prompt_ids.count(b",") + 1 if self.prompt_ids else self.reported_prompt_tokens

    def read(self, key: Key) -> str:
        return self.text.get(key, b"").decode()

    def ids(self) -> list[int]:
        return unpack_ids(self.tokens.get(IDS, b""))

    def rewind_to(self, count: int | None) -> None:
        """Forgets later ids. Only for a client that was not sent them."""
        if self.has_all_ids and count is not None and IDS in self.tokens:
            del self.tokens[IDS][count * ID_SIZE :]
            self.count = count

    def lose(self, why: str) -> None:
        self.why_lost = why
        self.text.clear()
        self.tokens.clear()
        self.reported_prompt_tokens, self.prompt_ids = self.prompt_tokens, None


def pack_ids(ids: list[int]) -> bytes:
    return array("I", ids).tobytes()


def unpack_ids(packed: bytes | bytearray) -> list[int]:
    return array("I", packed).tolist()
