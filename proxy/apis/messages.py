"""Anthropic's Messages API."""

import re

import msgspec

from proxy.apis import sse
from proxy.apis.codec import ABORTED, LegContext, Meaning, ResumableCodec
from proxy.apis.events import Delta, Event, Kind
from proxy.apis.failures import Failure
from proxy.apis.keep_alive import MessagesKeepAlive
from proxy.apis.parsed_request import Document

# The deltas that bring text: its kind, and its key.
_TEXT_DELTAS = {
    "text_delta": (Kind.TEXT, "text"),
    "thinking_delta": (Kind.REASONING, "thinking"),
    "input_json_delta": (Kind.CALL_ARGUMENTS, "partial_json"),
}


class Messages(ResumableCodec):
    path = "/v1/messages"
    keep_alive_type = MessagesKeepAlive
    request_id_header = "request-id"
    token_keys = ("text", "thinking", "partial_json")
    _notable_body = re.compile(rb'"type"\s*:\s*"message"')

    def decode(self, document: Document) -> Event:
        name, index, delta = document["type"], document.get("index"), document.get("delta") or {}
        if delta.get("type") in _TEXT_DELTAS:
            kind, key = _TEXT_DELTAS[delta["type"]]
            return Event([Delta({(kind, index): delta[key] or ""})])
        block = document.get("content_block") or {}
        kind = Kind.CALL_START if block.get("type") == "tool_use" else Kind.STRUCTURE
        channel, traits = (kind, index, name, delta.get("type")), f"{block.get('type')} {block.get('name')};"
        model = (document["message"].get("model") or "") if name == "message_start" else None
        return Event([Delta({channel: traits})], model)

    def encode(self, event: Event, document: Document, leg: LegContext) -> bool:
        if leg.is_resumed and (delta := document.get("delta") or {}).get("type") in _TEXT_DELTAS:
            [delta[_TEXT_DELTAS[delta["type"]][1]]] = event.deltas[0].parts.values()
        return True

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
