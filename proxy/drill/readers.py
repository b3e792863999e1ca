"""Reads each API's answers as a strict client would. It shares no parsing with the relay that it checks."""

import time
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]
_TEXT_FIELDS = ("reasoning", "reasoning_content", "content")
_OUT_OF_ORDER = "its events are out of order"


@dataclass(kw_only=True)
class Reading:
    """An answer in the terms that all APIs share. A finish is named as chat names it."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    tokens: int | None = None
    prompt_tokens: int | None = None
    finishes: list[str] = field(default_factory=list)
    identities: set[str] = field(default_factory=set)
    flaws: list[str] = field(default_factory=list)  # The API's rules that it broke.
    has_ended: bool = False
    events: int = 0  # Those with text, so no keep-alive counts.
    longest_gap: float = 0  # Of a stream, the wait for its first text included.
    last_text_at: float = field(default_factory=time.monotonic)


class Reader:
    """What is not even shaped like the API's JSON raises LookupError, TypeError or AttributeError."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading

    def whole(self, document: Json) -> None:
        raise NotImplementedError

    def event(self, name: str | None, event: Json) -> None:
        raise NotImplementedError

    def done(self) -> None:
        """The line `data: [DONE]`."""
        self._expect(False, "it holds another API's end")

    def _expect(self, condition: object, flaw: str = _OUT_OF_ORDER) -> None:
        if not condition and flaw not in self._reading.flaws:
            self._reading.flaws.append(flaw)

    def _add_text(self, text: str) -> None:
        if text:
            reading, now = self._reading, time.monotonic()
            reading.text += text
            reading.events += 1
            reading.longest_gap = max(reading.longest_gap, now - reading.last_text_at)
            reading.last_text_at = now

    def _count(self, usage: Json | None, prompt: str = "input_tokens", output: str = "output_tokens") -> None:
        if usage:
            self._reading.tokens = usage[output]
            self._reading.prompt_tokens = usage.get(prompt, self._reading.prompt_tokens)


class ChunkReader(Reader):
    """Chat and completions."""

    _has_role = False

    def whole(self, document: Json) -> None:
        self._reading.text = self._read(document)

    def event(self, name: str | None, event: Json) -> None:
        self._add_text(self._read(event))

    def done(self) -> None:
        self._reading.has_ended = True

    def _read(self, document: Json) -> str:
        reading, text = self._reading, ""
        reading.identities.add(document["id"])
        self._count(document.get("usage"), "prompt_tokens", "completion_tokens")
        for choice in document["choices"]:
            message = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
            text += "".join(message.get(name) or "" for name in _TEXT_FIELDS)
            self._expect(not (text and reading.finishes), "it goes on after its finish")
            if message.get("role"):
                self._expect(not self._has_role, "it names its role twice")
                self._has_role = True
            reading.token_ids += choice.get("token_ids") or ()
            if reason := choice.get("finish_reason"):
                reading.finishes.append(reason)
        return text


class MessagesReader(Reader):
    _previous: str | None = None
    _block: str | None = None
    _index = -1

    def whole(self, document: Json) -> None:
        self._reading.identities.add(document["id"])
        self._reading.text = "".join(map(_block_text, document["content"]))
        self._finish(document.get("stop_reason"), document["usage"])

    def event(self, name: str | None, event: Json) -> None:
        kind, previous = event["type"], self._previous
        self._expect(name == kind, "an event's name is not its type")
        is_between_blocks = previous in ("message_start", "content_block_stop")
        is_in_block = previous in ("content_block_start", "content_block_delta")
        match kind:
            case "message_start":
                self._expect(previous is None)
                self._reading.identities.add(event["message"]["id"])
                self._count(event["message"].get("usage"))
            case "content_block_start":
                self._expect(is_between_blocks and event["index"] == self._index + 1)
                self._index, self._block = event["index"], event["content_block"]["type"]
                self._add_text(_block_text(event["content_block"]))
            case "content_block_delta":
                self._expect(is_in_block and event["index"] == self._index)
                text = _block_text(event["delta"])
                self._expect(not text or self._block in event["delta"], "a delta is not of its block's type")
                self._add_text(text)
            case "content_block_stop":
                self._expect(is_in_block and event["index"] == self._index)
            case "message_delta":
                self._expect(is_between_blocks)
                self._finish(event["delta"].get("stop_reason"), event["usage"])
            case "message_stop":
                self._expect(previous == "message_delta")
                self._reading.has_ended = True
            case _:  # A ping may come anywhere.
                return
        self._previous = kind

    def _finish(self, reason: str | None, usage: Json) -> None:
        self._reading.finishes.append(
            {"max_tokens": "length", "end_turn": "stop"}.get(reason or "", str(reason))
        )
        self._count(usage)


@dataclass
class _Item:
    id: str
    text: str = ""
    is_open: bool = True
    seen: set[str] = field(default_factory=set)


class ResponsesReader(Reader):
    """The drill offers no tools, so each item is a message or reasoning, and has one part."""

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._items: list[_Item] = []
        self._sequence = -1

    def whole(self, document: Json) -> None:
        self._reading.text = "".join(map(_item_text, document["output"]))
        self._finish(document)

    def event(self, name: str | None, event: Json) -> None:
        kind = event["type"].removeprefix("response.")
        self._expect(name == event["type"], "an event's name is not its type")
        self._expect((kind == "created") is (self._sequence < 0))
        self._expect(
            event["sequence_number"] == self._sequence + 1, "its sequence numbers are not consecutive"
        )
        self._sequence += 1
        if kind in ("completed", "incomplete"):
            self._end(event["response"])
        elif "response" in event:  # `in_progress` may come again, as a keep-alive.
            self._reading.identities.add(event["response"]["id"])
        elif kind == "output_item.added":
            self._expect(not self._open_item() and event["output_index"] == len(self._items))
            self._items.append(_Item(event["item"]["id"]))
        elif item := self._open_item():
            self._read_into(item, kind, event)
        else:
            self._expect(False)

    def _open_item(self) -> _Item | None:
        return self._items[-1] if self._items and self._items[-1].is_open else None

    def _read_into(self, item: _Item, kind: str, event: Json) -> None:
        named = event["item"]["id"] if "item" in event else event["item_id"]
        self._expect(
            (named, event["output_index"]) == (item.id, len(self._items) - 1), "an item's id changed"
        )
        step = kind.rpartition("_")[2]  # Such as "text.delta", whether of output or of reasoning.
        steps = ("part.added", "text.delta", "text.done", "part.done", "item.done")
        if step not in steps:
            return
        # Each step comes once and in this order, but for the deltas.
        self._expect(item.seen - {"text.delta"} == set(steps[: steps.index(step)]) - {"text.delta"})
        item.seen.add(step)
        if step == "text.delta":
            item.text += event["delta"]
            self._add_text(event["delta"])
        elif step.endswith(".done"):
            item.is_open = step != "item.done"
            text = event.get("part", event)["text"] if item.is_open else _item_text(event["item"])
            self._expect(text == item.text, "a done event differs from the deltas")

    def _end(self, response: Json) -> None:
        self._expect(not self._open_item())
        output, items = response["output"], self._items
        texts, ids = [_item_text(each) for each in output], [each["id"] for each in output]
        self._expect(texts == [each.text for each in items], "the final response differs from the deltas")
        self._expect(ids == [each.id for each in items], "the final response has other item ids")
        self._finish(response)
        self._reading.has_ended = True

    def _finish(self, response: Json) -> None:
        status = str(response["status"])
        self._reading.identities.add(response["id"])
        self._reading.finishes.append({"incomplete": "length", "completed": "stop"}.get(status, status))
        self._count(response["usage"])


def _block_text(block: Json) -> str:
    return str(block.get("text") or block.get("thinking") or "")


def _item_text(item: Json) -> str:
    return "".join(part["text"] for part in item.get("content") or ())
