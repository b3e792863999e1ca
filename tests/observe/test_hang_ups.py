"""A client that gives up on a failing engine is lost. One that leaves a healthy engine is not."""

import asyncio

import pytest

from tests.admin.client import Operator
from tests.failures.clients import HELLO, await_running, post
from tests.harness.streams import CHAT
from tests.harness.waiting import eventually

ENDLESS = HELLO | {"ignore_eos": True, "max_tokens": 10**5}
STREAM = ENDLESS | {"stream": True}


async def open_stream(proxy):
    response = await proxy.http.post(proxy.url + CHAT, json=STREAM)
    await response.content.readline()
    return response


async def losses(proxy):
    """Before output and in mid-answer, once every view agrees on their sum."""
    await proxy.await_metric("lifeline_requests_in_flight", 0)
    phases = ("before_output", "mid_answer")
    counts = [await proxy.metric("lifeline_requests_lost_total", phase=phase) for phase in phases]
    status = await Operator(proxy).get("/status")
    assert status["requests"]["lost"] == sum(each["lost"] for each in status["incidents"]) == sum(counts)
    assert len(await proxy.logs("client gave up")) == sum(counts)
    assert ("No request was lost" in status["summary"]) == (not sum(counts))
    return counts


async def test_clients_that_give_up_during_a_restart_are_lost(stage):
    engine = await stage.simulator()
    proxy = await stage.serve(engine, hold={"grace": 60})
    stream, cut = await open_stream(proxy), asyncio.create_task(post(proxy, ENDLESS))
    await await_running(2, engine)
    await engine.fault("crash")
    await proxy.await_state("dead")
    newcomer = asyncio.create_task(post(proxy))
    await proxy.await_metric("lifeline_requests_held", 3)

    stream.close()
    cut.cancel()
    newcomer.cancel()

    assert await losses(proxy) == [2, 1]


async def test_after_a_death_a_client_is_lost_in_the_queue_and_not_once_its_stream_goes_on(stage):
    engines = await stage.simulators(2)
    backends = [{"url": engine.url, "max_concurrent": 2} for engine in engines]
    proxy = await stage.lifeline("serve", backends=backends, poison={"enabled": False})
    await proxy.await_features(2)
    streams = [await open_stream(proxy) for _ in range(4)]
    streams.sort(key=lambda stream: stream.headers["x-lifeline-backend"])
    await engines[0].fault("crash")
    await proxy.await_metric("lifeline_requests_queued", 2)
    await proxy.await_state("dead", "backend-0")

    streams[0].close()
    await proxy.await_metric("lifeline_requests_queued", 1)
    streams[2].close()
    await proxy.await_metric("lifeline_resumes_total", 1, outcome="ok")
    for stream in streams:
        stream.close()

    assert await losses(proxy) == [0, 1]


@pytest.mark.parametrize("has_left_before_the_stall", [False, True])
async def test_only_the_hang_ups_on_a_frozen_engine_are_lost(stage, has_left_before_the_stall):
    engine = await stage.simulator()
    proxy = await stage.serve(engine, health={"stall_after": 2, "hung_after": 3})

    async def give_up_soon():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.4):
                await post(proxy, ENDLESS)

    await proxy.await_features(1)
    (await open_stream(proxy)).close()
    probes = await engine.stat("probes")
    await give_up_soon()

    async def a_canary_has_finished():
        return await engine.stat("probes") > probes

    await eventually(a_canary_has_finished)
    await engine.fault("hang")
    if has_left_before_the_stall:
        await give_up_soon()
    else:
        waiting = asyncio.create_task(post(proxy))
        await proxy.await_state("suspect")
        waiting.cancel()
    await proxy.await_state("dead")

    assert await losses(proxy) == [1, 0]
