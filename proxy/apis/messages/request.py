"""A Messages request as the chat request that vLLM makes of it."""

import json
from collections.abc import Iterator
from typing import Any

from proxy.apis import as_chat
from proxy.apis.as_chat import ChatBasedRequest
from proxy.apis.parsed_request import Document

_BILLING_HEADER = "x-anthropic-billing-header"  # Claude Code sends it as a system block, and vLLM drops it.
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class MessagesRequest(ChatBasedRequest):
    shared_fields = (
        *("model", "max_tokens", "min_tokens", "temperature", "top_p", "top_k", "watermarking", "cache_salt"),
        *("kv_transfer_params", "vllm_xargs", "chat_template_kwargs"),
    )

    def _as_chats(self) -> Iterator[Document]:
        thinking, output = self.read("thinking") or {}, self.read("output_config") or {}
        schema = (output.get("format") or {}).get("schema")
        fields = {
            "stop": self.read("stop_sequences"),
            "response_format": as_chat.json_format(schema) if schema else None,
            "thinking_token_budget": thinking.get("budget_tokens"),
            **self._tools(),
        }
        # Which of these an engine takes depends on its template.
        efforts = ["none", "low", None] if thinking.get("type") == "disabled" else [output.get("effort")]
        for messages in self._conversations():
            for effort in efforts:
                yield fields | {"messages": messages, "reasoning_effort": effort}

    def _tools(self) -> Document:
        if not (tools := self.read("tools")):
            return {}
        choice = self.read("tool_choice") or {"type": "auto"}
        kind = choice["type"]
        return {
            "tools": [as_chat.function(each["name"], each, _object_schema(each)) for each in tools],
            "tool_choice": as_chat.named_choice(choice["name"]) if kind == "tool" else _TOOL_CHOICES[kind],
            "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
        }

    def _conversations(self) -> Iterator[list[Document]]:
        """vLLM moves later system messages into the first, for a template that takes only that."""
        system = _system(_system_text(self.read("system") or []))
        messages = [each for turn in self.read("messages") for each in _messages(turn)]
        yield system + messages
        if later := [each for each in messages if each["role"] == "system"]:
            merged = _system("".join(each["content"] for each in system + later))
            yield merged + [each for each in messages if each["role"] != "system"]


def _object_schema(tool: Document) -> Document:
    schema: Document = tool["input_schema"]
    return schema if "type" in schema else schema | {"type": "object"}


def _system_text(content: str | list[Document]) -> str:
    texts = [content] if isinstance(content, str) else [block["text"] for block in content]
    return "".join(text for text in texts if not text.startswith(_BILLING_HEADER))


def _system(text: str) -> list[Document]:
    return [{"role": "system", "content": text}] if text else []


def _messages(turn: Document) -> Iterator[Document]:
    """Each result of a tool is a message of its own, and comes ahead of the rest of its turn."""
    role, content = turn["role"], turn["content"]
    if role == "system":
        yield from _system(_system_text(content))
        return
    message: Document = {"role": role}
    parts = []
    for block in [] if isinstance(content, str) else content:
        match block["type"]:
            case "text":
                parts += [{"type": "text", "text": block["text"]}] if block["text"] else []
            case "image":
                parts.append(_image(block))
            case "thinking":
                message["reasoning"] = message.get("reasoning", "") + block["thinking"]
            case "tool_use":
                call = as_chat.call(block["id"], block["name"], json.dumps(block.get("input") or {}))
                message.setdefault("tool_calls", []).append(call)
            case "tool_result":
                yield from _result(block["tool_use_id"], block.get("content") or "")
            case kind if kind != "redacted_thinking":
                raise LookupError(kind)
    if isinstance(content, str):
        message["content"] = content
    elif parts:
        message["content"] = parts[0].get("text", parts) if len(parts) == 1 else parts
    if role != "user" or "content" in message:
        yield message


def _result(call_id: str, content: Any) -> Iterator[Document]:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    text = "\n".join(block["text"] for block in blocks if block["type"] != "image")
    yield {"role": "tool", "tool_call_id": call_id, "content": text}
    if images := [_image(block) for block in blocks if block["type"] == "image"]:
        yield {"role": "user", "content": images}


def _image(block: Document) -> Document:
    source = block["source"]
    return as_chat.image(source.get("url") or f"data:{source['media_type']};base64,{source['data']}")
