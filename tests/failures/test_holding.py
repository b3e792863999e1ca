"""Requests wait while no backend is ready."""

import asyncio
import time

import pytest

from tests.failures.clients import HELLO, Clients, error_of, post, route_of

pytestmark = pytest.mark.usefixtures("forked_engines")

KEEPALIVE = b": keep-alive\n"


async def test_a_restart_is_awaited_beyond_the_grace_and_on_keepalives(stage):
    proxy = await stage.run(hold={"grace": 0}, stream={"keepalive": 0.1}, restart={"backoff": 1.5})
    clients = Clients(stage, proxy)
    expected = {api: await clients.ask(api) for api in ("chat", "responses", "messages")}
    await proxy.fault("replica-0", "crash")
    await proxy.await_output("backend restarting")

    whole = asyncio.create_task(post(proxy))
    streams = asyncio.gather(*(clients.ask(api, stream=True) for api in expected))
    async with proxy.http.post(f"{proxy.url}/v1/chat/completions", json=HELLO | {"stream": True}) as raw:
        assert (raw.status, await raw.content.readline()) == (200, KEEPALIVE)
        assert (await raw.read()).endswith(b"data: [DONE]\n\n")

    assert await streams == list(expected.values())
    assert route_of(await whole) == (200, "replica-0", "1")


async def test_an_engine_that_others_start_is_awaited_for_the_grace(stage):
    engine = await stage.simulator()
    proxy = await stage.serve(engine, hold={"grace": 60})
    engine.child.kill()
    stays, leaves = (asyncio.create_task(post(proxy)) for _ in range(2))
    await proxy.await_state("dead")
    await proxy.await_metric("lifeline_requests_held", 2)
    leaves.cancel()
    await proxy.await_metric("lifeline_requests_held", 1)

    successor = await stage.simulator(port=engine.url.rpartition(":")[2])

    assert route_of(await stays) == (200, "backend-0", "1")
    assert await successor.stat("requests") == 1


async def test_the_hold_ends_at_its_timeout(stage):
    proxy = await stage.run("--startup-delay", 600, ready=False, hold={"timeout": 0.5, "grace": 0})
    began = time.monotonic()

    response = await post(proxy)

    assert time.monotonic() - began >= 0.49
    assert (response.status, (await error_of(response))["code"]) == (503, "engine_restarting")
    assert (response.headers["x-should-retry"], response.headers["retry-after"]) == ("true", "10")


async def test_held_requests_end_when_every_replica_has_failed(stage):
    proxy = await stage.run("--fail-start", ready=False, restart={"max_failed_starts": 1})

    response = await post(proxy)

    error = await error_of(response)
    assert (response.status, error["code"], error["retryable"]) == (503, "engine_failed", False)
    assert (response.headers["x-should-retry"], response.headers.get("retry-after")) == ("false", None)
