"""`ZMQError: Too many open files` from an engine that lives on."""

import asyncio

import pytest

from tests.harness.waiting import eventually
from tests.poison.cast import Bystanders, post
from tests.resume.asks import chat

pytestmark = pytest.mark.usefixtures("forked_engines")


async def test_concurrency_falls_until_the_errors_stop_and_then_rises(stage):
    proxy = await stage.run("--era", "0.5")
    engine = await proxy.simulator("replica-0")
    await engine.fault("too-many-files", limit=6)
    crowd = Bystanders(stage, proxy, 24)

    await eventually(lambda: crowd.answered >= 48)
    lowered = await proxy.metric("lifeline_backend_concurrency_limit")
    assert 1 <= lowered <= 7
    await engine.fault("clear")

    async def has_risen():
        return await proxy.metric("lifeline_backend_concurrency_limit") > lowered

    await eventually(has_risen)
    await crowd.stop()
    assert "dead" not in await proxy.history("replica-0")
    assert await proxy.metric("lifeline_quarantined_requests") == 0


async def test_an_engine_that_fails_even_one_request_at_a_time_is_restarted(stage):
    proxy = await stage.run("--era", "0.5")
    await proxy.fault("replica-0", "too-many-files", limit=0)
    client = stage.openai(proxy)

    await asyncio.gather(*(client.chat.completions.create(**chat(f"Hi {number}")) for number in range(4)))

    assert await proxy.metric("lifeline_engine_restarts_total") == 1
    assert await proxy.metric("lifeline_incidents_total", cause="fd_exhaustion") == 1
    assert await proxy.metric("lifeline_backend_concurrency_limit") == float("inf")


async def test_too_many_files_loses_nothing_with_a_log_file(stage):
    engine = await stage.simulator("--era", "0.5", "--token-delay", 0.01)
    backend = {"url": engine.url, "logs": {"file": str(engine.child.log_path)}}
    proxy = await stage.lifeline("serve", backends=[backend])
    await engine.fault("too-many-files", limit=8)
    answers = await asyncio.gather(*(post(stage, proxy, chat(f"Hi {n}", max_tokens=10)) for n in range(200)))
    assert [text for status, text in answers if status != 200] == []
