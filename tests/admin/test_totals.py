"""An operator sees one count of lost requests, and one of refused, wherever they look."""

import pytest

from tests.admin.client import Operator
from tests.forwarding.raw_http import ask, request
from tests.harness.streams import CHAT
from tests.poison.cast import post
from tests.resume.asks import chat


async def test_status_page_metrics_and_incident_agree(stage):
    engine = await stage.simulator()
    proxy = await stage.serve(engine, hold={"grace": 0})
    operator = Operator(proxy)

    await engine.fault("crash", after_tokens=0)
    await ask(proxy, request(CHAT, body=b'{"messages": [{"role": "user", "content": "Hi"}]}'))
    await proxy.await_state("dead")
    await ask(proxy, request(CHAT, body=b"{}"))
    await ask(proxy, request(CHAT, body=b"{}", headers=[("x-lifeline-hop", "1")]))
    await ask(proxy, request("/health_generate"))
    await proxy.await_metric("lifeline_requests_total", 4)

    status = await operator.get("/status")
    async with stage.http.get(f"{proxy.admin_url}/page/history") as response:
        steps = (await response.json())["traffic"]
    for count in "lost", "refused":
        assert await proxy.metric(f"lifeline_requests_{count}_total") == 1
        assert status["requests"][count] == status["incidents"][0][count] == 1
        assert sum(step[count] for step in steps) == 1


@pytest.mark.usefixtures("forked_engines")
async def test_a_request_that_kills_its_engines_is_lost_once(stage):
    """It gets a 422, so its code alone would not say so."""
    proxy = await stage.run("--fault", '{"fault": "die", "on_prompt": "Deadly"}', replicas=2)
    for _ in range(2):
        assert (await post(stage, proxy, chat("Deadly")))[0] == 422
    await proxy.await_metric("lifeline_requests_total", 2)
    status = await Operator(proxy).get("/status")
    assert (status["requests"]["lost"], status["requests"]["refused"]) == (1, 0)
    assert sum(incident["lost"] for incident in status["incidents"]) == 1
