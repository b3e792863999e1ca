"""vLLM's Rust frontend, whose chat takes no prompt ids and whose parsers drop white space."""

import asyncio

import pytest
import pytest_asyncio

from tests.harness.streams import CHAT, COMPLETIONS, hear
from tests.real.engines import deploy
from tests.real.test_parsers import PARIS, ROME, TOOLS
from tests.resume.asks import RUNNING_USAGE, SAMPLED, USAGE
from tests.resume.test_no_trace import plain

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def vllm(stage):
    return await deploy(stage, variable="LIFELINE_TEST_RUST_ENGINE")


def gist(heard):
    """Reasoning that another route has finished keeps the line break at its end."""
    parts = {key: text.rstrip() if "reasoning" in key else text for key, text in heard.parts.items()}
    return parts, [each["completion_tokens"] for each in heard.usage], heard.ends, heard.error


async def test_added_fields_leave_no_trace(stage, vllm, rig):
    for fields in ({}, USAGE, RUNNING_USAGE):
        fields = fields | {"max_tokens": 1}
        prompt = {"model": vllm.model, "prompt": "Once", "temperature": 0}
        for request in (CHAT, vllm.chat("Hello", **fields)), (COMPLETIONS, prompt | fields):
            direct = await hear(stage.http, rig.engine, *request)
            assert plain(await hear(stage.http, vllm.proxy, *request)) == plain(direct)


@pytest.mark.parametrize(
    ("script", "fields", "calls"),
    [("plan", {}, []), ("plan", {"include_reasoning": False}, []), ("trip", TOOLS, [PARIS, ROME])],
    ids=["reasoning", "hidden", "tools"],
)
async def test_sampled_answers_are_whole(vllm, rig, script, fields, calls):
    body = vllm.chat(f"PLAY:{script}", max_tokens=200, **SAMPLED, **USAGE, **fields)
    expected = await rig.unbroken(CHAT, body)
    assert expected.calls == calls
    for heard in await asyncio.gather(*(rig.cut(CHAT, body, place) for place in range(2, 42, 2))):
        assert gist(heard) == gist(expected), rig.legs[heard.case]


async def test_a_greedy_answer_is_exact(vllm, rig):
    await rig.assert_exact_at_every_cut(CHAT, vllm.chat("PLAY:think", **USAGE), by="replay")


async def test_reasoning_outlives_a_kill(stage, vllm):
    body = vllm.chat("PLAY:trip", max_tokens=200, **SAMPLED, **USAGE, **TOOLS)
    expected = await hear(stage.http, vllm.proxy, CHAT, body)

    async def kill(events):
        if events == 4:
            await vllm.hit("replica-0", "kill-core")

    assert gist(await hear(stage.http, vllm.proxy, CHAT, body, on_event=kill)) == gist(expected)
    assert [line["outcome"] for line in await vllm.proxy.logged("resume")] == ["ok"]
