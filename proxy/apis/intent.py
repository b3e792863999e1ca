"""The little that Lifeline reads from a request body. The engine gets the bytes as they came."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Raw

from proxy.apis import conversation
from proxy.apis.client_json import first_byte, read_fields, read_text, read_value, split, write_fields
from proxy.apis.codec import Codec
from proxy.apis.conversation import Conversation, Message
from proxy.apis.errors import Code, ProxyError
from proxy.apis.nesting import UNREADABLE
from proxy.apis.responses import RESPONSES, STORED_RESPONSES
from proxy.apis.routes import Route, Task

_CLIENT_SIDE_TOOLS = ("function", "custom", "namespace")
_MOST_VALUES = 1_500_000
# .NET's HttpClient does not quote a field's name.
_FIELD_HEAD = rb'; ?name="?%s"?\r\n(?:[^\r\n]{1,200}\r\n){0,3}\r\n'
_WORDS_FOR_TRUE = ("true", "t", "yes", "y", "on", "1")
_STREAM_FIELD = re.compile(_FIELD_HEAD % b"stream" + rb"(?i:%s)\r\n" % "|".join(_WORDS_FOR_TRUE).encode())
_FORM = re.compile(rb"\s*--")
_MODEL_FIELD = re.compile(_FIELD_HEAD % b"model" + rb"([^\r\n]{1,1000})\r\n")


@dataclass(slots=True)
class Intent:
    codec: Codec
    stream: bool
    repeatable: bool  # Whether sending it twice does no harm.
    model: str | None = None
    conversation: Conversation | None = None
    previous_response: str | None = None
    is_unwieldy: bool = False
    is_unreadable: bool = False


class _Request(msgspec.Struct):
    stream: Raw = Raw()
    model: Raw = Raw()
    prompt_cache_key: Raw = Raw()

    def read_conversation(self) -> Conversation | None:
        return None


class _Generation(_Request):
    messages: list[Message] | None = None
    system: Raw = Raw()
    prompt: Raw = Raw()

    def read_conversation(self) -> Conversation | None:
        if self.messages:
            return conversation.of_messages(self.messages, self.system)
        return conversation.of_prompt(self.prompt, self.system) if self.prompt else None


class _Tool(msgspec.Struct):
    type: Any = None


class _ResponsesRequest(_Request):
    background: Raw = Raw()
    tools: Raw = Raw()
    previous_response_id: Raw = Raw()


class _ResponsesGeneration(_ResponsesRequest):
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


def is_unwieldy(body: bytes) -> bool:
    """Whether it may hold so many values that taking it apart would hold up every stream."""
    # On text, `replace` counts commas several times faster than `count`.
    return len(body) > _MOST_VALUES and len(body) - len(body.replace(b",", b"", _MOST_VALUES)) == _MOST_VALUES


def read_intent(route: Route, content_type: str, body: bytes) -> Intent:
    codec = route.codec
    if not route.names_model or not body:
        return Intent(codec, stream=False, repeatable=route.repeatable)
    if content_type.startswith("multipart/"):
        stream, named = codec.streams and _STREAM_FIELD.search(body) is not None, _MODEL_FIELD.search(body)
        model = named and named[1].decode(errors="replace")
        return Intent(codec, stream, route.repeatable, model, is_unreadable=not _FORM.match(body))
    try:
        return _read_json(route, body)
    except UNREADABLE:
        # An engine whose stack is deeper might find side effects in it.
        repeatable = route.repeatable and codec is not RESPONSES
        return Intent(codec, stream=False, repeatable=repeatable, is_unreadable=True)


def _read_json(route: Route, body: bytes) -> Intent:
    codec, is_huge = route.codec, is_unwieldy(body)
    request = _decode(route, body, is_huge)
    stream, model = codec.streams and _is_true(request.stream), read_text(request.model)
    thread = _conversation(request) if route.task is Task.GENERATE else None
    if not isinstance(request, _ResponsesRequest):
        return Intent(codec, stream, route.repeatable, model, thread, None, is_huge)
    previous = read_text(request.previous_response_id)
    if _is_true(request.background):
        return Intent(STORED_RESPONSES, stream, False, model, thread, previous, is_huge)
    return Intent(codec, stream, _run_on_client(request.tools), model, thread, previous, is_huge)


def with_model(body: bytes, model: str) -> bytes:
    """For a body whose model was read. Every other field keeps its bytes. Raises ProxyError."""
    if not body.lstrip().startswith(b"{") and (named := _MODEL_FIELD.search(body)):
        return body[: named.start(1)] + model.encode() + body[named.end(1) :]
    try:
        return write_fields({**read_fields(body), "model": model})
    except UNREADABLE:
        raise ProxyError(Code.BAD_REQUEST, "The body is not valid JSON.") from None


def _decode(route: Route, body: bytes, is_huge: bool) -> _Request:
    """Messages of an odd form, or too many of them, cost a request only its conversation."""
    is_responses = route.codec is RESPONSES
    if route.task is Task.GENERATE and not is_huge:
        try:
            return split(body, _ResponsesGeneration if is_responses else _Generation)
        except msgspec.ValidationError:
            pass
    return split(body, _ResponsesRequest if is_responses else _Request)


def _conversation(request: _Request) -> Conversation | None:
    key = request.prompt_cache_key
    if len(key) > 2 and first_byte(key) == b'"':
        return conversation.named(bytes(key)[1:-1])
    return request.read_conversation()


def _run_on_client(tools: Raw) -> bool:
    try:
        listed = split(tools, list[_Tool]) if first_byte(tools) == b"[" else []
    except msgspec.ValidationError:
        return False
    return all(tool.type in _CLIENT_SIDE_TOOLS for tool in listed)


def _is_true(raw: Raw) -> bool:
    """As the engine's pydantic reads it."""
    if (first := first_byte(raw)) in b"tfn[{":  # So is the empty one of a missing field.
        return first == b"t"
    value = read_value(raw)
    return bool(value.lower() in _WORDS_FOR_TRUE if isinstance(value, str) else value == 1)
