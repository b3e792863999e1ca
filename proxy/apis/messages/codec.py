"""The events and errors of the Messages API."""

import re
from collections.abc import Callable

import msgspec

from proxy.apis import sse
from proxy.apis.as_chat import ChatBased
from proxy.apis.codec import ABORTED, LegContext, Meaning, Translator
from proxy.apis.events import REASONING, TEXT, Channel, Delta, Event, Kind, Usage
from proxy.apis.failures import Failure
from proxy.apis.keep_alive import MessagesKeepAlive
from proxy.apis.messages.request import MessagesRequest
from proxy.apis.messages.translator import BLOCK, BLOCKS, USAGE, MessagesTranslator
from proxy.apis.parsed_request import Document, ParsedRequest

# The deltas that bring text, and its key in each.
_TEXT_KEYS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}
_CHANNELS = {"text": TEXT, "thinking": REASONING}
_PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class Messages(ChatBased):
    path = "/v1/messages"
    keep_alive_type = MessagesKeepAlive
    request_type = MessagesRequest
    request_id_header = "request-id"
    token_keys = ("text", "thinking", "partial_json")
    _notable_body = re.compile(rb'"type"\s*:\s*"message"')

    def decode(self, document: Document) -> Event:
        name, index, delta = document["type"], document.get("index"), document.get("delta") or {}
        if key := _TEXT_KEYS.get(delta.get("type", "")):
            return Event([Delta({_CHANNELS.get(key, (Kind.CALL_ARGUMENTS, index)): delta[key] or ""})])
        block = document.get("content_block") or {}
        kind = Kind.CALL_START if block.get("type") == "tool_use" else Kind.STRUCTURE
        channel, traits = (kind, index, name, delta.get("type")), f"{block.get('type')} {block.get('name')};"
        event = Event([Delta({channel: traits})])
        if name == "message_start":
            event.model, counts = (
                document["message"].get("model") or "",
                document["message"].get("usage") or {},
            )
            event.usage = Usage(sum(counts.get(key) or 0 for key in _PROMPT_COUNTS) or None, 0)
        return event

    def encode(self, event: Event, document: Document, leg: LegContext) -> bool:
        notes = leg.notes
        match document["type"]:
            case "content_block_delta" if leg.is_resumed:
                if key := _TEXT_KEYS.get(document["delta"].get("type")):
                    [document["delta"][key]] = event.deltas[0].parts.values()
            case "message_start":
                usage = document["message"].get("usage") or {}
                counts = {
                    key: int(usage[key] or 0) for key in (*_PROMPT_COUNTS, "output_tokens") if key in usage
                }
                notes |= {USAGE: counts, BLOCK: None, BLOCKS: 0}
            case "content_block_start":
                notes |= {BLOCK: document["content_block"]["type"], BLOCKS: document["index"] + 1}
            case "content_block_stop":
                notes[BLOCK] = None
        return True

    def translator(
        self, leg: LegContext, request: ParsedRequest, delivered: Callable[[Channel], str]
    ) -> Translator:
        return MessagesTranslator(leg)

    def error_body(self, status: int, fields: Document) -> bytes:
        kinds = {
            401: "authentication_error",
            403: "permission_error",
            404: "not_found_error",
            413: "request_too_large",
            429: "rate_limit_error",
            504: "timeout_error",
        }
        kind = kinds.get(status, "api_error" if status >= 500 else "invalid_request_error")
        error = {"type": kind, **fields}
        return msgspec.json.encode({"type": "error", "error": error, "request_id": fields.get("request_id")})

    def error_event(self, status: int, fields: Document, events_sent: bytes) -> bytes:
        return sse.encode_event(self.error_body(status, fields), "error")

    def _read_payload(self, document: Document) -> Meaning | Failure:
        match document:
            case {"type": "ping"}:
                return Meaning.COMMENT
            case {"type": "message_start" | "content_block_start" | "content_block_stop"}:
                return Meaning.PRELUDE
            case {"type": "message_delta", "delta": dict(delta)} if not delta.get("stop_reason"):
                return ABORTED
            case {"type": "message_stop"}:
                return Meaning.END
        return Meaning.OUTPUT

    def _read_answer(self, document: Document) -> Failure | None:
        return ABORTED if document.get("type") == "message" and not document.get("stop_reason") else None


MESSAGES = Messages()
