"""Gives chat's form to the chunks of a continuation that went through /v1/completions."""

from proxy.apis.choices import BORROWED_PROMPT_IDS
from proxy.apis.events import (
    REASONING_CLOSED,
    REASONING_LEFT_OPEN,
    STOP,
)
from proxy.apis.features import ReasoningTags
from proxy.apis.parsed_request import Document


def completion_to_chat(
    top_logprobs: int, tags: ReasoningTags | None, may_call: bool, chunk: Document
) -> None:
    chunk["object"] = "chat.completion.chunk"
    if chunk.get("usage") is None:
        chunk.pop("usage", None)
    for place, choice in enumerate(chunk["choices"]):
        finish, text = choice.get("finish_reason"), choice.get("text") or ""
        ending = {"stop_reason": choice.get("stop_reason")} if finish else {}
        if tags and choice.get("stop_reason") == tags.end_id:
            finish, text, ending = REASONING_CLOSED, text.removesuffix(tags.end), {}
        elif tags and may_call and finish == STOP and choice.get("stop_reason") is None:
            finish, ending = (
                REASONING_LEFT_OPEN,
                {},
            )  # Some models go straight on to a call. It is asked for again.
        if prompt := choice.get("prompt_token_ids"):
            chunk[BORROWED_PROMPT_IDS] = prompt
        chunk["choices"][place] = {
            "index": choice.get("index", 0),
            "delta": {"content": text} if tags is None else {"reasoning": text} if text else {},
            "logprobs": _chat_logprobs(choice.get("logprobs"), top_logprobs),
            "finish_reason": finish,
            **ending,
            **({"token_ids": choice["token_ids"]} if "token_ids" in choice else {}),
        }


def _chat_logprobs(logprobs: Document | None, top: int) -> Document | None:
    def entry(token: str, logprob: float | None) -> Document:
        return {"token": token, "logprob": logprob, "bytes": list(token.encode(errors="replace"))}

    if not logprobs:
        return None
    columns = logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"]
    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in (others or {}).items()][:top]}
        for token, logprob, others in zip(*columns, strict=False)
    ]
    return {"content": content}
