"""What the turns of one conversation have in common, and no other conversation has."""

from dataclasses import dataclass
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Raw

from proxy.apis.client_json import split
from proxy.apis.nesting import UNREADABLE

LOOK_BACK = 4  # Turns. Other Lifelines may have carried the ones between.
_PREAMBLE = ("system", "developer")
_LONGEST_PREAMBLE = 16
_ANSWER_ITEMS = ("function_call", "reasoning", "custom_tool_call")
_END = 2048  # Of a longer text only the two ends are hashed, so a large prompt costs no more.
_OPENS_A_LIST = ord("[")


@dataclass(slots=True)
class Conversation:
    opening: int  # The same for each turn, in every Lifeline.
    mark: int | None = None  # Names this turn.
    earlier: tuple[int, ...] = ()  # The marks that the turns before it had, latest first.


class _Part(msgspec.Struct, gc=False):
    text: Raw = Raw()
    image_url: Raw = Raw()
    source: Raw = Raw()
    tool_use_id: Raw = Raw()


class Message(msgspec.Struct, gc=False):
    role: Any = None
    type: Any = None
    content: Raw = Raw()
    output: Raw = Raw()


def named(name: bytes) -> Conversation:
    """For a client that says which conversation it is in."""
    key = crc32(name)
    return Conversation(key, key, (key,))


def of_prompt(prompt: Raw, system: Raw) -> Conversation:
    """A bare prompt does not show where its turns begin, so only the same prompt is known again."""
    return Conversation(_hash_ends(memoryview(prompt), _hash_content(system, 0)))


def of_messages(turns: list[Message], system: Raw) -> Conversation:
    opening, first = _hash_content(system, 0) if system else 0, 0
    for turn in turns:
        opening = _hash_content(turn.content, opening)
        if turn.role not in _PREAMBLE or first == _LONGEST_PREAMBLE:
            break
        first += 1

    def mark(end: int) -> int:
        last = turns[end]
        return opening if end == first else _hash_content(last.content or last.output, opening + end)

    earlier = tuple(map(mark, _earlier_ends(turns))) if len(turns) > first + 1 else ()
    return Conversation(opening, mark(len(turns) - 1), earlier)


def _earlier_ends(turns: list[Message]) -> list[int]:
    """Each earlier request ended just before one of the model's answers."""
    ends = []
    for index in range(len(turns) - 1, max(len(turns) - 64 * LOOK_BACK, 0), -1):
        if _is_answer(turns[index]) and not _is_answer(turns[index - 1]):
            ends.append(index - 1)
            if len(ends) == LOOK_BACK:
                break
    return ends


def _is_answer(turn: Message) -> bool:
    return turn.role == "assistant" or turn.type in _ANSWER_ITEMS


def _hash_content(content: Raw, so_far: int) -> int:
    """Clients move `cache_control` from turn to turn, and turn a string into a list of parts to hold it."""
    text = memoryview(content)
    if not text or text[0] != _OPENS_A_LIST:
        return _hash_ends(text, so_far)
    try:
        parts = split(content, list[_Part])
    except UNREADABLE:
        return _hash_ends(text, so_far)
    for part in parts[:16] + parts[16:][-16:]:
        so_far = _hash_ends(
            memoryview(part.text or part.image_url or part.source or part.tool_use_id), so_far
        )
    return so_far


def _hash_ends(text: memoryview, so_far: int) -> int:
    """A checksum is enough: two conversations with the same one only share a replica."""
    if len(text) <= 2 * _END:
        return crc32(text, so_far)
    return crc32(text[-_END:], crc32(text[:_END], so_far + len(text)))
