"""Chat by way of /v1/completions, for engines whose chat route cannot take up an answer."""

from typing import Any

import msgspec

from proxy.apis.codec import Document
from proxy.engine.features import Features
from proxy.worker.stream.ask import Ask

_CHAT_ONLY = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "top_logprobs", "max_completion_tokens"),
    *(
        "add_generation_prompt",
        "continue_final_message",
        "documents",
        "chat_template",
        "chat_template_kwargs",
    ),
    *("include_reasoning", "reasoning_effort", "mm_processor_kwargs"),
)
_OLD_CHAT_TEMPERATURE = 0.7  # Completions default to 1.


def completion_fields(ask: Ask, engine: Features) -> dict[str, Any]:
    fields: dict[str, Any] = dict.fromkeys(_CHAT_ONLY, msgspec.UNSET)
    fields["logprobs"] = (ask.params.top_logprobs or 0) if ask.shows_logprobs else msgspec.UNSET
    if engine.strict and "temperature" not in ask:
        fields["temperature"] = _OLD_CHAT_TEMPERATURE
    return fields


def as_chat(chunk: Document, ask: Ask) -> None:
    chunk["object"] = "chat.completion.chunk"
    if chunk.get("usage") is None:
        chunk.pop("usage", None)
    for place, choice in enumerate(chunk["choices"]):
        finish = choice.get("finish_reason")
        chunk["choices"][place] = {
            "index": choice.get("index", 0),
            "delta": {"content": choice.get("text") or ""},
            "logprobs": _chat_logprobs(choice.get("logprobs"), ask.params.top_logprobs or 0),
            "finish_reason": finish,
            **({"stop_reason": choice.get("stop_reason")} if finish else {}),
            **({"token_ids": choice["token_ids"]} if "token_ids" in choice else {}),
        }


def _chat_logprobs(logprobs: Document | None, top: int) -> Document | None:
    if not logprobs:
        return None
    columns = logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"]
    content = [
        _entry(token, logprob) | {"top_logprobs": [_entry(*other) for other in (others or {}).items()][:top]}
        for token, logprob, others in zip(*columns, strict=False)
    ]
    return {"content": content}


def _entry(token: str, logprob: float | None) -> Document:
    return {"token": token, "logprob": logprob, "bytes": list(token.encode(errors="replace"))}
