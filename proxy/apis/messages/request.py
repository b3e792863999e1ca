"""A Messages request as the chat request that vLLM makes of it."""

import json
from collections.abc import Iterator

from proxy.apis import as_chat
from proxy.apis.as_chat import ChatBasedRequest
from proxy.apis.parsed_request import Document

_BILLING_HEADER = "x-anthropic-billing-header"  # Claude Code sends it as a system block, and vLLM drops it.
_NO_THINKING = ("disabled", "between_tools")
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
        efforts = ["none", "low", None] if thinking.get("type") in _NO_THINKING else [output.get("effort")]
        for messages in self._conversations():
            for effort in efforts:
                yield fields | {"messages": messages, "reasoning_effort": effort}

    def _tools(self) -> Document:
        if not (tools := self._tools_in_effect()):
            return {}
        choice = self.read("tool_choice") or {"type": "auto"}
        kind = choice["type"]
        return {
            "tools": [as_chat.function(each["name"], each, _object_schema(each)) for each in tools],
            "tool_choice": as_chat.named_choice(choice["name"]) if kind == "tool" else _TOOL_CHOICES[kind],
            "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
        }

    def _tools_in_effect(self) -> list[Document]:
        """System messages may have added and removed some."""
        tools, removed = {each["name"]: each for each in self.read("tools") or ()}, set()
        for turn in self.read("messages"):
            for block in _blocks(turn["content"]):
                match block["type"], block.get("tool", {}):
                    case "tool_removal", {"name": name}:
                        removed.add(name)
                    case "tool_addition", {"definition": {"name": name}} | {"name": name} as tool:
                        tools[name] = tool.get("definition") or tools[name] | {"defer_loading": None}
                        removed.discard(name)
        return [tool for name, tool in tools.items() if name not in removed]

    def _conversations(self) -> Iterator[list[Document]]:
        system, turns = _system(_system_text(self.read("system") or [])), self.read("messages")
        # Release 0.32 gives a result's references to tools a message of their own, and 0.36 does not.
        joined, apart = (
            [each for turn in turns for each in _messages(turn, joins_references=joins)]
            for joins in (True, False)
        )
        for messages in [joined] if joined == apart else [joined, apart]:
            yield system + messages
            # vLLM moves later system messages into the first, for a template that takes only that.
            if later := [each for each in messages if each["role"] == "system"]:
                merged = _system("".join(each["content"] for each in system + later))
                yield merged + [each for each in messages if each["role"] != "system"]


def _object_schema(tool: Document) -> Document:
    schema: Document = tool["input_schema"]
    return schema if "type" in schema else schema | {"type": "object"}


def _blocks(content: str | list[Document]) -> list[Document]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _texts(content: str | list[Document]) -> list[str]:
    return [block["text"] for block in _blocks(content) if block["type"] == "text"]


def _system_text(content: str | list[Document]) -> str:
    return "".join(text for text in _texts(content) if not text.startswith(_BILLING_HEADER))


def _system(text: str) -> list[Document]:
    return [{"role": "system", "content": text}] if text else []


def _messages(turn: Document, *, joins_references: bool) -> Iterator[Document]:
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
                yield from _result(block, joins_references=joins_references)
            case kind if kind not in ("redacted_thinking", "tool_reference"):
                raise LookupError(kind)
    if isinstance(content, str):
        message["content"] = content
    elif parts:
        message["content"] = parts[0].get("text", parts) if len(parts) == 1 else parts
    if role != "user" or "content" in message:
        yield message


def _result(result: Document, *, joins_references: bool) -> Iterator[Document]:
    blocks = _blocks(result.get("content") or "")
    message, text = {"role": "tool", "tool_call_id": result["tool_use_id"]}, "\n".join(_texts(blocks))
    references = [
        {"type": "tool_reference", "name": block.get("tool_name") or block["name"]}
        for block in blocks
        if block["type"] == "tool_reference"
    ]
    if references and joins_references:
        yield message | {"content": references + (_blocks(text) if text else [])}
    else:
        yield message | {"content": text}
    if images := [_image(block) for block in blocks if block["type"] == "image"]:
        yield {"role": "user", "content": images}
    if references and not joins_references:
        yield message | {"content": references}


def _image(block: Document) -> Document:
    source = block["source"]
    return as_chat.image(source.get("url") or f"data:{source['media_type']};base64,{source['data']}")
