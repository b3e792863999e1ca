"""Each API's way to open, end and fail an answer."""

import re
from enum import Enum, auto
from typing import Any

import msgspec

from proxy.apis import sse
from proxy.apis.failures import EngineError, Failure, FailureKind, judge_error, parse_object

Document = dict[str, Any]

ABORTED = Failure(FailureKind.ABORTED, "the engine aborted the request")
_REFUSED = Failure(FailureKind.REJECTED, "the engine refused the request")
MARKED_FAILED = Failure(FailureKind.ERROR, "the answer is marked as failed")
_OPENS_WITH_ERROR = re.compile(rb'\s*\{\s*"(?:error|detail|(?:object|type)"\s*:\s*"error)"')


class Meaning(Enum):
    COMMENT = auto()
    PRELUDE = auto()  # Sent before the model has said anything, so no reason to commit to this engine.
    OUTPUT = auto()
    END = auto()


class Codec:
    """A route whose answers Lifeline knows nothing about, beyond vLLM's error shapes."""

    streams = False  # Whether `stream: true` is known to bring events.
    has_end_event = False
    stores_answers = False  # Whether the engine keeps each answer, under the id that it opens with.
    request_id_header: bytes | None = None  # Where its clients look for the id, beside x-request-id.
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
        return ABORTED if self._sign_of_abort and self._sign_of_abort.search(part) else None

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


class Embeddings(Codec):
    """vLLM answers an aborted input with a 200 and a vector of no numbers."""

    _notable_body = _sign_of_abort = re.compile(rb'"embedding"\s*:\s*(?:\[\s*\]|"")')

    def _read_answer(self, document: Document) -> Failure | None:
        vectors = [item.get("embedding") for item in objects(document.get("data"))]
        return ABORTED if [] in vectors or "" in vectors else None


def objects(value: Any) -> list[Document]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


OPAQUE = Codec()
EMBEDDINGS = Embeddings()
