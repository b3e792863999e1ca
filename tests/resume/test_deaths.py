"""Engines that really die or hang under open streams."""

import asyncio
import json
import os
import signal

import pytest

from tests.harness.processes import SIMULATE
from tests.harness.streams import CHAT, MESSAGES, RESPONSES, hear
from tests.harness.waiting import eventually
from tests.resume.asks import SAMPLED, USAGE, chat

pytestmark = pytest.mark.usefixtures("forked_engines")

LONG = chat(max_tokens=60, ignore_eos=True, **USAGE)
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    CHAT: LONG,
    MESSAGES: {"model": "simulated", "messages": HELLO, "max_tokens": 40, "temperature": 0},
    RESPONSES: {"model": "simulated", "input": "Hello", "temperature": 0},
}


@pytest.mark.parametrize(
    ("era", "fault", "path"),
    [
        *((era, "die", CHAT) for era in ("0.5", "0.6", "0.10", "current")),
        *(("current", fault, CHAT) for fault in ("crash", "abort", "die-as-400", "sleep", "hang", "error")),
        *(("current", fault, path) for fault in ("die", "abort") for path in (MESSAGES, RESPONSES)),
        ("current", "sleep", RESPONSES),
    ],
)
async def test_a_stream_goes_on_at_the_other_replica(stage, era, fault, path):
    engines = await stage.simulators(2, "--era", era)
    proxy = await stage.serve(*engines, health={"stall_after": 1})
    await proxy.await_features(2)
    expected = await hear(stage.http, engines[0], path, BODIES[path])
    sessions = await proxy.sessions()
    await engines[0].fault(fault, after_tokens=4 if path == RESPONSES else 10)
    for session in sessions:
        assert await hear(stage.http, proxy, path, BODIES[path], headers=session) == expected

    assert await proxy.metric("lifeline_resumes_total", outcome="ok") >= 1
    assert await proxy.metric("lifeline_resume_gap_seconds_count") >= 1
    await proxy.await_metric("lifeline_requests_total", 2, route=path, outcome="ok")


async def test_the_only_engine_is_killed_three_times_under_one_stream(stage):
    proxy = await stage.run("--token-delay", 0.03, "--startup-delay", 0.3, stream={"keepalive": 0.1})
    expected = await hear(stage.http, proxy, CHAT, LONG)
    text, comments, killed, events_on_this_engine = "", 0, set(), 0

    async with stage.http.post(proxy.url + CHAT, json=LONG | {"stream": True}) as response:
        async for line in response.content:
            comments += line.startswith(b":")
            if line.startswith(b"data: {") and (choices := json.loads(line[5:])["choices"]):
                text += choices[0]["delta"]["content"]
                resumes = await proxy.metric("lifeline_resumes_total", outcome="ok")
                events_on_this_engine += len(killed) == resumes
                # A stream that dies at its very first tokens would be taken for the culprit.
                if events_on_this_engine >= 5 and len(killed) < 3:
                    events_on_this_engine = 0
                    killed.add(pid := await proxy.engine_pid("replica-0"))
                    os.kill(pid, signal.SIGKILL)

    assert (text, len(killed)) == (expected.text, 3)
    assert comments >= 3


async def test_a_hung_only_engine_is_restarted_and_its_stream_goes_on(stage):
    proxy = await stage.run(health={"stall_after": 0.5, "hung_after": 1.5})
    expected = await hear(stage.http, proxy, CHAT, LONG)
    await proxy.fault("replica-0", "hang", after_tokens=10)
    assert await hear(stage.http, proxy, CHAT, LONG) == expected
    assert await proxy.metric("lifeline_engine_restarts_total") == 1


async def test_a_stalled_stream_that_cannot_move_stays_and_finishes(stage):
    engines = await stage.simulators(2)
    proxy = await stage.serve(*engines, health={"stall_after": 0.5})
    body, sessions = LONG | SAMPLED | {"n": 2}, await proxy.sessions()
    await engines[0].fault("hang", after_tokens=10)
    streams = asyncio.gather(*(hear(stage.http, proxy, CHAT, body, headers=each) for each in sessions))
    await proxy.await_state("suspect", "backend-0")
    await engines[0].fault("clear")
    assert [heard.tokens for heard in await streams] == [120, 120]


async def test_an_engine_that_comes_back_as_another_release_is_asked_again(stage, tmp_path):
    marker = tmp_path / "started"
    script = f'[ -e {marker} ] && era=0.6 || era=current; touch {marker}; exec "$@" --era $era'
    command = ["sh", "-c", script, "sh", *SIMULATE, "--token-delay", 0.002, "--port", "{port}"]
    proxy = await stage.lifeline("run", "--", *command, restart={"backoff": 0.05})
    expected = await hear(stage.http, proxy, CHAT, LONG)
    await proxy.fault("replica-0", "crash", after_tokens=10)

    heard = await hear(stage.http, proxy, CHAT, LONG)

    assert (heard.text, heard.tokens) == (expected.text, 60)
    assert await proxy.metric("lifeline_resumes_total") == 1
    assert await proxy.metric("lifeline_resumes_total", method="text", outcome="ok") == 1


async def test_resumes_are_paced(stage):
    doomed = await stage.simulator("--token-delay", 0.2)
    survivor = await stage.simulator("--prefill-delay", 0.3, "--token-delay", 0)
    await survivor.fault("paused")
    proxy = await stage.serve(doomed, survivor, retry={"concurrent_rescues": 3}, ready=False)
    await proxy.await_state("ready", "backend-0")
    await proxy.await_state("sleeping", "backend-1")
    begun = set()

    async def listen(number):
        async def note(events):
            begun.add(number)

        return await hear(stage.http, proxy, CHAT, LONG, on_event=note)

    streams = asyncio.gather(*map(listen, range(12)))
    await eventually(lambda: len(begun) == 12)
    await survivor.fault("clear")
    await proxy.await_state("ready")
    await doomed.fault("crash")
    most = 0
    while not streams.done():
        most = max(most, await survivor.stat("running"))
        await asyncio.wait([streams], timeout=0.02)

    assert {heard.tokens for heard in streams.result()} == {60}
    # A slot passes on at a resume's first token, when its own request may still be finishing.
    assert 3 <= most <= 7


async def test_the_sdks_see_one_answer(stage):
    engines = await stage.simulators(2)
    proxy = await stage.serve(*engines)
    openai, anthropic = stage.openai(proxy), stage.anthropic(proxy)

    async def answers():
        async with openai.chat.completions.stream(**chat(max_tokens=None)) as stream:
            yield (await stream.get_final_completion()).choices[0].message.content
        async with openai.responses.stream(**BODIES[RESPONSES]) as stream:
            yield (await stream.get_final_response()).output_text
        extra = {"extra_body": {"temperature": 0}}
        async with anthropic.messages.stream(
            model="simulated", messages=HELLO, max_tokens=40, **extra
        ) as stream:
            yield await stream.get_final_text()

    expected, broken = [text async for text in answers()], answers()
    for text in expected:
        for engine in engines:
            await engine.fault("cut", after_tokens=10, count=1)
        assert await anext(broken) == text
    await broken.aclose()
    assert await proxy.metric("lifeline_resumes_total", outcome="ok") >= 3


@pytest.mark.parametrize("fault", ["abort", "abort-silent"])
async def test_an_aborted_response_that_cannot_be_resumed_does_not_look_whole(stage, fault):
    engine = await stage.simulator("--exit-delay", 2, "--reasoning-parser", "qwen3")
    proxy = await stage.serve(engine)
    await engine.fault(fault, after_tokens=16)
    heard = await hear(stage.http, proxy, RESPONSES, BODIES[RESPONSES] | SAMPLED)
    assert heard.error["code"] == "engine_dead"
    assert "response.completed" not in [event["type"] for event in heard.structure]


async def test_an_only_engine_that_is_slow_to_die_costs_one_attempt(stage):
    proxy = await stage.run("--exit-delay", 2.5, retry={"max_attempts": 2})
    expected = await hear(stage.http, proxy, CHAT, LONG)
    await proxy.fault("replica-0", "abort-silent", after_tokens=10)
    assert await hear(stage.http, proxy, CHAT, LONG) == expected
