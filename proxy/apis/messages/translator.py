"""Writes a continuation as Messages events."""

import os
from collections.abc import Iterator

import msgspec

from proxy.apis import sse
from proxy.apis.codec import LegContext, Translator
from proxy.apis.events import LENGTH, REASONING, TEXT, Delta, Kind, Usage
from proxy.apis.failures import parse_object
from proxy.apis.parsed_request import Document

# The notes: the type of the open block, the number of blocks so far, and the usage at the start.
BLOCK, BLOCKS, USAGE = "block", "blocks", "usage"
_BLOCK_TYPES = {TEXT: "text", REASONING: "thinking"}


class MessagesTranslator(Translator):
    text_keys = ("text", "thinking", "partial_json")

    def __init__(self, leg: LegContext) -> None:
        super().__init__()
        self._notes, self._first_usage = leg.notes, leg.notes[USAGE]
        self._finish = Delta({})
        self._arguments: list[str] = []  # Of the latest call.
        self._after_call = ""  # A block cannot be opened again, and its call may go on after such text.

    def write(self, delta: Delta) -> bytes:
        if delta.finish:
            self._finish = delta
        return b"".join(map(_encode, self._events(delta)))

    def end(self, usage: Usage | None) -> bytes:
        reason = self._stop_reason()
        stop_string = self._finish.stop_string if reason == "stop_sequence" else None
        stop = {"stop_reason": reason, "stop_sequence": stop_string}
        counts = self._first_usage | ({"output_tokens": usage.completion} if usage else {})
        ending = [{"type": "message_delta", "delta": stop, "usage": counts}, {"type": "message_stop"}]
        return b"".join(map(_encode, [*self._close(), *ending]))

    def _stop_reason(self) -> str:
        if self._finish.finish == LENGTH:
            return "max_tokens"
        # An agent must run a call that is whole, and must not run one that a stop string cut short.
        if self._finish.stop_string and parse_object("".join(self._arguments).encode()) is None:
            return "stop_sequence"
        return "tool_use" if self._begun_calls else "end_turn"

    def _events(self, delta: Delta) -> Iterator[Document]:
        for channel, text, call_id in self._pieces(delta):
            if call_id:
                self._arguments = []
                yield from self._open({"type": "tool_use", "id": call_id, "name": text, "input": {}})
            elif channel[0] is Kind.CALL_ARGUMENTS:
                self._arguments.append(text)
                yield self._delta({"type": "input_json_delta", "partial_json": text})
            elif channel == TEXT and self._notes[BLOCK] == "tool_use":
                self._after_call += text
            elif kind := _BLOCK_TYPES.get(channel):
                yield from self._say(kind, text)

    def _say(self, kind: str, text: str) -> Iterator[Document]:
        if self._notes[BLOCK] != kind:
            yield from self._open({"type": kind, kind: ""})
        yield self._delta({"type": f"{kind}_delta", kind: text})

    def _open(self, block: Document) -> Iterator[Document]:
        yield from self._close()
        yield {"type": "content_block_start", "content_block": block, "index": self._notes[BLOCKS]}
        self._notes[BLOCK], self._notes[BLOCKS] = block["type"], self._notes[BLOCKS] + 1

    def _close(self) -> Iterator[Document]:
        kind, self._notes[BLOCK] = self._notes[BLOCK], None
        if kind == "thinking":  # vLLM's signatures are random too.
            yield self._delta({"type": "signature_delta", "signature": os.urandom(16).hex()})
        if kind:
            yield {"type": "content_block_stop", "index": self._notes[BLOCKS] - 1}
        if text := self._after_call:
            self._after_call = ""
            yield from self._say("text", text)
            yield from self._close()

    def _delta(self, delta: Document) -> Document:
        return {"type": "content_block_delta", "delta": delta, "index": self._notes[BLOCKS] - 1}


def _encode(event: Document) -> bytes:
    return sse.encode_event(msgspec.json.encode(event), event["type"])
