"""Pieces of a regex, in the dialect that both xgrammar and llguidance read."""

from collections.abc import Iterable

ANYTHING = r"[\s\S]*"

Span = tuple[int, int]  # The first and the last code point.


def literal(text: str) -> str:
    # Not \xNN: xgrammar takes a hex digit after it for a part of it.
    return "".join(c if c.isalnum() or c > "\uffff" else f"\\u{ord(c):04x}" for c in text)


def one_of(spans: Iterable[Span]) -> str:
    merged: list[Span] = []
    for first, last in sorted(spans):
        if merged and merged[-1][1] + 1 == first:
            first = merged.pop()[0]
        merged.append((first, last))
    members = "".join(literal(chr(a)) + (f"-{literal(chr(b))}" if a < b else "") for a, b in merged)
    return members if len(merged) == 1 and merged[0][0] == merged[0][1] else f"[{members}]"
