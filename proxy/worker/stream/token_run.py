"""Passes on tokens without parsing them, while each event differs from the last only in its text and ids."""

import re
from functools import lru_cache
from time import monotonic

import msgspec

from proxy.apis.codec import Document

MOST_TOKENS = 512
MOST_BYTES = MOST_TOKENS * 256  # What a run may hold before its record hears of it.
_TEXT = rb'((?:[^"\\\x00-\x1f]|\\["\\/bfnrt]){1,120}+)'
_IDS = rb"(\d{1,9}+(?:,\d{1,9}+)*+)"
# Whatever else changes from token to token, such as usage, holds a digit.
_TOKEN_EVENT = re.compile(
    rb'(data: [^\n]*?(?:"delta":\{"(content|reasoning)|"index":0,"text)":")%s("\D*?"token_ids":\[)%s(\]\D*)'
    % (_TEXT, _IDS)
)
_LONGEST_EVENT = 2048


class TokenRun:
    __slots__ = ("_ids", "_room", "_text", "field", "head", "rest", "sent_at", "sent_tail")

    def __init__(self, model: re.Match[bytes], sent_tail: bytes | None, room: int) -> None:
        self.field = (model[2] or b"text").decode()
        self.sent_at = 0.0  # Of its latest token, if it has had one.
        self.head, self.sent_tail = model[1], sent_tail
        self.rest = _rest_of_event(model[4], model[6])
        self._room = min(room, MOST_TOKENS)
        self._text, self._ids = bytearray(), bytearray()

    @classmethod
    def after(cls, event: bytes, sent: bytes, room: int) -> "TokenRun | None":
        """`event` held one token's text and nothing else, and the client got `sent` for it."""
        model = _TOKEN_EVENT.fullmatch(event) if len(event) <= _LONGEST_EVENT else None
        if model is None:
            return None
        if sent == event:
            return cls(model, None, room)
        tail = sent.removeprefix(event[: model.end(3)])
        # The client's copy must not hold ids, which would have to change too.
        return cls(model, tail, room) if tail.startswith(b'"') and b'"token_ids":null' in tail else None

    def take(self, event: bytes) -> bytes | None:
        """What the client is to get, or None if this is not one event of the run."""
        head = self.head
        if not event.startswith(head) or (found := self.rest.fullmatch(event, len(head))) is None:
            return None
        text, ids = found.groups()
        if not self.keep(text, ids):
            return None
        self.sent_at = monotonic()
        return event if self.sent_tail is None else b"".join((head, text, self.sent_tail))

    def keep(self, text: bytes, ids: bytes) -> bool:
        """False if it has no room for them."""
        room = self._room - 1 - ids.count(b",")
        if room < 0:
            return False
        self._room = room
        self._text += text
        self._ids += b"," + ids
        return True

    def read(self) -> tuple[str, list[int]]:
        """All that it has taken. Raises ValueError."""
        return msgspec.json.decode(b'["%s",[%s]]' % (self._text, self._ids[1:]), type=tuple[str, list[int]])


def holds_only_text(chunk: Document) -> bool:
    match chunk["choices"]:
        case [{"index": 0} as choice] if not (choice.get("logprobs") or choice.get("finish_reason")):
            return sum(map(bool, choice.get("delta", {}).values())) <= 1
    return False


@lru_cache(maxsize=64)
def _rest_of_event(before_ids: bytes, after_ids: bytes) -> re.Pattern[bytes]:
    return re.compile(_TEXT + re.escape(before_ids) + _IDS + re.escape(after_ids))
