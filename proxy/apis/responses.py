"""OpenAI's Responses API."""

import re

import msgspec

from proxy.apis import sse
from proxy.apis.codec import ABORTED, MARKED_FAILED, Codec, Document, Meaning
from proxy.apis.failures import Failure


class StoredResponses(Codec):
    """Responses that live in the engine. Their client can cancel them, so `cancelled` is no failure."""

    streams = True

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


class Responses(StoredResponses):
    """OpenAI's Responses API."""

    has_end_event = True
    stores_answers = True
    _notable_event = re.compile(rb'"(?:error|detail|response\.(?:completed|incomplete|failed))"')
    _notable_body = re.compile(rb'"status"\s*:\s*"(?:cancelled|failed)"')

    def _read_payload(self, document: Document) -> Meaning | Failure:
        kind = str(document.get("type"))
        if kind in ("response.completed", "response.incomplete", "response.failed"):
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


RESPONSES = Responses()
STORED_RESPONSES = StoredResponses()
