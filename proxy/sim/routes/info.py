"""Routes that the API server answers without the engine."""

import asyncio
import time

import msgspec
from aiohttp import web

from proxy.sim.bodies import convert, read_json
from proxy.sim.dialects.conversation import ConversationParams, Messages, render_prompt
from proxy.sim.dialects.params import encode_prompt
from proxy.sim.engine import Engine, State
from proxy.sim.eras import Era, Json
from proxy.sim.errors import ErrorInfo, Refused, Reply, json_response
from proxy.sim.text import tokenizer


class _TokenizeText(msgspec.Struct):
    prompt: str
    add_special_tokens: bool = True


class _TokenizeChat(ConversationParams, kw_only=True):
    messages: Messages


class _Detokenize(msgspec.Struct):
    tokens: list[int]


async def health(engine: Engine, _: web.Request) -> web.Response:
    await engine.answers_health.wait()
    return engine.health().response()


async def health_generate(engine: Engine, request: web.Request) -> web.Response:
    """An engine with work only has to answer between two steps, whether or not they make tokens."""
    reason = {State.DEAD: "engine_dead", State.ASLEEP: "sleeping"}.get(engine.state)
    if reason is None:
        try:
            timeout = msgspec.convert(request.query.get("timeout_s", 20), float, strict=False)
            async with asyncio.timeout(timeout):
                await engine.answers_between_steps.wait()
        except msgspec.ValidationError as error:
            raise Refused(ErrorInfo(f"timeout_s: {error}")) from None
        except TimeoutError:
            reason = "probe_timeout"
    return json_response({"status": "not_ready", "reason": reason}, 503) if reason else Reply(200).response()


async def is_sleeping(engine: Engine, _: web.Request) -> web.Response:
    return json_response({"is_sleeping": engine.state is State.ASLEEP})


async def version(engine: Engine, _: web.Request) -> web.Response:
    return json_response({"version": engine.settings.era.version})


async def load(_engine: Engine, _: web.Request) -> web.Response:
    # vLLM counts only under --enable-server-load-tracking, which is off by default.
    return json_response({"server_load": 0})


async def metrics(engine: Engine, _: web.Request) -> web.Response:
    return Reply(200, engine.render_metrics(), "text/plain; version=0.0.4; charset=utf-8").response()


async def models(engine: Engine, _: web.Request) -> web.Response:
    era, base = engine.settings.era, engine.models.names[0]
    cards = [_card(era, name, base, None, engine.settings.max_model_len) for name in engine.models.names]
    cards += [_card(era, name, path, base, None) for name, path in engine.models.adapters.items()]
    return json_response({"object": "list", "data": cards})


def _card(era: Era, name: str, root: str, parent: str | None, max_model_len: int | None) -> Json:
    now = int(time.time())
    permission = {
        "id": f"modelperm-{era.random_id()}",
        "object": "model_permission",
        "created": now,
        "allow_create_engine": False,
        "allow_sampling": True,
        "allow_logprobs": True,
        "allow_search_indices": False,
        "allow_view": True,
        "allow_fine_tuning": False,
        "organization": "*",
        "group": None,
        "is_blocking": False,
    }
    return {
        "id": name,
        "object": "model",
        "created": now,
        "owned_by": "vllm",
        "root": root,
        "parent": parent,
        "max_model_len": max_model_len,
        "permission": [permission],
    }


async def tokenize(engine: Engine, request: web.Request) -> web.Response:
    settings, era = engine.settings, engine.settings.era
    body = await read_json(request, era)
    engine.models.resolve(body.get("model"))
    if "messages" in body:
        accepted = ("model", "messages", "add_generation_prompt", "add_special_tokens")
        chat = convert(body, _TokenizeChat, era, legacy_fields=accepted)
        tokens = render_prompt([message.turn() for message in chat.messages], chat, settings)
    else:
        text = convert(body, _TokenizeText, era, legacy_fields=("model", "prompt", "add_special_tokens"))
        tokens = encode_prompt(text.prompt, settings, add_bos=text.add_special_tokens)
    result = {"count": len(tokens), "max_model_len": settings.max_model_len, "tokens": tokens}
    return json_response(result | era.fields(Era.V0_10, token_strs=None))


async def detokenize(engine: Engine, request: web.Request) -> web.Response:
    era = engine.settings.era
    body = await read_json(request, era)
    engine.models.resolve(body.get("model"))
    tokens = convert(body, _Detokenize, era, legacy_fields=("model", "tokens")).tokens
    if (token := tokenizer.out_of_vocabulary(tokens)) is not None:
        raise Refused(ErrorInfo(f"Token id {token} is out of vocabulary"))
    return json_response({"prompt": tokenizer.decode(tokens)})
