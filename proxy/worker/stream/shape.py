"""The shape of an event: its bytes, with holes where values change from one token to the next."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

_LONGEST_EVENT = 4096
# The kinds of hole, numbered as their groups in `_value_finder`, and what each may hold.
_TEXT, _IDS, _NUMBER = 2, 3, 4
_HOLES = {
    _TEXT: rb'((?:[^"\\\x00-\x1f]{1,16}+|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}){1,16}+)',
    _IDS: rb"(\[ ?\d{1,9}+(?:, ?\d{1,9}+)*+)",  # With its bracket, which parts it from the next when joined.
    _NUMBER: rb"([-+.\deE]{1,30}+)",
}
_Hole = tuple[int, bytes, bytes]  # Its kind, its key and its value.


class Shape:
    """`pattern` cuts an event into pieces: fixed ones and holes in turn, and last an empty one.

    The event has this shape if the fixed pieces equal `fixed`. They hold the stream's id, so the pattern
    knows only their lengths, or each stream would have to compile its own.
    """

    __slots__ = ("fixed", "ids_at", "kinds", "pattern", "pick", "template", "text_at")

    def __init__(self, fixed: tuple[bytes, ...], holes: list[_Hole]) -> None:
        self.fixed = fixed
        self.kinds = kinds = tuple([hole[0] for hole in holes])
        self.pattern = _pattern(tuple(map(len, fixed)), kinds)
        self.text_at = 2 * kinds.index(_TEXT) + 1 if _TEXT in kinds else -1
        self.ids_at = 2 * kinds.index(_IDS) + 1 if _IDS in kinds else -1
        # Unless the client gets the event as it came, it gets `template % pick(pieces)`.
        self.template: bytes | None = None
        self.pick: Callable[[Sequence[bytes]], Any] = tuple

    @classmethod
    def learn(cls, event: bytes, sent: bytes, keys: tuple[str, ...]) -> "Shape | None":
        """The client got `sent` for `event`. Only the values of `keys` become holes."""
        fixed, holes = _find_holes(event, keys)
        if all(hole[0] == _NUMBER for hole in holes):
            return None
        shape = cls(fixed, holes)
        if sent != event:
            fixed, sent_holes = _find_holes(sent, keys)
            # A number that Lifeline changed in this event would have to change in the next one too.
            if not sent_holes or any(hole[0] != _TEXT and hole not in holes for hole in sent_holes):
                return None
            shape.template = b"%s".join([piece.replace(b"%", b"%%") for piece in fixed])
            places = [shape.text_at if hole[0] == _TEXT else 2 * holes.index(hole) + 1 for hole in sent_holes]
            shape.pick = itemgetter(*places)
        return shape

    def can_be_merged(self, *, has_ids: bool) -> bool:
        """Whether its one text and its ids are all that adds up over several events."""
        return self.kinds.count(_TEXT) == 1 and self.kinds.count(_IDS) == has_ids

    def merge(self, last: bytes, text: bytes | bytearray, ids: bytes | bytearray) -> bytes:
        """One event in place of many: the last one, with the text and ids of all."""
        pieces: list[bytes | bytearray] = self.pattern.split(last)[1:-1]
        pieces[self.text_at] = text
        pieces[self.ids_at] = ids[:1] + ids[1:].replace(b"[", b",")
        return b"".join(pieces)


def _find_holes(event: bytes, keys: tuple[str, ...]) -> tuple[tuple[bytes, ...], list[_Hole]]:
    fixed, holes, start = [], [], 0
    for found in _value_finder(keys).finditer(event) if len(event) <= _LONGEST_EVENT else ():
        kind = found.lastindex or 0
        fixed.append(event[start : found.start(kind)])
        holes.append((kind, found[1], found[kind]))
        start = found.end(kind)
    return (*fixed, event[start:]), holes


@lru_cache
def _value_finder(keys: tuple[str, ...]) -> re.Pattern[bytes]:
    """Inside a string each quote is escaped, so no text can pass for a key."""
    names = "|".join(map(re.escape, keys)).encode()
    return re.compile(
        rb'"(%s)"\s*:\s*(?:"((?:[^"\\]|\\.)++)"|(\[ ?\d(?:, ?|\d)*+) ?\]|(-?\d[-+.\deE]*))' % names
    )


@lru_cache(maxsize=256)
def _pattern(lengths: tuple[int, ...], kinds: tuple[int, ...]) -> re.Pattern[bytes]:
    holes = [*map(_HOLES.__getitem__, kinds), b"()"]
    return re.compile(b"".join(b"(.{%d}+)%s" % pair for pair in zip(lengths, holes, strict=True)), re.DOTALL)
