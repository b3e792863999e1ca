"""Writes a continuation as Responses events. They are numbered on their way out, with the keep-alives."""

import os
from collections.abc import Callable, Iterator

import msgspec

from proxy.apis import sse
from proxy.apis.codec import LegContext, Translator
from proxy.apis.events import LENGTH, REASONING, TEXT, Channel, Delta, Kind, Usage
from proxy.apis.parsed_request import Document
from proxy.apis.responses.request import ResponsesRequest

# The notes: the response as it began and the items that are done, both as JSON, and the item that is open.
RESPONSE, DONE, OPEN = "response", "done", "open"
_CALL = "function_call"
_ITEM_TYPES = {TEXT: "message", REASONING: "reasoning"}
_TEXT_EVENTS = {"message": "output_text", "reasoning": "reasoning_text", _CALL: "function_call_arguments"}


class ResponsesTranslator(Translator):
    text_keys = ("delta",)

    def __init__(
        self, leg: LegContext, request: ResponsesRequest, delivered: Callable[[Channel], str]
    ) -> None:
        super().__init__()
        self._notes = notes = leg.notes
        self._first_response = notes[RESPONSE]
        self._functions = request.functions()
        self._hides_reasoning = leg.added.reasoning
        self._finish: str | None = None
        done = self._done_items()
        self._index = len(done)
        self._text = []  # Of the open item.
        for channel, kind in _ITEM_TYPES.items():
            if notes[OPEN] and notes[OPEN]["type"] == kind:
                earlier = (part["text"] for item in done if item["type"] == kind for part in item["content"])
                self._text.append(delivered(channel)[sum(map(len, earlier)) :])

    def write(self, delta: Delta) -> bytes:
        self._finish = delta.finish or self._finish
        return b"".join(self._events(delta))

    def end(self, usage: Usage | None) -> bytes:
        closing, response = b"".join(self._close()), msgspec.json.decode(self._first_response)
        response |= {"status": "completed", "output": self._done_items(), "usage": usage and _usage(usage)}
        if self._finish == LENGTH:
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return closing + encode_event("completed", {"response": response})

    def _events(self, delta: Delta) -> Iterator[bytes]:
        for channel, text, call_id in self._pieces(delta):
            if channel == REASONING and self._hides_reasoning:
                continue
            if call_id:
                yield from self._open(self._new_call(text, call_id))
            elif channel[0] is Kind.CALL_ARGUMENTS:
                yield self._add(text)
            elif kind := _ITEM_TYPES.get(channel):
                if (self._notes[OPEN] or {}).get("type") != kind:
                    yield from self._open(_new_item(kind))
                yield self._add(text)

    def _new_call(self, name: str, call_id: str) -> Document:
        namespace, function = self._functions.get(name, (None, {"name": name}))
        named = {
            "call_id": call_id,
            "name": function["name"],
            "namespace": namespace,
            "async": None,
            "caller": None,
        }
        return named | {"id": _new_id("fc"), "type": _CALL, "status": "in_progress", "arguments": ""}

    def _open(self, item: Document) -> Iterator[bytes]:
        yield from self._close()
        self._notes[OPEN] = item
        yield encode_event("output_item.added", {"item": item, "output_index": self._index})
        if item["type"] != _CALL:
            yield encode_event("content_part.added", self._place() | {"part": _part(item, "", [])})

    def _add(self, text: str) -> bytes:
        self._text.append(text)
        return self._text_event("delta", {"delta": text})

    def _close(self) -> Iterator[bytes]:
        if not (item := self._notes[OPEN]):
            return
        text = "".join(self._text)
        if item["type"] == _CALL:
            yield self._text_event("done", {"arguments": text, "name": item["name"]})
            item = item | {"arguments": text, "status": "completed"}
        else:
            yield self._text_event("done", {"text": text})
            yield encode_event("content_part.done", self._place() | {"part": _part(item, text, None)})
            item = item | {"content": [_part(item, text, None)], "status": "completed"}
        yield encode_event("output_item.done", {"item": item, "output_index": self._index})
        note_done(self._notes, item)
        self._index, self._text = self._index + 1, []

    def _text_event(self, stage: str, fields: Document) -> bytes:
        kind = self._notes[OPEN]["type"]
        logprobs: Document = {"logprobs": []} if kind == "message" else {}
        return encode_event(f"{_TEXT_EVENTS[kind]}.{stage}", self._place() | fields | logprobs)

    def _place(self) -> Document:
        item = self._notes[OPEN]
        place = {"item_id": item["id"], "output_index": self._index}
        return place if item["type"] == _CALL else place | {"content_index": 0}

    def _done_items(self) -> list[Document]:
        return msgspec.json.decode(b"[%s]" % self._notes[DONE][1:], type=list[Document])


def note_done(notes: Document, item: Document) -> None:
    notes[DONE], notes[OPEN] = b"%s,%s" % (notes.get(DONE, b""), msgspec.json.encode(item)), None


def encode_event(name: str, fields: Document) -> bytes:
    kind = f"response.{name}"
    return sse.encode_event(msgspec.json.encode({"type": kind, **fields, "sequence_number": 0}), kind)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(8).hex()}"


def _new_item(kind: str) -> Document:
    item = {"type": kind, "status": "in_progress"}
    if kind == "message":
        return item | {"id": _new_id("msg"), "role": "assistant", "content": [], "phase": None}
    return item | {"id": _new_id("rs"), "summary": [], "content": None, "encrypted_content": None}


def _part(item: Document, text: str, logprobs: list[Document] | None) -> Document:
    if item["type"] == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _usage(usage: Usage) -> Document:
    """With vLLM's own details, which are empty without its own tools."""
    read = {
        "cached_tokens": 0,
        "cache_write_tokens": 0,
        "input_tokens_per_turn": [],
        "cached_tokens_per_turn": [],
    }
    written = {"tool_output_tokens": 0, "output_tokens_per_turn": [], "tool_output_tokens_per_turn": []}
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": read,
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning, **written},
        "total_tokens": (usage.prompt or 0) + usage.completion,
    }
