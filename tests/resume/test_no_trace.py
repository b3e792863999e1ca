"""An unbroken stream reads as if it had come straight from the engine, event by event."""

import json

import pytest

from tests.harness.streams import CHAT, COMPLETIONS, hear
from tests.resume.asks import PARSERS, RUNNING_USAGE, TOOLS, USAGE, chat, completion

FINAL_USAGE_ONLY = {"stream_options": {"include_usage": True, "continuous_usage_stats": False}}
NO_USAGE = {"stream_options": {"include_usage": False}}


def plain(heard):
    chunks = [json.loads(event) for event in heard.events[:-1]]
    for chunk in chunks:
        chunk["id"] = chunk["created"] = None
        for choice in chunk["choices"]:
            for call in choice.get("delta", {}).get("tool_calls", ()):
                call.pop("id", None)
    return [json.dumps(chunk) for chunk in chunks] + heard.events[-1:]


@pytest.mark.parametrize("era", ["0.5", "0.6", "0.10", "current"])
async def test_added_fields_leave_no_trace(stage, era):
    has_parsers = era in ("0.10", "current")
    engine = await stage.simulator("--era", era, "--token-delay", 0, *PARSERS * has_parsers)
    proxy = await stage.serve(engine)
    variants = [{}, USAGE, RUNNING_USAGE, FINAL_USAGE_ONLY, NO_USAGE, {"stop": "never"}, {"logprobs": True}]
    bodies = [
        (CHAT, chat(**fields)) for fields in variants + [{"tools": TOOLS, "max_tokens": 200}] * has_parsers
    ]
    bodies += [(COMPLETIONS, completion(**fields)) for fields in [*variants[:-1], {"echo": True}]]
    for path, body in bodies:
        direct, proxied = (
            await hear(stage.http, engine, path, body),
            await hear(stage.http, proxy, path, body),
        )
        assert plain(proxied) == plain(direct), body


async def test_off_adds_nothing_and_resumes_nothing(rig):
    await rig.start()
    heard = await rig.cut(CHAT, chat(), 5, mode="OFF")
    assert rig.legs[heard.case] == [chat(stream=True)]
    assert "incomplete" in heard.error["message"]


async def test_the_header_beats_the_setting(rig):
    await rig.start(resume={"mode": "off"})
    assert (await rig.cut(CHAT, chat(), 5)).error
    assert await rig.cut(CHAT, chat(), 5, mode="auto") == await rig.unbroken(CHAT, chat())


async def test_an_unknown_mode_is_refused(rig):
    await rig.start()
    error = (await rig.cut(CHAT, chat(), mode="always")).error["error"]
    assert error["code"] == "bad_request"
    assert "auto, live, hold, off" in error["message"]


@pytest.mark.parametrize(
    "fields", [{"max_tokens": "many"}, {"stop": [1]}, {"stream_options": 3}, {"messages": 1}]
)
async def test_a_wrong_body_gets_the_engines_own_error(rig, fields):
    await rig.start()
    heard = await rig.cut(CHAT, chat(**fields))
    assert heard.error["error"]["code"] == 400


async def test_an_engine_with_a_key_is_asked_with_the_clients(rig):
    await rig.start("--api-key", "client-key")
    async with rig.stage.http.post(rig.proxy.url + CHAT, json=chat(stream=True)) as response:
        assert response.status == 401
    assert await rig.cut(CHAT, chat(), 5) == await rig.unbroken(CHAT, chat())
    assert (await rig.resumes())["tokens"] == 1


async def test_an_older_release_that_slips_in_unnoticed_gets_the_plain_request(rig, stage):
    await rig.start()
    await rig.proxy.await_features(2)
    older = await stage.simulator("--era", "0.6", "--token-delay", 0)
    for cutter in rig.cutters:
        cutter.engine_url = older.url
    heard = await rig.cut(CHAT, chat())
    assert heard.text == (await rig.unbroken(CHAT, chat())).text
    assert ["return_token_ids" in body for body in rig.legs[heard.case]] == [True, False]


@pytest.mark.parametrize(
    ("path", "field"),
    [
        (COMPLETIONS, b'"prompt":[1e999]'),
        (COMPLETIONS, b'"prompt":["caf\xe9"]'),
    ],
)
async def test_a_field_that_msgspec_cannot_read_is_no_internal_error(stage, path, field):
    proxy = await stage.serve(await stage.simulator())
    body = b'{"model":"simulated","stream":true,"max_tokens":5,%s}' % field
    headers = {"content-type": "application/json"}
    async with stage.http.post(proxy.url + path, data=body, headers=headers) as response:
        answer = await response.text()
    assert "internal_error" not in answer


async def test_chat_that_goes_on_through_completions_gains_no_key(rig):
    await rig.start(eras=("0.10",))
    heard = await rig.cut(CHAT, chat(), 5)
    assert "prompt" in rig.legs[heard.case][1]
    assert not [event for event in heard.events[1:] if "prompt_token_ids" in event]
