"""Sorts an answer's text into reasoning, content and tool calls. It starts afresh with each request."""

import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

_CALL_HEAD = re.compile(r'\s*\{"name": "(.*?)", "arguments": ')


class Piece(NamedTuple):
    """The text of a "call" is the tool's name; the "arguments" that follow belong to it."""

    kind: Literal["content", "reasoning", "call", "arguments"]
    text: str


class Parser:
    def __init__(self, *, in_reasoning: bool, max_calls: int) -> None:
        self._state: Callable[[], Iterator[Piece]] = self._reasoning if in_reasoning else self._content
        self.begins_in_reasoning = in_reasoning
        self._max_calls = max_calls
        self._unread = ""
        self._calls = 0

    @property
    def called_tool(self) -> bool:
        return self._calls > 0

    def add(self, text: str) -> list[Piece]:
        self._unread += text
        pieces: list[Piece] = []
        state = None
        while state != self._state:
            state = self._state
            pieces += (piece for piece in state() if piece.text)
        return pieces

    def _reasoning(self) -> Iterator[Piece]:
        self._unread = self._unread.removeprefix("<think>")
        if not "<think>".startswith(self._unread):
            yield Piece("reasoning", self._read_until("</think>", then=self._content))

    def _content(self) -> Iterator[Piece]:
        if not self._max_calls:
            text, self._unread = self._unread, ""
        else:
            text = self._read_until("<tool_call>", then=self._call_head)
        if not self._calls:
            yield Piece("content", text)

    def _call_head(self) -> Iterator[Piece]:
        if head := _CALL_HEAD.match(self._unread):
            self._unread, self._state = self._unread[head.end() :], self._arguments
            self._calls += 1
            if self._calls <= self._max_calls:
                yield Piece("call", head[1])

    def _arguments(self) -> Iterator[Piece]:
        text = self._read_until("}\n</tool_call>", then=self._content)
        if self._calls <= self._max_calls:
            yield Piece("arguments", text)

    def _read_until(self, tag: str, *, then: Callable[[], Iterator[Piece]]) -> str:
        """Takes the text before `tag`, and leaves unread an end that may be the tag's beginning."""
        text, found, self._unread = self._unread.partition(tag)
        if found:
            self._state = then
            return text
        partial = next((size for size in range(len(tag) - 1, 0, -1) if text.endswith(tag[:size])), 0)
        self._unread = text[len(text) - partial :]
        return text[: len(text) - partial]
