"""Each API's way to open, end and fail an answer."""

import re
from enum import Enum, auto
from typing import Any

import msgspec

from proxy.apis import sse
from proxy.apis.failures import EngineError, Failure, FailureKind, judge_error, parse_object

Document = dict[str, Any]

_ABORTED = Failure(FailureKind.ABORTED, "the engine aborted the request")
_REFUSED = Failure(FailureKind.REJECTED, "the engine refused the request")
_MARKED_FAILED = Failure(FailureKind.ERROR, "the answer is marked as failed")
_OPENS_WITH_ERROR = re.compile(rb'\s*\{\s*"(?:error|detail|(?:object|type)"\s*:\s*"error)"')


class Meaning(Enum):
    COMMENT = auto()
    PRELUDE = auto()  # Sent before the model has said anything, so no reason to commit to this engine.
    OUTPUT = auto()
    END = auto()


class Dialect:
    """A route whose answers Lifeline knows nothing about, beyond vLLM's error shapes."""

    streams = False  # Whether `stream: true` is known to bring events.
    has_end_event = False
    # Events and bodies that match none of these are plain output, and are not parsed.
    _notable_event = re.compile(rb'"error"|"detail"|\[DONE\]')
    _notable_body: re.Pattern[bytes] | None = None
    _sign_of_abort: re.Pattern[bytes] | None = None  # It needs no parsing to be sure.

    def is_plain_output(self, events: bytes) -> bool:
        return events[0] in b"de" and self._notable_event.search(events) is None

    def read_event(self, data: bytes | None, document: Document | None) -> Meaning | Failure:
        """`document` is the event's data, if that is a JSON object."""
        if data is None:
            return Meaning.COMMENT
        if document is None:
            return Meaning.END if data.startswith(b"[DONE]") else Meaning.OUTPUT
        if error := EngineError.find(document):
            return judge_error(error, error.status or 500) or _REFUSED
        return self._read_payload(document)

    def read_body(self, status: int, body: bytes) -> Failure | None:
        """What is wrong with a whole answer, if the engine may be at fault."""
        if status >= 400:
            return judge_error(EngineError.in_body(body), status)
        if not _OPENS_WITH_ERROR.match(body) and not (self._notable_body and self._notable_body.search(body)):
            return None
        document = parse_object(body) or {}
        if error := EngineError.find(document):
            failure = judge_error(error, error.status or 500)
            # On a route of the operator's own, `{"detail": "done"}` can be the answer.
            is_remark = not self.streams and document.keys() == {"detail"} and error.message
            return None if is_remark and failure and not failure.claims_death else failure
        return self._read_answer(document)

    def read_part(self, part: bytes) -> Failure | None:
        """Like `read_body`, as far as a part of an answer can show it."""
        return _ABORTED if self._sign_of_abort and self._sign_of_abort.search(part) else None

    def error_body(self, status: int, fields: Document) -> bytes:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = kinds.get(status, "invalid_request_error")
        return msgspec.json.encode({"error": {"type": "server_error" if status >= 500 else kind, **fields}})

    def error_event(self, status: int, fields: Document, events_sent: bytes) -> bytes:
        """Ends a stream so that the official SDK raises. `events_sent` is the last write to the client."""
        return sse.encode_event(self.error_body(status, fields))

    def _read_payload(self, document: Document) -> Meaning | Failure:
        return Meaning.OUTPUT

    def _read_answer(self, document: Document) -> Failure | None:
        return None


class Choices(Dialect):
    """Chat, completions and the other routes that answer with `choices`."""

    streams = True
    has_end_event = True
    _notable_event = re.compile(rb'"(?:error|abort|detail)"|\[DONE\]')
    _notable_body = _sign_of_abort = re.compile(rb'"finish_reason"\s*:\s*"(?:abort|error)"')

    def _read_payload(self, document: Document) -> Meaning | Failure:
        if failure := self._read_answer(document):
            return failure
        choices = _objects(document.get("choices"))
        return Meaning.PRELUDE if choices and all(map(_says_nothing, choices)) else Meaning.OUTPUT

    def _read_answer(self, document: Document) -> Failure | None:
        reasons = [choice.get("finish_reason") for choice in _objects(document.get("choices"))]
        if "abort" in reasons:
            return _ABORTED
        return _MARKED_FAILED if "error" in reasons else None


class Embeddings(Dialect):
    """vLLM answers an aborted input with a 200 and a vector of no numbers."""

    _notable_body = _sign_of_abort = re.compile(rb'"embedding"\s*:\s*(?:\[\s*\]|"")')

    def _read_answer(self, document: Document) -> Failure | None:
        vectors = [item.get("embedding") for item in _objects(document.get("data"))]
        return _ABORTED if [] in vectors or "" in vectors else None


class Messages(Dialect):
    """Anthropic's Messages API."""

    streams = True
    has_end_event = True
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
                return _ABORTED
            case {"type": "message_stop"}:
                return Meaning.END
        return Meaning.OUTPUT

    def _read_answer(self, document: Document) -> Failure | None:
        return _ABORTED if document.get("type") == "message" and not document.get("stop_reason") else None


class StoredResponses(Dialect):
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
                return _ABORTED
        return {"cancelled": _ABORTED, "failed": _MARKED_FAILED}.get(str(document.get("status")))


def _objects(value: Any) -> list[Document]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _says_nothing(choice: Document) -> bool:
    delta = choice.get("delta")
    if not isinstance(delta, dict) or any(value for key, value in delta.items() if key != "role"):
        return False
    return not (choice.get("finish_reason") or choice.get("token_ids") or choice.get("logprobs"))


OPAQUE = Dialect()
CHOICES = Choices()
EMBEDDINGS = Embeddings()
MESSAGES = Messages()
RESPONSES = Responses()
STORED_RESPONSES = StoredResponses()
