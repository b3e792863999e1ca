"""A Responses request as the chat request that vLLM makes of it."""

from collections.abc import Iterator
from typing import Any

from proxy.apis import as_chat
from proxy.apis.as_chat import ChatBasedRequest
from proxy.apis.parsed_request import Document

# With these, the prompt is in the engine or the last events need more than the text.
_REPLAY_ONLY_FIELDS = ("previous_response_id", "previous_input_messages", "enable_response_messages")
_LOGPROBS = "message.output_text.logprobs"


class ResponsesRequest(ChatBasedRequest):
    shared_fields = (
        *("model", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "structured_outputs"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty", "parallel_tool_calls"),
        *("stop", "stop_token_ids", "ignore_eos", "skip_special_tokens", "include_stop_str_in_output"),
        *("include_reasoning", "chat_template_kwargs", "mm_processor_kwargs", "watermarking"),
        *("priority", "cache_salt", "kv_transfer_params", "vllm_xargs"),
    )

    def replay_changes(self, notes: Document) -> Document:
        return {"request_id": notes.get("id")}  # The stored response must have the id that the client has.

    def read_input(self) -> list[Document]:
        given = self.read("input")
        return [{"role": "user", "content": given}] if isinstance(given, str) else list(given)

    def functions(self) -> dict[str, tuple[str | None, Document]]:
        """Each with its namespace, by the name that the model knows."""
        found: dict[str, tuple[str | None, Document]] = {}
        for tool in self.read("tools") or ():
            namespace = tool["name"] if tool["type"] == "namespace" else None
            for each in tool["tools"] if namespace else [tool]:
                if each["type"] != "function":
                    raise LookupError(each["type"])
                found[_full_name(namespace, each["name"])] = namespace, each
        return found

    def _as_chats(self) -> Iterator[Document]:
        if any(map(self.sets, _REPLAY_ONLY_FIELDS)) or _LOGPROBS in (self.read("include") or ()):
            return
        items, instructions = self.read_input(), self.read("instructions")
        messages = [{"role": "system", "content": instructions}] if instructions else []
        for item in items:
            _add(messages, item)
        is_prefill = messages[-1]["role"] == "assistant" and items[-1].get("status") in (
            "in_progress",
            "incomplete",
        )
        form = (self.read("text") or {}).get("format") or {"type": "text"}
        yield {
            "messages": messages,
            "max_tokens": self.read("max_output_tokens"),
            "reasoning_effort": (self.read("reasoning") or {}).get("effort"),
            "response_format": as_chat.json_format(form["schema"]) if "schema" in form else form,
            **({"continue_final_message": True, "add_generation_prompt": False} if is_prefill else {}),
            **self._tools(),
        }

    def _tools(self) -> Document:
        tools = [
            as_chat.function(name, each, each.get("parameters"))
            for name, (_, each) in self.functions().items()
        ]
        choice = self.read("tool_choice") or "auto"
        choice = choice if isinstance(choice, str) else as_chat.named_choice(choice["name"])
        return {"tools": tools, "tool_choice": choice} if tools else {}


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _add(messages: list[Document], item: Document) -> None:
    match item.get("type", "message"), item.get("role"):
        case "function_call", _:
            name = _full_name(item.get("namespace"), item["name"])
            turn = _assistants_turn(messages, None)
            turn.setdefault("tool_calls", []).append(as_chat.call(item["call_id"], name, item["arguments"]))
        case "function_call_output", _:
            content = _content(item["output"])
            messages.append({"role": "tool", "content": content, "tool_call_id": item["call_id"]})
        case "reasoning", _:
            _assistants_turn(messages, "reasoning")["reasoning"] = _text(
                item.get("content") or item["summary"]
            )
        case "message", "assistant":
            _assistants_turn(messages, "content")["content"] = _text(item["content"])
        case "message", role:
            messages.append({"role": role, "content": _content(item["content"])})
        case kind, _:
            raise LookupError(kind)


def _assistants_turn(messages: list[Document], free_key: str | None) -> Document:
    """Several items make one message, for as long as it has room for them."""
    if not messages or messages[-1]["role"] != "assistant" or free_key in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _text(content: Any) -> Any:
    return content if isinstance(content, str) else content[0]["text"] if content else ""


def _content(content: Any) -> Any:
    if isinstance(content, str):
        return content
    return [
        as_chat.image(part["image_url"])
        if part["type"] == "input_image"
        else {"type": "text", "text": part["text"]}
        for part in content
    ]
