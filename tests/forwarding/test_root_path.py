"""An engine with `--root-path` serves each route under that path too."""

import asyncio
from types import SimpleNamespace

from tests.forwarding.raw_http import ask, request
from tests.forwarding.scripted import answer, sends
from tests.harness.cutter import Cutter
from tests.harness.streams import CHAT, hear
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
