"""Streams of a real engine, cut on their way to Lifeline at every event."""

import pytest
import pytest_asyncio

from tests.harness.streams import CHAT, COMPLETIONS, hear
from tests.real.engines import deploy
from tests.resume.asks import RUNNING_USAGE, USAGE
from tests.resume.test_fast_route import PATHS, assert_most_events_are_fast
from tests.resume.test_no_trace import FINAL_USAGE_ONLY, NO_USAGE, plain

pytestmark = pytest.mark.asyncio(loop_scope="module")
STORY = "Write a long story about a lighthouse."


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def vllm(stage):
    return await deploy(stage)


def completion(vllm, prompt, **fields):
    return {"model": vllm.model, "prompt": prompt, "temperature": 0} | fields


async def test_added_fields_leave_no_trace(stage, vllm, rig):
    # Old releases crash on a streamed echo.
    for fields in ({}, USAGE, RUNNING_USAGE, FINAL_USAGE_ONLY, NO_USAGE, {"echo": vllm.is_current}):
        fields = fields | {"max_tokens": 1}  # The engine joins later tokens into events as it pleases.
        for request in (CHAT, vllm.chat(STORY, **fields)), (COMPLETIONS, completion(vllm, "Once", **fields)):
            direct = await hear(stage.http, rig.engine, *request)
            assert plain(await hear(stage.http, vllm.proxy, *request)) == plain(direct)


async def test_tokens_take_the_fast_route(stage, vllm):
    # An old release gives no ids, so a stream that keeps a record of it is parsed.
    paths, modes = (PATHS, ["auto", "off"]) if vllm.is_current else ([CHAT, COMPLETIONS], ["off"])
    await assert_most_events_are_fast(stage.http, vllm.proxy, vllm.model, paths, modes)


async def test_plain_answers(vllm, rig):
    method = "tokens" if vllm.is_current else "text"
    story = vllm.chat(STORY, max_tokens=10, logprobs=True, top_logprobs=1, **USAGE)
    await rig.assert_exact_at_every_cut(CHAT, story, by=method)
    await rig.assert_exact_at_every_cut(
        CHAT, vllm.chat("Say hello.", max_tokens=20, min_tokens=14), by=method
    )
    unlimited = vllm.chat("List the days of the week, in one line.", **USAGE)
    expected = await rig.unbroken(CHAT, unlimited)
    assert expected.tokens > 16
    assert await rig.cut(CHAT, unlimited, 3) == expected
    # Sixteen tokens, by default.
    symbols = completion(vllm, "a 🦜 漢\n" * 6, logprobs=1, **USAGE)
    assert "🦜" in (await rig.assert_exact_at_every_cut(COMPLETIONS, symbols, by=method)).text


async def test_a_stop_string_across_the_cut(vllm, rig):
    counting = completion(vllm, "1, 2, 3, 4,", stop=[" 8, 9", "never"], max_tokens=30, **USAGE)
    expected = await rig.assert_exact_at_every_cut(
        COMPLETIONS, counting, by="tokens" if vllm.is_current else "replay"
    )
    assert expected.text == " 5, 6, 7,"


async def test_an_answer_that_ends_by_itself_while_a_stop_string_is_watched(vllm, rig):
    question = vllm.chat("What is the capital of France?", **USAGE)
    words = (await rig.unbroken(CHAT, question)).text.split()
    body = question | {"stop": f" {words[-2]} never"}
    expected = await rig.assert_exact_at_every_cut(CHAT, body, by="tokens" if vllm.is_current else "replay")
    assert expected.parts[0, "finish"] == "stop None"


async def test_a_seeded_answer_is_replayed(vllm, rig):
    await rig.assert_exact_at_every_cut(
        CHAT, vllm.chat(STORY, max_tokens=8, seed=5, temperature=1), by="replay"
    )


async def test_a_sampled_answer_keeps_its_length(vllm, rig):
    body = vllm.chat(STORY, max_tokens=10, temperature=1, ignore_eos=True, **USAGE)
    for heard in await rig.cut_everywhere(CHAT, body, 12):
        assert (heard.error, heard.tokens, heard.parts[0, "finish"]) == (None, 10, "length None")
