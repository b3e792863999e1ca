"""Sampled answers of all four APIs, spoilt in each way that the drill should see."""

import copy
import json

import pytest
from aiohttp import web

from proxy.drill.apis import APIS, CHAT, COMPLETIONS, MESSAGES, RESPONSES
from proxy.drill.client import Answer, Verdict
from proxy.drill.questions import TOKENS, Questions, prepare_questions
from tests.sim.harness import Sim


@pytest.fixture(scope="module")
def streams(tmp_path_factory):
    """For each API, the events of a greedy answer and of a sampled one. Both reason first."""
    sim = Sim(tmp_path_factory.mktemp("sim"), "--reasoning-parser", "qwen3", "--ascii")

    def events(api, **sampling):
        usage = {"stream_options": {"include_usage": True}}
        body = api.ask("Go on.", TOKENS) | {"stream": True, "ignore_eos": True, **usage, **sampling}
        return sim.post(api.path, body).events()

    try:
        return {api: (events(api, temperature=0), events(api, seed=1)) for api in APIS}
    finally:
        sim.stop()


@pytest.fixture
async def judge(streams, aiohttp_server, http):
    async def recite(request):
        events = (await request.json())["events"]
        named = "".join(f"event: {event.get('type')}\ndata: {json.dumps(event)}\n\n" for event in events)
        return web.Response(text=named + "data: [DONE]\n\n" * request.path.endswith("completions"))

    app = web.Application()
    app.router.add_post("/{path:.*}", recite)
    url = f"http://127.0.0.1:{(await aiohttp_server(app)).port}"

    async def judge(api, spoil, *, engine_too=False, is_simulated=False):
        greedy, sampled = copy.deepcopy(streams[api])
        for events in (greedy, sampled) if engine_too else (sampled,):
            spoil(events)
        unbroken, answer = [
            await Answer({"stream": True, "temperature": 1, "events": events}).fetch(http, url + api.path, 30)
            for events in (greedy, sampled)
        ]
        assert bool(unbroken.flaws) is engine_too
        questions = Questions([api], [unbroken], {}, {MESSAGES}, are_repeatable=True)
        return questions.judge(answer, compare_text=True, is_simulated=is_simulated)

    return judge


def change(position, path, value):
    def spoil(events):
        *parents, last = (int(key) if key.isdecimal() else key for key in path.split("."))
        place = events[position]
        for key in parents:
            place = place[key]
        place[last] = value

    return spoil


def renumbered(spoil):
    def and_renumber(events):
        spoil(events)
        events[:] = [event | {"sequence_number": number} for number, event in enumerate(events)]

    return and_renumber


def drop(position):
    return renumbered(lambda events: events.pop(position))


def repeat(start, stop, at):
    return renumbered(lambda events: events.__setitem__(slice(at, at), events[start:stop]))


def keep_alive(events):
    if events[0].get("type") == "message_start":
        events[5:5] = [{"type": "ping"}] * 9
    elif "choices" in events[0]:
        events[5:5] = [events[0] | {"choices": [{"index": 0, "delta": {}, "text": ""}]}] * 9
    else:
        events[6:6] = [events[1]] * 9


def end_turn(tokens):
    def spoil(events):
        change(-2, "delta.stop_reason", "end_turn")(events)
        change(-2, "usage.output_tokens", tokens)(events)

    return spoil


@pytest.mark.parametrize("api", APIS, ids=lambda api: api.name)
async def test_a_sampled_answer_is_whole_with_other_words_and_keep_alives(judge, api):
    assert await judge(api, renumbered(keep_alive)) == (Verdict.WHOLE, "")


@pytest.mark.parametrize(
    ("api", "spoil", "problem"),
    [
        (CHAT, repeat(0, 1, at=9), "role twice"),
        (CHAT, repeat(5, 6, at=-1), "after its finish"),
        (CHAT, repeat(1, 12, at=12), "came twice"),
        (CHAT, change(-2, "choices.0.finish_reason", "stop"), "finished with"),
        (COMPLETIONS, change(-1, "usage.completion_tokens", 40), "counts 40 tokens"),
        (COMPLETIONS, change(-1, "usage.prompt_tokens", 99), "99 tokens of prompt"),
        (MESSAGES, repeat(0, 1, at=20), "out of order"),
        (MESSAGES, drop(1), "out of order"),
        (MESSAGES, drop(-3), "out of order"),
        (MESSAGES, change(20, "index", 0), "out of order"),
        (MESSAGES, change(20, "delta", {"type": "thinking_delta", "thinking": "a"}), "block's type"),
        (MESSAGES, change(-2, "delta.stop_reason", None), "finished with"),
        (MESSAGES, change(-2, "usage.output_tokens", 47), "counts 47 tokens"),
        (MESSAGES, change(-2, "usage.input_tokens", 99), "99 tokens of prompt"),
        (MESSAGES, end_turn(49), "counts 49 tokens"),
        (MESSAGES, end_turn(20), "came twice"),
        (RESPONSES, repeat(0, 1, at=9), "out of order"),
        (RESPONSES, drop(3), "out of order"),
        (RESPONSES, drop(-2), "out of order"),
        (RESPONSES, drop(-4), "out of order"),
        (RESPONSES, repeat(-4, -3, at=-3), "out of order"),
        (RESPONSES, drop(25), "done event differs"),
        (RESPONSES, change(25, "sequence_number", 0), "not consecutive"),
        (RESPONSES, change(25, "item_id", "msg_new"), "item's id changed"),
        (RESPONSES, change(-1, "response.id", "resp_new"), "its id changed"),
        (RESPONSES, change(-1, "response.output.1.id", "msg_new"), "other item ids"),
        (RESPONSES, change(-1, "response.output.1.content.0.text", "the rest"), "final response differs"),
        (RESPONSES, change(-1, "response.status", "completed"), "finished with"),
    ],
    ids=lambda value: getattr(value, "name", value if isinstance(value, str) else ""),
)
async def test_damage_to_a_sampled_answer_is_named(judge, api, spoil, problem):
    verdict, found = await judge(api, spoil)
    assert (verdict, problem in found) == (Verdict.DAMAGED, True), found


@pytest.mark.parametrize("api", [MESSAGES, RESPONSES], ids=lambda api: api.name)
async def test_no_end_two_ends_and_an_error_each_fail(judge, api):
    error = {"type": "error", "error": {"type": "api_error", "message": "It died."}}
    assert await judge(api, drop(-1)) == (Verdict.FAILED, "the stream was cut")
    assert (await judge(api, lambda events: events.append(events[-1])))[0] is Verdict.FAILED
    assert await judge(api, lambda events: events.insert(9, error)) == (Verdict.FAILED, "api_error: It died.")


async def test_only_an_api_without_ignore_eos_may_end_early(judge):
    assert await judge(MESSAGES, end_turn(46)) == (Verdict.WHOLE, "")


async def test_a_flaw_of_the_engines_own_is_no_damage(judge):
    other_id = change(-1, "response.output.1.id", "msg_new")
    assert await judge(RESPONSES, other_id, engine_too=True) == (Verdict.WHOLE, "")


async def test_a_simulated_answer_that_begins_again_is_damaged_though_its_counts_are_right(judge):
    """With reasoning the model begins twice by itself, so the drill's simulated engines do not reason."""
    assert (await judge(COMPLETIONS, lambda _: None, is_simulated=True))[0] is Verdict.WHOLE
    assert (await judge(CHAT, lambda _: None))[0] is Verdict.WHOLE
    assert "starts over" in (await judge(CHAT, lambda _: None, is_simulated=True))[1]


async def test_an_api_that_the_engine_lacks_is_left_out_and_the_rest_take_turns_at_sampling(stage, http):
    engine = await stage.simulator("--era", "0.6")
    questions = await prepare_questions(http, [engine.url], 4, 30)
    assert [questions.api(client) for client in range(4)] == [CHAT, COMPLETIONS] * 2
    assert {api: "HTTP 404" in why for api, why in questions.left_out.items()} == {
        "messages": True,
        "responses": True,
    }
    bodies = [questions.body(client) for client in (0, 0, 2, 2)]
    assert [body["temperature"] > 0 for body in bodies] == [True, False, False, True]
    assert not any("seed" in body for body in bodies)
