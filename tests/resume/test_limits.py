"""What is kept for a resume, and what happens past the cap."""

from tests.harness.streams import CHAT
from tests.resume.asks import AS_JSON, PARSERS, SAMPLED, TOOLS, chat
from tests.resume.token_relay import SETTINGS, encode, finish, follow

LONG = chat(max_tokens=2000, ignore_eos=True, logprobs=True)


async def test_what_is_kept_follows_the_text_and_not_the_wire(rig):
    await rig.start(resume={"max_kept": 32 * 2000})
    expected = await rig.unbroken(CHAT, LONG)
    assert sum(map(len, expected.events)) > 200 * 2000
    assert await rig.cut(CHAT, LONG, 1990) == expected


async def test_held_output_is_kept_as_small(rig):
    await rig.start(resume={"max_kept": 32 * 4000})
    heard = await rig.cut(CHAT, LONG | SAMPLED | {"n": 2, "logprobs": False}, 3990, mode="hold")
    assert (heard.error, heard.parts[1, "finish"]) == (None, "length None")
    assert (await rig.resumes())["hold"] == 1


async def test_past_the_cap_a_stream_goes_on_but_cannot_be_resumed(rig):
    await rig.start(resume={"max_kept": "1KiB"})
    expected = await rig.unbroken(CHAT, LONG)
    assert await rig.cut(CHAT, LONG) == expected

    broken = await rig.cut(CHAT, LONG, 1000)
    assert "resume.max_kept" in broken.error["message"]
    assert len(broken.events) > 990
    assert expected.text.startswith(broken.text)


async def test_past_the_cap_held_output_is_let_go(rig):
    await rig.start(*PARSERS[:2], resume={"max_kept": "1KiB"})
    body = chat(tools=TOOLS, max_tokens=200)
    assert await rig.cut(CHAT, body) == await rig.unbroken(CHAT, body)
    broken = await rig.cut(CHAT, chat(max_tokens=100, **SAMPLED, **AS_JSON), 12, mode="hold")
    assert broken.text
    assert "resume.max_kept" in broken.error["message"]


async def test_held_output_is_let_go_before_it_fails_a_healthy_stream(rig):
    await rig.start(limits={"max_answer_buffer": "64KiB"})
    heard = await rig.cut(CHAT, chat(n=2, max_tokens=400, ignore_eos=True, **SAMPLED), mode="hold")
    assert heard.error is None


async def test_endless_stop_strings_are_left_to_a_replay(rig):
    await rig.start()
    body = chat(stop=[f"never {number}" for number in range(1000)], max_tokens=20)
    assert await rig.cut(CHAT, body, 12) == await rig.unbroken(CHAT, body)
    assert (await rig.resumes())["replay"] == 1


async def test_a_body_of_millions_of_values_is_passed_on_unread(rig):
    await rig.start(health={"stall_after": 100})  # The simulated engine is silent while it parses all that.
    body = chat(unknown=[0] * 1_600_000)
    heard = await rig.cut(CHAT, body)
    assert (heard.ends, rig.legs[heard.case] == [body | {"stream": True}]) == (1, True)


async def test_past_the_bound_on_all_records_a_stream_goes_on_but_cannot_be_resumed(rig):
    await rig.start(limits={"max_total_answers": "16KiB"})
    rig.edit(pause=0.001)  # A burst can put the client behind, and at this bound it would be cut off.
    assert await rig.cut(CHAT, LONG) == await rig.unbroken(CHAT, LONG)
    broken = await rig.cut(CHAT, LONG, 1990)
    assert "limits.max_total_answers" in broken.error["message"]
    assert (await rig.cut(CHAT, chat(max_tokens=20), 12)).error is None
    await rig.proxy.await_metric("lifeline_answer_bytes", 0)


def test_an_engine_that_makes_up_choices_cannot_grow_the_record_without_bound():
    events = [encode({"choices": [{"index": index, "delta": {}}]}) for index in range(6000)]
    followed = follow(CHAT).feed(*events)
    assert "resume.max_kept" in followed.record.why_lost
    assert len(followed.record.transcripts) < 5000


def test_a_replayed_choice_repeats_nothing_when_another_has_outgrown_the_record():
    def said(index, text):
        return encode({"model": "m", "choices": [{"index": index, "delta": {"content": text}}]})

    followed = follow(CHAT, {"n": 2, "seed": 1}).feed(said(0, "a"), said(1, "b"))
    first, second = finish(followed.stream.next_relays("backend", has_output=True))
    first.feed(said(0, "a" * (SETTINGS.resume.max_kept + 1)))
    assert "resume.max_kept" in followed.record.why_lost
    assert second.feed(said(0, "") + said(0, "b") + said(0, "c")) == said(1, "c")
