"""An engine with `--root-path` serves each route under that path too."""

import asyncio
from types import SimpleNamespace

from tests.forwarding.raw_http import ask, connect, request
from tests.forwarding.scripted import answer, sends
from tests.harness.cutter import Cutter
from tests.harness.streams import CHAT, hear
from tests.harness.waiting import eventually
from tests.resume.asks import chat

ROOT = "/team/chat"


class UnderRoot(Cutter):
    async def _handle(self, request):
        return await super()._handle(request.clone(rel_url=request.path_qs.removeprefix(ROOT)))


async def test_only_the_root_path_of_the_engine_is_served(stage, engine):
    engine.own |= {
        f"{ROOT}/version": sends(answer(b'{"version": "0.32.0"}')),
        "/v1/models": sends(answer(b'{"data": [{"id": "m"}]}')),
    }
    proxy = await stage.serve(engine, routes={"allow": ["/plugin/*"]}, routing={"aliases": {"alias": "m"}})

    async def get(path):
        return await ask(proxy, request(path, b"", method="GET"))

    assert b'"alias"' in (await get(f"{ROOT}/v1/models")).body
    assert b'"backend-0"' in (await get(f"{ROOT}/health")).body
    assert b"lifeline_requests_total" in (await get(f"{ROOT}/metrics")).body
    assert (await get(f"{ROOT}/v1/models/")).header("location") == f"{ROOT}/v1/models"
    assert (await get(f"{ROOT}/sleep")).status == 403
    for root in "/other", "/team", ROOT * 2, f"{ROOT}/..":
        for path in CHAT, "/v1/models", "/v1/models/", "/health", "/plugin/a":
            assert (await get(root + path)).error["code"] == "route_not_found", root + path
    assert engine.requests == []

    served = [ROOT + path for path in (f"{CHAT}?a", "/static/swagger-ui.css", "/plugin/a")] + [CHAT]
    assert [(await get(path)).status for path in served] == [200] * 4
    assert [sent.target for sent in engine.requests] == served
    assert await proxy.metric("lifeline_requests_total", route=CHAT, outcome="ok") == 2


async def test_a_stream_under_it_is_retried_and_resumed(stage):
    engines = await asyncio.gather(*(stage.simulator("--era", era) for era in ("current", "0.10")))
    for engine in engines:  # The older one is resumed by way of /v1/completions.
        cutter = await UnderRoot(engine.url, stage.http).start()
        try:
            proxy = await stage.serve(cutter)
            await proxy.await_features(1)
            heard = await hear(stage.http, SimpleNamespace(url=proxy.url + ROOT), CHAT, chat(), cuts=[0, 5])
            assert heard == await hear(stage.http, engine, CHAT, chat())
            assert len(cutter.legs[heard.case]) == 3
        finally:
            await cutter.close()


async def test_it_is_found_among_engines_that_lack_it(stage, start_engine):
    engines = [await start_engine() for _ in range(2)]
    for number, engine in enumerate(engines):
        engine.own["/v1/models"] = sends(answer(b'{"data": [{"id": "m%d"}]}' % number))
    engines[0].own[f"{ROOT}/version"] = sends(answer(b'{"version": "0.32.0"}'))
    for order in engines, engines[::-1]:  # The first request goes to each once.
        proxy = await stage.serve(*order)
        assert (await ask(proxy, request(f"{ROOT}/tokenize"))).status == 200
        assert (await ask(proxy, request("/other/tokenize"))).status == 404
    assert [len(engine.requests) for engine in engines] == [2, 0]


async def test_another_lifelines_keys_and_limits_hold_as_on_any_route(stage, engine):
    engine.own[f"{ROOT}/version"] = sends(answer(b'{"version": "0.32.0"}'))
    inner = await stage.serve(engine, access={"keys": [{"key": "key", "max_concurrent": 1}]})
    outer = await stage.serve(inner)

    async def statuses(*headers):
        paths = ROOT + CHAT, "/tokenize", "/other" + CHAT
        return [(await ask(outer, request(path, headers=headers))).status for path in paths]

    engine.script = sends(b"")
    async with connect(inner) as busy:
        await busy.send(request(headers=[("X-Api-Key", "key")]))
        await eventually(lambda: engine.requests)
        assert await statuses(("Authorization", "Bearer key")) == [429, 429, 404]
    await inner.await_metric("lifeline_requests_in_flight", 0)
    engine.script = sends(answer())
    assert await statuses() == [401, 401, 404]
    assert await statuses(("X-Api-Key", "key")) == [200, 200, 404]
    assert await outer.history("backend-0") == ["ready"]
