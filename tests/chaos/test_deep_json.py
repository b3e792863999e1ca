"""Deeply nested JSON is refused or passed on. The depths to fear can just be parsed, and not printed."""

import asyncio
import json
import sys

from proxy.apis.nesting import MAX_DEPTH
from tests.forwarding.raw_http import ask, chunk, request
from tests.forwarding.scripted import STREAM_HEAD, answer, sends, stream
from tests.harness.streams import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.harness.waiting import eventually

DEPTHS = (
    MAX_DEPTH - 5,
    MAX_DEPTH + 1,
    *range(sys.getrecursionlimit() - 40, sys.getrecursionlimit() - 5),
    100_000,
)
MODELS = answer(b'{"data": [{"id": "m"}]}')
CHUNK = 'data: {"model": "m", "choices": [{"delta": {"content": "a"}, "token_ids": [1]%s}]}\n\n'
FROM_CLIENTS = (
    (CHAT, '{"model": "alias", "stream": true, "messages": [{"role": "user", "content": "a"}], "x": @}'),
    (CHAT, '{"stream": true, "messages": [{"role": "user", "content": [{"type": @}]}]}'),
    (CHAT, '{"stream": true, "messages": [{"role": @, "content": [{"text": @}]}], "tool_choice": @}'),
    (CHAT, '{"stream": true, "model": @, "response_format": {"type": @}}'),
    (COMPLETIONS, '{"stream": true, "prompt": "a", "stream_options": {"x": @}}'),
    (COMPLETIONS, '{"stream": true, "prompt": @, "echo": true}'),
    (MESSAGES, '{"stream": true, "system": @, "messages": @}'),
    (RESPONSES, '{"stream": true, "input": @, "tools": [{"type": @}], "background": @}'),
)
FROM_ENGINES = (
    (CHAT, 500, '{"error": @}'),
    (CHAT, 500, '{"error": {"message": @, "type": @}}'),
    (CHAT, 200, '{"detail": @}'),
    (RESPONSES, 200, '{"status": @, "x": {"status": "failed"}}'),
    (CHAT, None, 'data: {"error": {"message": @}}\n\n'),
    (CHAT, None, CHUNK % ', "x": @'),
    (MESSAGES, None, 'data: {"type": "content_block_start", "content_block": {"type": @}}\n\n'),
    (RESPONSES, None, 'data: {"type": @}\n\n'),
    (RESPONSES, None, 'data: {"type": "response.completed", "response": {"status": @}}\n\n'),
)
STREAMED = b'{"stream": true, "messages": [{"role": "user", "content": "a"}], "input": "a"}'


def nested(template, depth):
    return template.replace("@", "[" * depth + "]" * depth).encode()


def assert_unharmed(got, case):
    assert b"internal_error" not in got.body, case
    assert got.status == 200 or got.error["code"], case


async def serve(stage, engine, attempts=1):
    engine.own |= {
        "/v1/models": sends(MODELS),
        "/v1/completions": sends(answer((CHUNK % ', "prompt_token_ids": [1]').encode())),
    }
    proxy = await stage.serve(engine, retry={"max_attempts": attempts}, routing={"aliases": {"alias": "m"}})
    await proxy.await_features(1)
    return proxy


async def test_from_a_client_it_is_refused_or_reaches_the_engine(stage, engine):
    proxy = await serve(stage, engine, attempts=2)

    async def try_out(path, template, depth):
        got = await ask(proxy, request(path, nested(template, depth), [("x-case", depth)]))
        assert_unharmed(got, (template, depth))
        sent = next((each.body for each in engine.requests if each.header("x-case") == str(depth)), b"")
        assert got.status == 400 or nested("@", depth) in sent

    # The stream breaks, so that the body is also read for a resume.
    engine.script = sends(STREAM_HEAD + chunk((CHUNK % ', "prompt_token_ids": [1]').encode()), close=True)
    for path, template in FROM_CLIENTS:
        engine.requests.clear()
        await asyncio.gather(*(try_out(path, template, depth) for depth in DEPTHS))

    async with stage.http.post(
        f"{proxy.admin_url}/admin/v1/pause", data=nested('{"a": @}', 2000)
    ) as response:
        assert response.status == 400


async def test_from_an_engine_it_reaches_the_client_or_becomes_a_structured_error(stage, engine):
    proxy = await serve(stage, engine)

    async def script(peer, asked):
        number, depth = json.loads(asked.header("x-case"))
        _, status, template = FROM_ENGINES[number]
        deep = nested(template, depth)
        await peer.send(answer(deep, status) if status else stream(deep))

    async def try_out(number, depth):
        got = await ask(proxy, request(FROM_ENGINES[number][0], STREAMED, [("x-case", [number, depth])]))
        assert_unharmed(got, (FROM_ENGINES[number], depth))

    engine.script = script
    for number in range(len(FROM_ENGINES)):
        await asyncio.gather(*(try_out(number, depth) for depth in DEPTHS))


async def test_in_answers_to_lifelines_own_requests_it_stops_nothing(stage, start_engine):
    engines = [await start_engine() for _ in DEPTHS]
    for engine, depth in zip(engines, DEPTHS, strict=True):
        engine.own |= {
            "/v1/models": sends(answer(nested(f'{{"data": [{{"id": "m{depth}", "x": @}}]}}', depth))),
            "/health_generate": sends(answer(nested('{"reason": @}', depth), 503)),
            "/v1/completions": sends(answer(nested('{"error": {"message": @}}', depth), 400)),
        }
    proxy = await stage.serve(*engines, health={"interval": 5})
    await eventually(lambda: all(any(e.method == "POST" for e in each.own_requests) for each in engines))
    for path in ("/v1/models", *(f"/v1/models/m{depth}" for depth in DEPTHS)):
        assert_unharmed(await ask(proxy, request(path, b"", method="GET")), path)
