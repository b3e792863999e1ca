"""The four APIs: where each is, how it is asked, and how it is read."""

from collections.abc import Callable
from dataclasses import dataclass

from proxy.drill.readers import ChunkReader, Json, MessagesReader, Reader, ResponsesReader


@dataclass(frozen=True)
class Api:
    name: str
    path: str
    reader: type[Reader]
    ask: Callable[[str, int], Json]  # The fields for a text and a limit on tokens.


def _chat(text: str, tokens: int) -> Json:
    return _messages(text, tokens) | {"ignore_eos": True}


def _completions(text: str, tokens: int) -> Json:
    return {"prompt": text, "max_tokens": tokens, "ignore_eos": True}


def _messages(text: str, tokens: int) -> Json:
    """It has no `ignore_eos`."""
    return {"messages": [{"role": "user", "content": text}], "max_tokens": tokens}


def _responses(text: str, tokens: int) -> Json:
    return {"input": text, "max_output_tokens": tokens, "ignore_eos": True}


CHAT, COMPLETIONS, MESSAGES, RESPONSES = APIS = (
    Api("chat", "/v1/chat/completions", ChunkReader, _chat),
    Api("completions", "/v1/completions", ChunkReader, _completions),
    Api("messages", "/v1/messages", MessagesReader, _messages),
    Api("responses", "/v1/responses", ResponsesReader, _responses),
)


def api_at(url: str) -> Api:
    return next((api for api in APIS if url.endswith(api.path)), CHAT)
