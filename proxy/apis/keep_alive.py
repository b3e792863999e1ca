"""Events that fill a stream's silence and change no answer. SDKs drop comments, so some clients count none.

Each stream has one of these, on the client's side, so it outlasts retries, resumes and a fallback.
"""

import os
import re
from time import time
from typing import Any

import msgspec
from msgspec import Raw

from proxy.apis import sse
from proxy.apis.client_json import first_byte, read_fields, write_fields
from proxy.apis.nesting import UNREADABLE

_PING = sse.encode_event(b'{"type":"ping"}', "ping")
_NUMBER_KEY = b'"sequence_number":'
# No brace but the event's last follows this number, so it is not one in a tool's schema or in metadata.
_NUMBER_AND_REST = re.compile(rb'\d++((?:,"\w++":"[^"\\]*+")*+\}\r?\n\r?\n)')


class KeepAlive:
    """As it stands it has no event, and its stream gets only comments."""

    edits = False  # Whether all events must pass through `edit`. It is settled before the first output.

    def prepare(self, body: bytes, request_id: str) -> bytes:
        """Returns the body that engines are to get. Raises UNREADABLE."""
        return body

    def note_first_write(self, events: bytes) -> None:
        """The client's stream opens with these."""

    def next_event(self, model: str, last_write: bytes) -> bytes:
        """Ready to be sent, or empty. `model` is the one that engines are asked for."""
        return b""

    def edit(self, events: bytes) -> bytes:
        """Makes whole events agree with the keep-alives that came before them."""
        return events


class MessagesKeepAlive(KeepAlive):
    def next_event(self, model: str, last_write: bytes) -> bytes:
        return _PING


class _ChunkKeepAlive(KeepAlive):
    """A chunk that adds nothing to the first choice. Many clients take for granted that a chunk has one."""

    _id_prefix: str
    _object: str
    _nothing: dict[str, Any]

    def __init__(self) -> None:
        self._request_id = ""
        self._identity: dict[str, Any] = {}  # The id and the time of all chunks.
        self._model: Raw | None = None  # Once an engine has named it.

    def prepare(self, body: bytes, request_id: str) -> bytes:
        self._request_id = request_id
        return body

    def note_first_write(self, events: bytes) -> None:
        if not self.edits:
            chunk = _fields_of(sse.split_events(events)[0])
            self._identity = {key: chunk[key].copy() for key in ("id", "created") if key in chunk}
            self._model = chunk.get("model", Raw(b'""')).copy()

    def next_event(self, model: str, last_write: bytes) -> bytes:
        if last_write and _fields_of(sse.split_events(last_write)[-1]).get("choices") == Raw(b"[]"):
            return b""  # Clients take the usage from the last chunk.
        if self._model is None and not self.edits:
            self.edits = True
            # vLLM makes its id in the same way, so its log can still be searched for this one.
            self._identity = {"id": self._id_prefix + self._request_id, "created": int(time())}
        choice = {"index": 0, **self._nothing, "logprobs": None, "finish_reason": None}
        rest = {"object": self._object, "model": self._model or model, "choices": [choice]}
        return sse.encode_event(write_fields(self._identity | rest))

    def edit(self, events: bytes) -> bytes:
        return b"".join(map(self._with_identity, sse.split_events(events)))

    def _with_identity(self, event: bytes) -> bytes:
        chunk = _fields_of(event)
        if "choices" not in chunk:
            return event
        if self._model is None and "model" in chunk:
            self._model = chunk["model"].copy()
        return _with_fields(event, chunk | self._identity)


class ChatKeepAlive(_ChunkKeepAlive):
    # It has no role: OpenAI's SDK would join that to the engine's.
    _id_prefix, _object, _nothing = "chatcmpl-", "chat.completion.chunk", {"delta": {"content": ""}}


class CompletionsKeepAlive(_ChunkKeepAlive):
    _id_prefix, _object, _nothing = "cmpl-", "text_completion", {"text": ""}


class ResponsesKeepAlive(KeepAlive):
    """It numbers all events, whatever numbers they had. If the engine is late, it also opens the response."""

    edits = True

    def __init__(self) -> None:
        self._id = Raw()
        self._count = 0
        self._created_at = 0  # Set if Lifeline has opened the response.
        self._has_output = False

    def prepare(self, body: bytes, request_id: str) -> bytes:
        fields = read_fields(body)
        if "request_id" in fields:
            self._id = fields["request_id"].copy()
            return body
        # Not the request's own id, which a client may use twice, and which others may guess.
        self._id = Raw(b'"resp_%s"' % os.urandom(16).hex().encode())
        return write_fields(fields | {"request_id": self._id})

    def next_event(self, model: str, last_write: bytes) -> bytes:
        if self._has_output:
            return self._empty_delta(last_write)
        kind = "response.in_progress" if self._created_at else "response.created"
        self._created_at = self._created_at or int(time())
        response = {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "model": model,
            "status": "in_progress",
            "output": [],
            # The API requires these. The engine's own `in_progress` brings their true values.
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
        }
        return self._own_event(kind, response=response)

    def edit(self, events: bytes) -> bytes:
        """It runs for each token."""
        before, _, after = events.partition(_NUMBER_KEY)
        if self._has_output and (found := _NUMBER_AND_REST.fullmatch(after)):
            self._count += 1
            return b'%s"sequence_number":%d%s' % (before, self._count - 1, found[1])
        each = sse.split_events(events)
        return b"".join(map(self.edit if len(each) > 1 else self._parse_and_number, each))

    def _empty_delta(self, last_write: bytes) -> bytes:
        """A silence follows a delta, since other events wait for the next one.

        Some SDKs refuse OpenAI's own `keepalive`, and that for Node forgets the output at `in_progress`.
        """
        last = sse.split_events(last_write)[-1] if last_write else b""
        fields = _fields_of(last)
        if first_byte(fields.get("delta", Raw())) != b'"':
            return b""
        nothing = {"delta": "", **({"logprobs": []} if "logprobs" in fields else {})}
        return _with_fields(last, self._numbered(fields | nothing))

    def _parse_and_number(self, event: bytes) -> bytes:
        fields, self._has_output = _fields_of(event), True
        if self._created_at and fields.get("type") == Raw(b'"response.created"'):
            return b""
        return _with_fields(event, self._numbered(fields)) if "sequence_number" in fields else event

    def _own_event(self, kind: str, **fields: Any) -> bytes:
        return sse.encode_event(write_fields(self._numbered({"type": kind, **fields})), kind)

    def _numbered(self, fields: dict[str, Any]) -> dict[str, Any]:
        self._count += 1
        return fields | {"sequence_number": self._count - 1}


def _fields_of(event: bytes) -> dict[str, Raw]:
    """Empty unless its data is a JSON object. Each is a view, which keeps all of the data in memory."""
    try:
        return read_fields(sse.data_of(event) or b"{}")
    except UNREADABLE:
        return {}


def _with_fields(event: bytes, fields: dict[str, Any]) -> bytes:
    others = [line + b"\n" for line in event.splitlines() if line and not line.startswith(b"data:")]
    return b"".join(others) + sse.encode_event(msgspec.json.encode(fields))
