"""What an engine accepts, found by asking it: version numbers of vLLM builds cannot be trusted."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from proxy.apis import sse
from proxy.apis.choices import CHOICES
from proxy.apis.failures import EngineError, Failure, FailureKind, parse_object
from proxy.apis.features import RUNNING_USAGE, Features
from proxy.engine.client import UNAUTHORIZED, NoReplyError, Reply
from proxy.engine.reasoning_tags import TAG_PROBE, find_tags

Question = Callable[[str, dict[str, Any] | None], Awaitable[Reply]]

_STREAMED = {"stream": True, "stream_options": RUNNING_USAGE, "return_token_ids": True, "temperature": 0}
_IMPOSSIBLE = {"min_tokens": 2**30}
_SOME_IDS = [100]  # In every vocabulary.
# The second wording is the Rust frontend's.
_NAMED_LIMIT = re.compile(
    r"less than or equal to (?:`max_tokens`, got min_tokens=\d+, )?max_tokens=(\d{1,10})\b"
)
_FINGERPRINT = re.compile(rb'"system_fingerprint": ?"([ !#-[\]-~]{1,200})"')
_REASONING = re.compile(rb'"reasoning(?:_content)?"')
_REASONING_COUNT = b'"reasoning_tokens"'
_PROBE_PROMPT = 16  # More tokens than the prompt "ping" can have.


class UndecidedError(Exception):
    """The engine could not be asked just now."""

    def __init__(self, *, wants_key: bool = False) -> None:
        self.wants_key = wants_key


# An engine that ignores unknown fields can be sent them before it is known which of them work.
LENIENT = Features(counts=True, returns_ids=True)


async def discover(ask: Question, on_lenient: Callable[[], None]) -> Features:
    """Costs three tokens at most. A strict engine generates none: the wrong request can kill it."""
    model, context = base_model(_decisive(await ask("/v1/models", None)))
    completion = {"model": model, "prompt": "ping", "max_tokens": 1, **_STREAMED}
    refusal = _decisive(await ask("/v1/completions", completion | _IMPOSSIBLE))
    message = EngineError.in_body(refusal.body).message if refusal.status >= 400 else ""
    if "return_token_ids" in message:
        return Features(strict=True, counts="stream_options" not in message, context=context)
    on_lenient()
    features = Features(context=context)
    if context and _NAMED_LIMIT.search(message):
        features = await _find_limits(ask, model, context)

    # A request can crash a sleeping engine of an older release.
    if (parse_object((await ask("/is_sleeping", None)).body) or {}).get("is_sleeping") is True:
        raise UndecidedError
    return await _generate(ask, completion, await _try_tokenizer(ask, model, features))


async def _try_tokenizer(ask: Question, model: str | None, features: Features) -> Features:
    probe = {"model": model, "prompt": TAG_PROBE, "add_special_tokens": False}
    ids = await _field_of(ask, "/tokenize", probe, "tokens")
    text = await _field_of(ask, "/detokenize", {"model": model, "tokens": _SOME_IDS}, "prompt")
    has_ids = isinstance(ids, list) and all(isinstance(token, int) for token in ids)
    is_open = {"/tokenize": has_ids, "/detokenize": isinstance(text, str)}
    return replace(
        features,
        reasoning_tags=find_tags(ids) if has_ids else None,
        closed_routes=tuple(route for route in is_open if not is_open[route]),
    )


async def _generate(ask: Question, completion: dict[str, Any], features: Features) -> Features:
    model, completion_reply = completion["model"], await ask("/v1/completions", completion)
    match completed := _first_chunk(completion_reply):
        case {"choices": [{"prompt_token_ids": [_, *_] as prompt} as choice]}:
            returns_ids, omits_nulls = True, "logprobs" not in choice
        case _:
            returns_ids, omits_nulls, prompt = False, False, _SOME_IDS
    chat = _chat(model, "ping") | {"max_tokens": 1, "kv_transfer_params": {"prompt_token_ids": prompt}}
    chat_reply = await ask("/v1/chat/completions", chat | _STREAMED)
    chatted = _first_chunk(chat_reply)
    if _REASONING_COUNT in completion_reply.body:
        # The Rust frontend counts reasoning even where no parser runs, so only the reasoning itself tells.
        reasons = bool(_REASONING.search(chat_reply.body)) or await _goes_on_reasoning(ask, model, features)
    else:
        reasons = bool(_REASONING.search(chat_reply.body)) or _REASONING_COUNT in chat_reply.body
    fingerprint = _FINGERPRINT.search(completion_reply.body)
    return replace(
        features,
        generates="choices" in completed or "choices" in chatted,
        counts=bool(completed.get("usage") or chatted.get("usage")),
        returns_ids=returns_ids or bool(chatted.get("prompt_token_ids")),
        chat_takes_ids=chatted.get("prompt_token_ids") == prompt,
        reasons=reasons,
        omits_nulls=omits_nulls,
        fingerprint=fingerprint[1].decode() if fingerprint else None,
    )


async def _goes_on_reasoning(ask: Question, model: str | None, features: Features) -> bool:
    """Whether the token after an open start tag comes as reasoning."""
    if features.reasoning_tags is None:
        return False
    chat = _chat(model, "ping")
    chat["messages"].append({"role": "assistant", "content": f"{features.reasoning_tags.start}I need to"})
    chat |= {"continue_final_message": True, "add_generation_prompt": False, "max_tokens": 1}
    reply = await ask("/v1/chat/completions", chat | _STREAMED)
    return bool(_REASONING.search(reply.body))


def _decisive(reply: Reply) -> Reply:
    if reply.status in UNAUTHORIZED:
        raise UndecidedError(wants_key=True)
    if reply.status == 429 or (reply.status >= 500 and reply.status != 501):
        raise UndecidedError
    return reply


def base_model(reply: Reply) -> tuple[str | None, int | None]:
    """The first model in an answer of /v1/models, and its context length."""
    match parse_object(reply.body):
        case {"data": [{"id": str(model), "max_model_len": int(context)}, *_]}:
            return model, context
        case {"data": [{"id": str(model)}, *_]}:
            return model, None
    return None, None


def _chat(model: str | None, question: str) -> dict[str, Any]:
    return {"model": model, "messages": [{"role": "user", "content": question}]}


async def _field_of(ask: Question, path: str, body: dict[str, Any], name: str) -> Any:
    """None if the engine, or something in front of it, does not serve this route."""
    try:
        return (parse_object((await ask(path, body)).body) or {}).get(name)
    except NoReplyError:
        return None


async def _limit_for(ask: Question, path: str, body: dict[str, Any]) -> int | None:
    """The refusal of an impossible `min_tokens` names the limit in force, and costs no generation."""
    reply = await ask(path, body | _IMPOSSIBLE)
    found = _NAMED_LIMIT.search(EngineError.in_body(reply.body).message)
    return int(found[1]) if found else None


async def _find_limits(ask: Question, model: str | None, context: int) -> Features:
    room, completion = context - _PROBE_PROMPT, {"model": model, "prompt": "ping"}
    cap = await _limit_for(ask, "/v1/completions", completion | {"max_tokens": room})
    for_null = await _limit_for(ask, "/v1/completions", completion | {"max_tokens": None})
    # A limit that does not shrink as the prompt grows is the server's own, and not the context.
    short = await _limit_for(ask, "/v1/chat/completions", _chat(model, "ping"))
    long = await _limit_for(ask, "/v1/chat/completions", _chat(model, "ping " * 4))
    return Features(
        context=context,
        chat_default_limit=short if short == long else None,
        completions_null_limit=for_null if for_null and for_null < room else None,
        max_new_tokens=cap if cap and cap < room else None,
    )


def _first_chunk(reply: Reply) -> dict[str, Any]:
    for event in sse.split_events(_decisive(reply).body):
        data = sse.data_of(event)
        if data and (document := parse_object(data)):
            failure = CHOICES.read_event(data, document)
            if isinstance(failure, Failure) and failure.kind is not FailureKind.REJECTED:
                raise UndecidedError
            return document
    return {}
