"""What the alerts count: failures that reached a client, and deaths that nobody planned."""

from tests.forwarding.raw_http import ask, chunk, request
from tests.forwarding.scripted import STREAM_HEAD, STREAMED, answer, event, sends

HOP = ("x-lifeline-hop", "1")


async def test_only_a_failure_that_reaches_a_client_is_a_loss(stage, engine):
    proxy = await stage.serve(engine, retry={"max_attempts": 1})
    cut = sends(STREAM_HEAD + chunk(event("a")), close=True)
    for script, body in (sends(answer(b"", 500)), b"{}"), (cut, STREAMED), (sends(answer(status=400)), b"{}"):
        engine.script = script
        await ask(proxy, request(body=body, headers=[HOP]))
        await ask(proxy, request(body=body))
    await ask(proxy, request("/refused"))

    await proxy.await_metric("lifeline_requests_total", 4, caller="client")
    assert await proxy.metric("lifeline_requests_total", caller="lifeline") == 3
    assert await proxy.metric("lifeline_requests_lost_total", phase="before_output") == 1
    assert await proxy.metric("lifeline_requests_lost_total", phase="mid_answer") == 1


async def test_the_end_of_a_drained_and_idle_engine_is_no_death(stage):
    engines = await stage.simulators(2)
    proxy = await stage.serve(*engines)
    async with stage.http.post(f"{proxy.admin_url}/admin/v1/backends/backend-0/drain", json={}) as response:
        assert response.ok
    for each in engines:
        each.child.kill()
    assert len(await proxy.logged("backend dead", 2)) == 2

    assert await proxy.metric("lifeline_engine_deaths_total", backend="backend-0") == 0
    assert await proxy.metric("lifeline_engine_deaths_total", backend="backend-1") == 1
