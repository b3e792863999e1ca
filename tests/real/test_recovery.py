"""The main job on a real engine: it is killed, no request fails, and it comes back by itself."""

import asyncio
import signal
import time
from pathlib import Path

import pytest
import pytest_asyncio

from tests.harness.streams import CHAT, hear
from tests.harness.waiting import eventually
from tests.real.engines import are_gone, deploy

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def vllm(stage):
    return await deploy(stage)


async def test_the_engine_is_killed_and_comes_back(stage, vllm):
    proxy, chat = vllm.proxy, stage.openai(vllm.proxy).chat.completions
    question = vllm.chat("Write a long story about a lighthouse.", max_tokens=60)
    expected = (await chat.create(**question)).choices[0].message.content
    in_flight = asyncio.ensure_future(chat.create(**question))
    await proxy.await_metric("lifeline_backend_requests_in_flight", 1)

    killed_at, processes = time.monotonic(), await vllm.hit("replica-0", "kill-core")
    following = asyncio.ensure_future(chat.create(**question))
    await proxy.logged("backend dead", timeout=60)
    noticed = time.monotonic() - killed_at
    answers = await asyncio.gather(in_flight, following)

    assert [answer.choices[0].message.content for answer in answers] == [expected] * 2
    assert are_gone(processes)
    assert await proxy.metric("lifeline_engine_restarts_total") == 1
    failures = [line["detail"] for line in await proxy.logs("retrying")]
    [death], outage = (
        await proxy.logs("backend dead"),
        await proxy.metric("lifeline_recovery_duration_seconds_sum"),
    )
    print(f"\nsaw {failures}; dead after {noticed:.1f} s ({death['reason']}); back after {outage:.0f} s")


async def test_a_clients_mistake_is_passed_on_and_harms_nothing(stage, vllm):
    history = await vllm.proxy.history("replica-0")
    # An unknown model is refused before it reaches the engine.
    for fields, status, attempts in (
        ({"model": "EngineDeadError"}, 404, "0"),
        ({"max_tokens": 10**7}, 400, "1"),
    ):
        body = vllm.chat("Hello", **fields)
        async with stage.http.post(f"{vllm.proxy.url}/v1/chat/completions", json=body) as response:
            assert (response.status, response.headers["x-lifeline-attempts"]) == (status, attempts)
    assert await vllm.proxy.history("replica-0") == history


async def test_a_client_that_leaves_stops_the_generation(stage, vllm):
    async with stage.http.get(f"{vllm.proxy.url}/version") as response:
        if (await response.json())["version"].startswith("0.5.4"):
            pytest.skip(
                "this release goes on generating after a hang-up even with no proxy, and shows no metrics"
            )
    body = vllm.chat("Hello", max_tokens=1500, ignore_eos=True, stream=True)
    before = await vllm.proxy.metric("vllm:generation_tokens_total")
    async with stage.http.post(f"{vllm.proxy.url}/v1/chat/completions", json=body) as response:
        await response.content.readline()
        response.close()
    await stage.openai(vllm.proxy).chat.completions.create(**vllm.chat("Hello", max_tokens=20))

    async def is_idle():
        return await vllm.proxy.metric("vllm:num_requests_running") == 0

    await eventually(is_idle)
    assert 0 < await vllm.proxy.metric("vllm:generation_tokens_total") - before < 500


@pytest.mark.parametrize("event", ["upgraded", "process failed"], ids=["upgrade", "control-killed"])
async def test_a_stream_and_its_engine_outlast_lifelines_own_processes(stage, vllm, event):
    proxy, story = (
        vllm.proxy,
        vllm.chat("Write a long story about a lighthouse.", max_tokens=400, ignore_eos=True),
    )
    expected, pid = await hear(stage.http, proxy, CHAT, story), await proxy.engine_pid("replica-0")
    history, control, begun = await proxy.history("replica-0"), proxy.control, asyncio.Event()

    async def on_event(_):
        begun.set()

    stream = asyncio.create_task(hear(stage.http, proxy, CHAT, story, on_event=on_event))
    await begun.wait()
    control.kill() if event == "process failed" else proxy.process.send_signal(signal.SIGUSR2)
    await proxy.logged(event, timeout=90)

    assert not stream.done()
    assert await stream == expected
    assert not control.is_running()
    assert await proxy.engine_pid("replica-0") == pid
    assert await proxy.history("replica-0") == history


async def test_no_engine_process_or_shared_memory_outlives_a_killed_lifeline(vllm):
    processes = await vllm.processes("replica-0")
    opened = {file.path for process in processes for file in process.open_files()}
    segments = [Path(path) for path in opened if path.startswith("/dev/shm/psm_")]
    vllm.proxy.process.kill()
    await eventually(lambda: are_gone(processes))
    await eventually(lambda: not any(segment.exists() for segment in segments))
    print(f"\nit held {len(segments)} segments of shared memory")
