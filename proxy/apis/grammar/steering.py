"""The ways in which a text can go on, as a regex for the engine."""

from collections import defaultdict

from proxy.apis.failures import MismatchError
from proxy.apis.grammar.matcher import Matcher
from proxy.apis.grammar.patterns import ANYTHING, Span, literal, one_of

_WIDE_LOOKS = 1200  # Enough to go through every character up to U+FFFF.
_MOST_WAYS, _LONGEST_WAY = 64, 48  # The engine has to compile the result.
_FEW = 8
_BLANK = frozenset(b" \t\r\n")


class Steering:
    """Serves for one step. Whatever its regex matches begins with a character that fits."""

    def __init__(self, matcher: Matcher, *, is_json: bool) -> None:
        self._matcher, self._is_json = matcher, is_json
        self._wide_looks = _WIDE_LOOKS

    def ways_on(self) -> str:
        """Empty if the text has to end here."""
        may_end = self._matcher.is_complete
        spans, may_pad = self._next_characters()
        if may_pad and not may_end:
            # Only what may follow a space, which ends a number. A model that wanted something else after a
            # number would otherwise add a digit in each round.
            with self._matcher.after(b" "):
                spans, _ = self._next_characters()
        if not spans and not may_end:
            raise MismatchError("the constraint on the output allows no way to go on")
        if not spans or (may_end and self._is_json):
            return ""
        ways = self._branch(spans, 0, _MOST_WAYS) if _count(spans) <= _MOST_WAYS else one_of(spans) + ANYTHING
        # The model chooses between the end and the rest, as it would under the client's constraint.
        return f"({ways})?" if may_end else ways

    def _branch(self, spans: list[Span], length: int, most_ways: int) -> str:
        share = most_ways // _count(spans)
        firsts: dict[str, list[Span]] = defaultdict(list)
        for code in (code for first, last in spans for code in range(first, last + 1)):
            with self._matcher.after(chr(code).encode()):
                firsts[self._rest(length + 1, share)].append((code, code))
        ways = [one_of(first) + rest for rest, first in firsts.items()]
        return ways[0] if len(ways) == 1 else f"({'|'.join(ways)})"

    def _rest(self, length: int, most_ways: int) -> str:
        """Follows the grammar while it leaves little choice, so that a key or an enum's value comes whole."""
        if self._matcher.is_complete:
            return ANYTHING if self._matcher.next_bytes() else ""
        if length >= _LONGEST_WAY or len(self._matcher.next_bytes()) > _FEW + len(_BLANK):
            return ANYTHING
        spans, may_pad = self._next_characters()
        # With no looks left, some characters may be missing.
        if not 0 < _count(spans) <= min(_FEW, most_ways) or self._wide_looks <= 0:
            return ANYTHING
        return (f"{literal(' ')}?" if may_pad else "") + self._branch(spans, length, most_ways)

    def _next_characters(self) -> tuple[list[Span], bool]:
        """Leaves out JSON's padding, with which a model could put off its answer for ever."""
        allowed = self._matcher.next_bytes()
        may_pad = self._is_json and b"\n" in allowed  # No string holds a bare newline.
        spans = [(byte, byte) for byte in allowed if byte < 0x80 and not (may_pad and byte in _BLANK)]
        for byte in allowed:
            if byte >= 0x80:
                spans += self._wide(b"", byte)
        return spans, may_pad

    def _wide(self, before: bytes, byte: int) -> list[Span]:
        """The characters that fit and begin with these bytes, of which the matcher has all but the last."""
        if self._wide_looks <= 0:
            return []
        self._wide_looks -= 1
        begun = before + bytes([byte])
        size = 2 if begun[0] < 0xE0 else 3 if begun[0] < 0xF0 else 4
        with self._matcher.after(begun[-1:]):
            allowed = self._matcher.next_bytes()
            if len(begun) < size - 1:
                return [span for each in allowed for span in self._wide(begun, each)]
        try:
            base = ord((begun + b"\x80").decode()) - 0x80
        except UnicodeDecodeError:  # A Lark grammar can ask for bytes that are no text.
            return []
        if allowed == bytes(range(0x80, 0xC0)):
            return [(base + 0x80, base + 0xBF)]
        return [(base + each, base + each) for each in allowed if 0x80 <= each < 0xC0]


def _count(spans: list[Span]) -> int:
    return sum(last - first + 1 for first, last in spans)
