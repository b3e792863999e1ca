"""The chat messages that vLLM makes of a Messages or a Responses conversation, before it renders them."""

import json
from collections.abc import Iterator
from typing import Any

from proxy.sim.dialects.conversation import Content, Message
from proxy.sim.eras import Json
from proxy.sim.errors import ErrorInfo, Refused


def from_messages(system: Content, messages: list[Message]) -> list[Message]:
    chat: list[Message] = []
    for message in (Message("system", system), *messages):
        if message.role == "system":
            texts = _texts(message.content)
            text = "".join(text for text in texts if not text.startswith("x-anthropic-billing-header"))
            chat += [Message("system", text)] if text else []
        elif isinstance(message.content, list):
            chat += _from_blocks(message.role, message.content)
        else:
            chat.append(message)
    return chat


def from_items(items: list[Json]) -> list[Message]:
    """Reasoning, text and calls that follow each other are one message, which has room for one text."""
    chat: list[Message] = []

    def assistant(*, lacking: str | None = None) -> Message:
        if not chat or chat[-1].role != "assistant" or (lacking and getattr(chat[-1], lacking) is not None):
            chat.append(Message("assistant"))
        return chat[-1]

    for item in items:
        match item:
            case {"type": "function_call"}:
                message = assistant()
                message.tool_calls = [*(message.tool_calls or ()), {"function": item}]
            case {"type": "function_call_output", "output": str() | list() as output}:
                chat.append(Message("tool", output if isinstance(output, str) else _parts(output)))
            case {"type": "reasoning"}:
                assistant(lacking="reasoning").reasoning = _first_text(
                    item.get("content") or item.get("summary")
                )
            case {"role": "assistant"}:
                assistant(lacking="content").content = _first_text(item.get("content"))
            case {"role": str(role), "content": str() | list() as content}:
                chat.append(Message(role, content if isinstance(content, str) else _parts(content)))
            case _:
                raise Refused(ErrorInfo(f"Unsupported input item type: {item.get('type')}", param="input"))
    return chat


def _from_blocks(role: str, blocks: list[Json]) -> Iterator[Message]:
    """Each tool result is a message of its own, and comes before whatever else the user says."""
    parts, calls, thought = [], [], ""
    for block in blocks:
        match block:
            case {"type": "text", "text": text} if text:
                parts.append(block)
            case {"type": "image"}:
                parts.append(_image(block))
            case {"type": "thinking", "thinking": str(text)}:
                thought += text
            case {"type": "tool_use"}:
                arguments = json.dumps(block.get("input") or {})
                calls.append({"function": {"name": block.get("name"), "arguments": arguments}})
            case {"type": "tool_result"}:
                result = block.get("content")
                yield Message("tool", "\n".join(_texts(result)))
                if images := [_image(part) for part in _parts(result) if part.get("type") == "image"]:
                    yield Message("user", images)
    if parts or role != "user":
        yield Message(role, parts, reasoning=thought, tool_calls=calls)


def _image(block: Json) -> Json:
    match block.get("source"):
        case {"type": "url", "url": url}:
            pass
        case dict(source):
            url = f"data:{source.get('media_type', 'image/jpeg')};base64,{source.get('data', '')}"
        case _:
            url = ""
    return {"type": "image_url", "image_url": {"url": url}}


def _parts(content: Any) -> list[Json]:
    return [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []


def _texts(content: Any) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [str(part["text"]) for part in _parts(content) if "text" in part]


def _first_text(content: Any) -> str:
    return next(iter(_texts(content)), "")
