"""Streams on a real engine that is killed, aborted or frozen under them."""

import asyncio
import json

import pytest
import pytest_asyncio

from tests.harness.streams import CHAT, COMPLETIONS, hear
from tests.harness.waiting import eventually
from tests.real.engines import FAULTS, are_gone, deploy

pytestmark = pytest.mark.asyncio(loop_scope="module")
USAGE = {"stream_options": {"include_usage": True}}
WORD = {"type": "string", "maxLength": 12}
FIELDS = ["city", "country", "river", "mountain", "language", "currency"]
SCHEMA = {"type": "object", "properties": dict.fromkeys(FIELDS, WORD), "required": FIELDS}


def requests(vllm):
    story = vllm.chat("Write a long story about a lighthouse.", max_tokens=70, **USAGE)
    echoing = {
        "model": vllm.model,
        "prompt": "a 🦜 漢\n" * 6,
        "temperature": 0,
        "max_tokens": 70,
        **USAGE,
    }
    counting = {"prompt": "1, 2, 3, 4,", "stop": [" 19, 20", "never"]}
    bodies = [(CHAT, story), (COMPLETIONS, echoing), (COMPLETIONS, echoing | counting)]
    if vllm.is_current:
        as_json = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
        bodies.append((CHAT, vllm.chat("Describe France.", max_tokens=150, response_format=as_json, **USAGE)))
    return bodies


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=[2, 1], ids=["second-replica", "restart"])
async def vllm(stage, request):
    settings = {"health": {"stall_after": 10, "hung_after": 30}, "restart": {"stop_timeout": 3}}
    # Each case loads the replica that the case before it has just restarted.
    vllm = await deploy(stage, request.param, routing={"warm_up": 0}, **settings)
    yield vllm
    vllm.proxy.process.terminate()
    await vllm.proxy.await_exit(120)


@pytest.mark.parametrize("fault", FAULTS)
async def test_greedy_streams_equal_the_unbroken_ones(stage, vllm, fault):
    if not vllm.is_current and not fault.startswith("kill"):
        pytest.skip("this release has no EngineCore to signal")
    proxy, bodies = vllm.proxy, requests(vllm)
    await vllm.await_ready()
    expected = await asyncio.gather(*(hear(stage.http, proxy, *request) for request in bodies))
    assert {"🦜", "漢"} <= set(expected[1].text)
    assert expected[2].parts[0, "finish"] == "stop ' 19, 20'"
    assert all(json.loads(heard.text).keys() == set(FIELDS) for heard in expected[3:])

    replicas, streams, progress = len(await proxy.states()), [], {}
    resumed_before = len(await proxy.logs("resume"))
    for request in bodies:
        for session in await proxy.sessions():

            async def note(events, number=len(streams)):  # noqa: B008
                progress[number] = events

            streams.append(
                asyncio.ensure_future(hear(stage.http, proxy, *request, on_event=note, headers=session))
            )
            await proxy.await_metric("lifeline_backend_requests_in_flight", len(streams))
    await eventually(lambda: len(progress) == len(streams) and min(progress.values()) >= 6, 120)
    processes = await vllm.hit("replica-0", fault)

    assert await asyncio.gather(*streams) == [heard for heard in expected for _ in range(replicas)]
    resumes = (await proxy.logs("resume"))[resumed_before:]
    assert [line["outcome"] for line in resumes] == ["ok"] * len(bodies)
    await eventually(lambda: are_gone(processes), 120)
    print("\n" + ", ".join(f"{line['method']} after {line['gap_seconds']} s" for line in resumes))
