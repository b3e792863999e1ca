"""For an API that vLLM itself serves by way of chat. Lifeline continues its streams in the same way."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

from proxy.apis.chat import CHAT, ChatRequest
from proxy.apis.client_json import write_fields, write_value
from proxy.apis.codec import ResumableCodec
from proxy.apis.http import Request
from proxy.apis.nesting import UNREADABLE
from proxy.apis.parsed_request import Document, ParsedRequest

_UNKNOWN_FORM = (LookupError, TypeError, AttributeError, ValueError, *UNREADABLE)


class ChatBasedRequest(ParsedRequest, ABC):
    shared_fields: Sequence[str]  # Those that mean the same in chat.

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.offers_tools = self.sets("tools")

    def sources(self) -> Sequence[ParsedRequest]:
        """None for a request with anything in it that Lifeline cannot put in chat's terms."""
        shared = {name: self._fields[name] for name in self.shared_fields if self.read(name) is not None}
        base = shared | {"stream": True, "stream_options": {"include_usage": True}}
        sources = []
        try:
            for chat in self._as_chats():
                own = {name: write_value(value) for name, value in chat.items() if value is not None}
                request = replace(self.request, target=CHAT.path.encode(), body=write_fields(base | own))
                sources.append(ChatRequest(request))
        except _UNKNOWN_FORM:
            return []
        return sources

    @abstractmethod
    def _as_chats(self) -> Iterator[Document]:
        """The other fields, in each way that an engine may have read them. It may raise as a dict does."""


class ChatBased(ResumableCodec, ABC):
    @property
    def source(self) -> ResumableCodec:
        return CHAT


def function(name: str, tool: Document, parameters: Document | None) -> Document:
    known = {key: tool.get(key) for key in ("description", "strict", "defer_loading")}
    given = {key: value for key, value in (known | {"parameters": parameters}).items() if value is not None}
    return {"type": "function", "function": {"name": name, **given}}


def call(call_id: str, name: str, arguments: str) -> Document:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def named_choice(name: str) -> Document:
    return {"type": "function", "function": {"name": name}}


def image(url: str) -> Document:
    return {"type": "image_url", "image_url": {"url": url}}


def json_format(schema: Document) -> Document:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
