"""A worker is killed or freezes: only its own open requests break, visibly, and it is replaced."""

import asyncio
import os
import sys

import aiohttp
import pytest

from tests.harness.streams import CHAT, hear
from tests.harness.waiting import eventually
from tests.processes.load import QUESTION
from tests.resume.asks import chat

pytestmark = pytest.mark.usefixtures("forked_engines")


async def stream_on(worker, stage, proxy):
    """A long one that has begun."""
    others = [each for each in proxy.processes("worker") if each != worker]
    for other in others:
        other.suspend()
    body, headers = chat(stream=True, max_tokens=400, ignore_eos=True), {"connection": "close"}
    response = await stage.http.post(proxy.url + CHAT, json=body, headers=headers)
    await response.content.readline()
    for other in others:
        other.resume()
    return response


async def await_serving(proxy, count):
    """A worker is ready once it has learnt its engine's features."""
    await proxy.await_features(count)
    return proxy.processes("worker")


@pytest.mark.parametrize("fault", ["kill", "suspend"])
async def test_only_its_own_requests_break(stage, fault):
    proxy = await stage.run("--token-delay", "0.01", workers=2)
    victim, other = await await_serving(proxy, 2)
    lost, kept = [await stream_on(worker, stage, proxy) for worker in (victim, other)]
    counted = await proxy.metric("lifeline_stream_events_total")

    getattr(victim, fault)()

    assert (await hear(stage.http, proxy, CHAT, QUESTION)).ends == 1
    assert (await kept.read()).endswith(b"data: [DONE]\n\n")
    with pytest.raises((aiohttp.ClientPayloadError, aiohttp.ClientOSError)):
        await lost.read()
    await proxy.logged("process failed", role="worker", pid=victim.pid)
    assert len(await await_serving(proxy, 3)) == 2
    assert await proxy.metric("lifeline_stream_events_total") > counted > 0
    await proxy.await_metric("lifeline_backend_requests_in_flight", 0)
    assert await proxy.history("replica-0") == ["ready"]


async def test_no_connection_is_refused_while_the_only_worker_is_replaced(stage):
    proxy = await stage.serve(await stage.simulator())
    for done in range(3):
        async with stage.http.post(
            proxy.url + CHAT, json=QUESTION, headers={"connection": "close"}
        ) as response:
            assert response.status == 200
        await proxy.await_metric("lifeline_requests_total", done + 1)
        (worker := proxy.worker).kill()
        await eventually(lambda: not worker.is_running())
    assert await proxy.metric("lifeline_requests_total") == 3


async def test_a_killed_launcher_is_replaced_and_can_replace_workers(stage):
    proxy = await stage.serve(await stage.simulator())
    await proxy.await_features(1)
    [launcher] = proxy.processes("launch")
    launcher.kill()
    await proxy.logged("upgraded")
    proxy.processes("worker")[-1].kill()
    await proxy.logged("process failed", role="worker")
    assert (await hear(stage.http, proxy, CHAT, QUESTION)).ends == 1


WRITER = """
import os, sys
from proxy.runtime.log_sink import LogSink
sink = LogSink(1, os.open(sys.argv[1], os.O_RDWR))
for _ in range(10):
    sink.write_line(sys.argv[2] * 200_000)
sys.stdin.read()
"""


async def test_long_lines_of_several_processes_are_not_mixed_in_one_pipe(tmp_path):
    (lock := tmp_path / "lock").touch()
    reading, writing = os.pipe()
    writers = [
        await asyncio.create_subprocess_exec(
            sys.executable, "-c", WRITER, lock, letter, stdin=asyncio.subprocess.PIPE, stdout=writing
        )
        for letter in "abc"
    ]
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        lines = await asyncio.to_thread(lambda: [set(pipe.readline().strip()) for _ in range(30)])
    for writer in writers:
        await writer.communicate(b"")
    assert [len(letters) for letters in lines] == [1] * 30
