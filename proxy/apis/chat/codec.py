"""The events of the chat completions API."""

from proxy.apis.chat.request import ChatRequest
from proxy.apis.choices import ResumableChoices
from proxy.apis.codec import LegContext
from proxy.apis.events import (
    REASONING,
    TEXT,
    Channel,
    Delta,
    Kind,
)
from proxy.apis.keep_alive import ChatKeepAlive
from proxy.apis.parsed_request import Document

_REASONING_KEYS = ("reasoning", "reasoning_content")  # Releases use either, or both.
_NOT_TEXT = frozenset({"role", "tool_calls", *_REASONING_KEYS})
_CALL_KEYS = {"name": Kind.CALL_NAME, "arguments": Kind.CALL_ARGUMENTS}


class Chat(ResumableChoices):
    path = "/v1/chat/completions"
    keep_alive_type = ChatKeepAlive
    request_type = ChatRequest
    has_reasoning = True

    def _read_parts(self, choice: Document) -> dict[Channel, str]:
        body = choice["delta"]
        thought = body.get("reasoning") or body.get("reasoning_content")
        parts = {REASONING: thought} if thought else {}
        for key, text in body.items():
            if text and key not in _NOT_TEXT:
                parts[TEXT if key == "content" else (Kind.TEXT, key)] = text
        for call in body.get("tool_calls") or ():
            index, function = call.get("index", 0), call.get("function") or {}
            if call.get("id"):
                parts[Kind.CALL_START, index] = "."  # A replay has another id.
            for key, kind in _CALL_KEYS.items():
                if function.get(key) or key == "arguments":
                    parts[kind, index] = parts.get((kind, index), "") + (function.get(key) or "")
        return parts

    def _write_choice(self, delta: Delta, choice: Document, leg: LegContext) -> None:
        body = choice["delta"]
        if REASONING in delta.parts and "reasoning_keys" not in leg.notes:
            leg.notes["reasoning_keys"] = [key for key in _REASONING_KEYS if body.get(key)]
        if leg.is_resumed:
            choice["delta"] = body = _rewritten(body, dict(delta.parts), leg.notes)
        if leg.added.reasoning:
            for key in body.keys() & _REASONING_KEYS:
                del body[key]
            if leg.engine.reasons or "reasoning_keys" in leg.notes:  # These would give it away.
                choice |= dict.fromkeys(choice.keys() & ("logprobs", "token_ids"))


def _rewritten(body: Document, parts: dict[Channel, str], notes: Document) -> Document:
    calls = [call for call in body.get("tool_calls") or () if _write_call(call, parts)]
    # What is left of the engine's own are its empty values.
    body = {key: value for key, value in body.items() if not value and key != "role"}
    for channel, text in parts.items():
        if channel == REASONING:
            body |= dict.fromkeys(notes["reasoning_keys"], text)
        elif channel[0] is Kind.TEXT:
            body["content" if channel == TEXT else str(channel[1])] = text
    return body | {"tool_calls": calls} if calls else body


def _write_call(call: Document, parts: dict[Channel, str]) -> bool:
    """Takes the call's own out of `parts`. Returns whether any of it is new."""
    index, function = call.get("index", 0), call.get("function") or {}
    if call.get("id") and not parts.pop((Kind.CALL_START, index), ""):
        del call["id"]  # The client keeps the id that it got first.
        call.pop("type", None)
    for key, kind in _CALL_KEYS.items():
        if function.get(key):
            function[key] = parts.pop((kind, index), "")
    return bool(call.get("id") or any(map(function.get, _CALL_KEYS)))


CHAT = Chat()
