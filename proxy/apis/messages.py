"""Anthropic's Messages API."""

import re

import msgspec

from proxy.apis import sse
from proxy.apis.codec import ABORTED, Codec, Document, Meaning
from proxy.apis.failures import Failure


class Messages(Codec):
    """Anthropic's Messages API."""

    streams = True
    has_end_event = True
    request_id_header = b"request-id"
    _notable_event = re.compile(rb'"(?:error|detail|message_delta|message_stop|ping)"')
    _notable_body = re.compile(rb'"type"\s*:\s*"message"')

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
