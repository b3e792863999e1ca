"""The events and errors of the Responses API."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from proxy.apis import conversation, sse
from proxy.apis.as_chat import ChatBased
from proxy.apis.client_json import first_byte, is_true, read_text, split
from proxy.apis.codec import ABORTED, MARKED_FAILED, Codec, LegContext, Meaning, Outline, Post, Translator
from proxy.apis.conversation import Conversation, Message
from proxy.apis.events import REASONING, TEXT, Channel, Delta, Event, Kind, Usage
from proxy.apis.failures import Failure, FailureKind, MismatchError
from proxy.apis.keep_alive import ResponsesKeepAlive
from proxy.apis.nesting import UNREADABLE
from proxy.apis.parsed_request import Document, ParsedRequest
from proxy.apis.responses.request import ResponsesRequest
from proxy.apis.responses.store import store, unwrap
from proxy.apis.responses.translator import DONE, OPEN, RESPONSE, ResponsesTranslator, encode_event, note_done

_CLIENT_SIDE_TOOLS = ("function", "custom", "namespace")
_INDEXES = ("output_index", "content_index", "summary_index")
_CHANNELS = {"response.output_text.delta": TEXT, "response.reasoning_text.delta": REASONING}
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_ONE_TOKEN = {"input": "ping", "max_output_tokens": 1, "stream": True, "store": False, "ignore_eos": True}
_LONGEST_ID = 512
_MAY_BE_ABORTED = Failure(FailureKind.REJECTED, "an aborted response marked as completed")


class _Tool(msgspec.Struct):
    type: Any = None


class _Outline(Outline):
    background: Raw = Raw()
    tools: Raw = Raw()
    previous_response_id: Raw = Raw()

    def read_previous_response(self) -> str | None:
        return read_text(self.previous_response_id)

    def has_side_effects(self) -> bool:
        try:
            tools = split(self.tools, list[_Tool]) if first_byte(self.tools) == b"[" else []
        except msgspec.ValidationError:
            return True
        return is_true(self.background) or any(tool.type not in _CLIENT_SIDE_TOOLS for tool in tools)


class _PromptOutline(_Outline):
    input: Raw = Raw()
    instructions: Raw = Raw()

    def read_conversation(self) -> Conversation | None:
        if first_byte(self.input) == b'"':
            return conversation.of_messages([Message("user", content=self.input)], self.instructions)
        try:
            turns = split(self.input, list[Message])
        except UNREADABLE:
            return None
        return conversation.of_messages(turns, self.instructions) if turns else None


class StoredResponses(Codec):
    """Responses that live in the engine. Their client can cancel them, so `cancelled` is no failure."""

    streams = True
    token_keys = ("delta", "sequence_number")
    unrecorded_keys = ("token", "logprob", "bytes")

    def unwrap(self, body: bytes) -> bytes:
        return unwrap(body)

    def error_event(self, status: int, fields: Document, events_sent: bytes) -> bytes:
        numbers = re.findall(rb'"sequence_number":\s*(\d{1,15})', events_sent)
        # The API's own error event is flat, but the SDK raises only on an `error` key.
        event = {
            "type": "error",
            "sequence_number": int(numbers[-1]) + 1 if numbers else 0,
            **{key: fields.get(key) for key in ("code", "message", "param")},
            **msgspec.json.decode(self.error_body(status, fields)),
        }
        return sse.encode_event(msgspec.json.encode(event), "error")


class Responses(StoredResponses, ChatBased):
    path = "/v1/responses"
    keep_alive_type = ResponsesKeepAlive
    request_type = ResponsesRequest
    outline, prompt_outline = _Outline, _PromptOutline
    may_have_side_effects = stores_answers = True
    _notable_body = re.compile(rb'"status"\s*:\s*"(?:cancelled|failed)"')

    def for_request(self, outline: Outline) -> Codec:
        return STORED_RESPONSES if isinstance(outline, _Outline) and is_true(outline.background) else self

    def decode(self, document: Document) -> Event:
        name, item, text = document["type"], document.get("item") or {}, document.get("delta")
        if isinstance(text, str):
            kind = Kind.CALL_ARGUMENTS if "call" in name else Kind.TEXT
        else:
            is_call = name == "response.output_item.added" and item.get("type") not in (
                "message",
                "reasoning",
            )
            kind = Kind.CALL_START if is_call else Kind.STRUCTURE
            text = f"{item.get('type')} {item.get('name')};"
        channel = _CHANNELS.get(name) or (kind, name, *map(document.get, _INDEXES))
        event = Event([Delta({channel: text}, finish=name if name in _LAST_EVENTS else None)])
        if response := document.get("response"):
            event.model = response.get("model") or ""
            # Release 0.32 reports an abort this way too. Only a probe can tell.
            event.possible_truncation = _MAY_BE_ABORTED if response.get("status") == "completed" else None
        return event

    def count_prompt(self, event: Event, document: Document, leg: LegContext) -> int | None:
        """A response that has no limit of its own says how much of the context is left."""
        engine, room = leg.engine, (document.get("response") or {}).get("max_output_tokens")
        has_limit = (
            leg.request.sets("max_output_tokens") or engine.max_new_tokens or engine.chat_default_limit
        )
        return engine.context - room if engine.context and room and not has_limit else None

    def encode(self, event: Event, document: Document, leg: LegContext) -> bool:
        notes, name, item = leg.notes, document["type"], document.get("item")
        if name == "response.output_item.added":
            _note_ids(document["output_index"], item or {}, notes)
        response = document.get("response") or {}
        for key in response.keys() & ("id", "created_at"):
            response[key] = notes.setdefault(key, response[key])
        if leg.is_resumed:
            if isinstance(document.get("delta"), str):
                [document["delta"]] = event.deltas[0].parts.values()
            for holder in filter(None, (document, item, *response.get("output", ()))):
                for key in holder.keys() & ("id", "item_id", "call_id"):
                    holder[key] = notes.get(f"alias {holder[key]}", holder[key])
        if name == "response.created":
            notes |= {RESPONSE: msgspec.json.encode(response), DONE: b"", OPEN: None}
        elif name == "response.output_item.added":
            notes[OPEN] = item
        elif name == "response.output_item.done" and item:
            note_done(notes, item)
        elif name in _LAST_EVENTS and leg.is_resumed:
            notes["ending"] = encode_event(name.removeprefix("response."), {"response": response})
        return True

    def translator(
        self, leg: LegContext, request: ParsedRequest, delivered: Callable[[Channel], str]
    ) -> Translator:
        assert isinstance(request, ResponsesRequest)
        return ResponsesTranslator(leg, request, delivered)

    def encode_end(self, usage: Usage | None, leg: LegContext) -> bytes:
        return bytes(leg.notes["ending"])

    async def store(self, ending: bytes, request: ParsedRequest, post: Post) -> bytes:
        assert isinstance(request, ResponsesRequest)
        *closing, last = sse.split_events(ending)
        response = msgspec.json.decode(sse.data_of(last) or b"")["response"]
        await store(response, request, post)
        with suppress(MismatchError):
            # Releases differ in the event that ends such a response, and SDKs treat the two differently.
            if response["status"] == "incomplete" and b'"response.incomplete"' in await post(
                self.path, _ONE_TOKEN
            ):
                last = encode_event("incomplete", {"response": response})
        return b"".join([*closing, last])

    def _read_payload(self, document: Document) -> Meaning | Failure:
        kind = str(document.get("type"))
        if kind in _LAST_EVENTS:
            response = document.get("response")
            return (isinstance(response, dict) and self._read_answer(response)) or Meaning.END
        if kind in ("response.created", "response.queued", "response.in_progress") or kind.endswith(".added"):
            return Meaning.PRELUDE
        return Meaning.OUTPUT

    def _read_answer(self, document: Document) -> Failure | None:
        # An aborted stream says `completed`. Only one without a single token gives itself away.
        match document:
            case {
                "status": "completed",
                "output": [],
                "usage": {"input_tokens": read, "output_tokens": 0},
            } if read:
                return ABORTED
        return {"cancelled": ABORTED, "failed": MARKED_FAILED}.get(str(document.get("status")))


def _note_ids(index: int, item: Document, notes: Document) -> None:
    """An item keeps the ids that the client got first. A later engine's become their aliases."""
    for key in item.keys() & ("id", "call_id"):
        if len(str(item[key])) > _LONGEST_ID:
            raise ValueError("no id is this long")
        if (first := notes.setdefault(f"{key} {index}", item[key])) != item[key]:
            notes[f"alias {item[key]}"] = first


RESPONSES = Responses()
STORED_RESPONSES = StoredResponses()
