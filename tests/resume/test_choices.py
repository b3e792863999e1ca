"""Each of several choices goes on by itself."""

import pytest

from tests.harness.streams import CHAT, COMPLETIONS
from tests.resume.asks import PARSERS, RUNNING_USAGE, SAMPLED, TOOLS, USAGE, chat, completion

PROMPTS = ["The sea", "Far away", "A lamp"]


@pytest.mark.parametrize("era", ["current", "0.6"])
async def test_every_choice_is_exact(rig, era):
    await rig.start(eras=[era])
    for path, body in (
        (CHAT, chat(n=2, max_tokens=8, **USAGE)),
        (CHAT, chat(n=2, max_tokens=4, logprobs=True, **RUNNING_USAGE)),
        (COMPLETIONS, completion(prompt=PROMPTS, n=2, max_tokens=3, logprobs=1, **USAGE)),
    ):
        await rig.assert_continued_at_every_cut(path, body)


async def test_sampled_choices_keep_their_own_ids_and_lengths(rig, stage):
    await rig.start("--ascii")
    body = completion(prompt=PROMPTS, n=7, max_tokens=9, return_token_ids=True, **SAMPLED, **USAGE)
    expected = await rig.unbroken(COMPLETIONS, body)
    for cuts in (2,), (70,), (70, 2), (185,):
        heard = await rig.cut(COMPLETIONS, body, *cuts)
        assert (heard.error, heard.ends, heard.usage) == (None, 1, expected.usage)
        assert sorted(heard.prompt_ids) == sorted(expected.prompt_ids)
        for choice in range(21):
            async with stage.http.post(
                f"{rig.engine.url}/detokenize", json={"tokens": heard.ids[choice]}
            ) as reply:
                assert heard.parts[choice, "content"] == (await reply.json())["prompt"]
            assert (len(heard.ids[choice]), heard.parts[choice, "finish"]) == (9, "length None")


async def test_each_choice_has_its_reasoning_and_whole_calls(rig):
    await rig.start(*PARSERS, "--ignore-prompt-ids")
    for heard in await rig.cut_everywhere(CHAT, chat(n=2, tools=TOOLS[:1], max_tokens=200, **SAMPLED), 44):
        assert (heard.error, [name for name, _ in heard.calls]) == (None, ["weather"] * 2)
        assert [heard.parts[choice, "role"] for choice in (0, 1)] == ["assistant"] * 2


async def test_a_rescue_of_many_choices_counts_as_one(rig):
    await rig.start()
    assert (await rig.cut(CHAT, chat(n=20, max_tokens=6, **SAMPLED), 70)).error is None
    [line] = await rig.proxy.logged("request")
    assert (line["attempts"], line["outcome"], sum((await rig.resumes()).values())) == (2, "ok", 1)


async def test_a_choice_that_is_cut_before_its_first_word_may_still_reason(rig):
    await rig.start(*PARSERS)
    await rig.assert_continued_at_every_cut(CHAT, chat(n=2, max_tokens=4, logprobs=True))
