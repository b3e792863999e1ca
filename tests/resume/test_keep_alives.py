"""A silent stream gets events that clients count, and that change no answer."""

import asyncio
import json
import re
from collections import defaultdict

import anthropic
import openai
import pytest

from proxy.apis import sse
from proxy.apis.keep_alive import ChatKeepAlive, ResponsesKeepAlive
from tests.forwarding.conftest import engine, start_engine  # noqa: F401
from tests.forwarding.raw_http import chunk, connect, request
from tests.forwarding.scripted import STREAM_HEAD, STREAMED, event
from tests.harness.cutter import Cutter
from tests.harness.streams import CHAT, COMPLETIONS, MESSAGES, RESPONSES, hear, understand
from tests.harness.waiting import DEADLINE, eventually
from tests.resume.asks import USAGE, chat, completion

QUICK = {"keepalive": 0.05}
TRAP = {"type": "object", "default": {"sequence_number": 7}}
BODIES = {
    CHAT: chat(n=2, **USAGE),
    COMPLETIONS: completion(**USAGE),
    MESSAGES: chat(messages=[{"role": "user", "content": "Hello"}]),
    RESPONSES: {
        "model": "simulated",
        "input": "Hello",
        "temperature": 0,
        "tools": [{"type": "function", "name": "count", "parameters": TRAP}],
        "tool_choice": "none",
    },
}


class LateEngine(Cutter):
    """Says nothing until its client has got two keep-alives: after a cut, and first in a "late" case."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.wires = defaultdict(bytes)  # What each client has read.

    async def _answer(self, request, body, may_repeat):
        if case := request.headers.get("x-case"):
            if len(self.legs[case]) > 1:
                await eventually(lambda: len(_keep_alives(self.wires[case])[1]) >= 2)
            elif case.startswith("late"):
                await eventually(lambda: len(_keep_alives(self.wires[case])[0]) >= 2)
        return await super()._answer(request, body, may_repeat)

    async def tap(self, response):
        case, read = response.request.headers["x-case"], response.aiter_bytes

        async def aiter_bytes():
            async for data in read():
                self.wires[case] += data
                yield data

        response.aiter_bytes = aiter_bytes


def _keep_alives(wire):
    """The events that follow comments: those before the first output, and those after it."""
    events, early, later, has_output = iter(sse.split_events(wire)), [], [], False
    for each in events:
        if each == sse.KEEPALIVE:
            (later if has_output else early).append(next(events, b""))
        else:
            has_output |= bool(each)
    return early, later


async def through_helper(clients, path, headers):
    """The text that the SDK's own helper puts together. It raises if events are out of order."""
    gpt, claude = clients
    body = BODIES[path] | {"extra_headers": headers}
    if path == COMPLETIONS:
        chunks = await gpt.completions.create(stream=True, **body)
        return "".join([choice.text async for each in chunks for choice in each.choices])
    if path == MESSAGES:
        body["extra_body"] = {"temperature": body.pop("temperature")}
        async with claude.messages.stream(**body) as stream:
            return await stream.get_final_text()
    if path == RESPONSES:
        async with gpt.responses.stream(**body) as stream:
            response = await stream.get_final_response()
        stored = await gpt.responses.with_raw_response.retrieve(response.id)
        assert json.loads(stored.content)["id"] == response.id
        return response.output_text
    async with gpt.chat.completions.stream(**body) as stream:
        whole = await stream.get_final_completion()
    assert whole.usage
    assert [choice.message.role for choice in whole.choices] == ["assistant"] * 2
    return "".join(choice.message.content for choice in whole.choices)


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # Completions are.
async def test_the_sdks_get_the_same_answer_through_a_wait_and_a_resume(stage):
    simulator = await stage.simulator("--token-delay", 0)
    late = await LateEngine(simulator.url, stage.http).start()
    proxy = await stage.serve(late, stream=QUICK, access={"keys": ["client-key"]})

    async def tap(response):
        if "x-case" in response.request.headers:
            await late.tap(response)

    hooks = {"event_hooks": {"response": [tap]}}
    clients = (
        stage.openai(proxy, http_client=openai.DefaultAsyncHttpxClient(**hooks)),
        stage.anthropic(proxy, http_client=anthropic.DefaultAsyncHttpxClient(**hooks)),
    )

    async def check(path, start):
        case, expected = f"{start} {path}", await hear(stage.http, simulator, path, BODIES[path])
        text = await through_helper(clients, path, {"x-case": case, "x-cut": "9"})
        said = [text for key, text in sorted(expected.parts.items()) if key[1] not in ("role", "finish")]
        assert text == "".join(said)
        wire = late.wires[case]
        early, later = _keep_alives(wire)
        assert len(later) >= 2
        assert all(map(sse.data_of, early + later[:2]))
        assert b".owner-" not in wire
        assert understand(path, re.findall(r"(?m)^data: (.*)", wire.decode())) == expected

    try:
        await asyncio.gather(*(check(path, start) for path in BODIES for start in ("late", "prompt")))
    finally:
        await late.close()


async def test_who_gets_events_and_who_only_comments(stage, engine):  # noqa: F811
    proxy = await stage.serve(engine, stream=QUICK)

    async def hangs_but_comments(peer, _request):
        await peer.send(STREAM_HEAD + chunk(event("a")))
        while True:
            await peer.send(chunk(b": engine\n\n"))
            await asyncio.sleep(QUICK["keepalive"] / 5)

    async def keep_alive_for(*arguments):
        async with connect(proxy) as client, asyncio.timeout(DEADLINE):
            await client.send(request(*arguments))
            await client.read_head()
            while not (got := await client.read_chunk()).startswith(sse.KEEPALIVE):
                pass
            return got.removeprefix(sse.KEEPALIVE)

    engine.script = hangs_but_comments
    assert b'"delta":{"content":""}' in await keep_alive_for(CHAT, STREAMED)
    assert not await keep_alive_for(CHAT, STREAMED, [("x-lifeline-resume", "off")])
    assert not await keep_alive_for(f"{CHAT}/batch", STREAMED)
    assert not await keep_alive_for(RESPONSES, b'{"stream": true, "background": true}')


async def test_an_error_after_keep_alives_has_the_next_number(stage):
    proxy = await stage.run("--startup-delay", 600, ready=False, hold={"timeout": 0.5}, stream=QUICK)

    heard = await hear(stage.http, proxy, RESPONSES, BODIES[RESPONSES])  # It checks the numbers.

    assert json.loads(heard.events[0])["type"] == "response.created"
    assert heard.error["code"] == "engine_restarting"


def named(kind, text):
    return sse.encode_event(text.encode(), kind)


@pytest.mark.parametrize(
    "form",
    [
        '{"delta":"\\"sequence_number\\":7}","sequence_number":%d,"type":"a.delta"}',
        '{"type":"a.delta","sequence_number":%d}',
        '{"response":{"tools":[{"sequence_number":7}]},"sequence_number":%d,"type":"a"}',
        '{"sequence_number":%d,"type":"a","response":{"metadata":{"sequence_number":7,"a":"b"}}}',
        '{"sequence_number":%d,"text":"a \\"b\\"","logprob":-Infinity}',
    ],
)
def test_only_an_events_own_number_is_replaced(form):
    keep_alive, given = ResponsesKeepAlive(), named("a", form % 0)

    sent = [keep_alive.edit(given), keep_alive.edit(given), keep_alive.edit(given + sse.KEEPALIVE + given)]

    first, second, third, fourth = (named("a", form % number) for number in range(4))
    assert sent == [first, second, third + sse.KEEPALIVE + fourth]


def test_a_response_is_opened_under_the_id_that_its_client_chose():
    keep_alive, body = ResponsesKeepAlive(), b'{"request_id": "mine"}'
    assert keep_alive.prepare(body, "other") == body
    assert json.loads(sse.data_of(keep_alive.next_event("m", b"")))["response"]["id"] == "mine"


def test_a_response_with_output_gets_an_empty_delta_for_its_open_item():
    keep_alive, delta = (
        ResponsesKeepAlive(),
        '{"delta":"%s","item_id":"i","logprobs":%s,"sequence_number":%d}',
    )
    sent = keep_alive.edit(named("a", delta % ("Hi", "[{}]", 0)))
    assert keep_alive.next_event("m", sent) == named("a", delta % ("", "[]", 1))
    assert not keep_alive.next_event("m", keep_alive.edit(named("b", '{"sequence_number":0}')))


def test_chunks_are_left_alone_unless_lifeline_wrote_the_first_and_none_follows_the_usage():
    keep_alive, identity = ChatKeepAlive(), {"id": "theirs", "created": 1, "model": "real"}
    first, usage = (named(None, json.dumps(identity | {"choices": each})) for each in ([{}], []))
    keep_alive.note_first_write(first + first)

    assert json.loads(sse.data_of(keep_alive.next_event("alias", first))).items() > identity.items()
    assert not keep_alive.edits
    assert not keep_alive.next_event("alias", first + usage)
