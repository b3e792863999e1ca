"""What the simulator does not know of the Messages API, as vLLM's source has it."""

import json

import pytest

from proxy.apis import sse
from proxy.apis.codec import LegContext
from proxy.apis.events import Delta, Kind
from proxy.apis.http import Request
from proxy.apis.messages.request import MessagesRequest
from proxy.apis.messages.translator import MessagesTranslator
from proxy.apis.parsed_request import AddedFields
from tests.resume.asks import message
from tests.resume.token_relay import CURRENT


def as_chats(*turns, **fields):
    body = message(**fields)
    body["messages"] += turns
    return MessagesRequest(Request("POST", b"/v1/messages", b"", json.dumps(body).encode())).sources()


def test_a_search_for_tools_is_put_as_each_release_puts_it():
    found = [{"type": "text", "text": "Found."}, {"type": "tool_reference", "tool_name": "clock"}]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [*found, {"type": "document"}]}
    chats = as_chats({"role": "user", "content": [result]})
    reference = {"type": "tool_reference", "name": "clock"}
    assert [[turn["content"] for turn in chat.read("messages")[2:]] for chat in chats] == [
        [[reference, found[0]]],
        ["Found.", [reference]],
    ]
    assert "kv_transfer_params" in chats[0].prompt_from_ids([1], "", CURRENT, is_reasoning=False).changes


def test_system_messages_add_and_remove_tools():
    a, b, c, d = ({"name": name, "input_schema": {}, "defer_loading": True} for name in "abcd")
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "b"}},
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "b"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": d}},
    ]
    [chat] = as_chats({"role": "system", "content": changes}, tools=[a, b, c])
    functions = [tool["function"] for tool in chat.read("tools")]
    assert {each["name"]: "defer_loading" in each for each in functions} == {"b": False, "c": True, "d": True}


def test_thinking_only_between_tools_turns_it_off():
    assert as_chats(thinking={"type": "between_tools"})[0].read("reasoning_effort") == "none"


@pytest.mark.parametrize(("arguments", "reason"), [("{}", "tool_use"), ("{", "stop_sequence")])
def test_a_stop_string_gives_way_to_a_call_that_is_whole(arguments, reason):
    notes = {"block": None, "blocks": 0, "usage": {}}
    translator = MessagesTranslator(LegContext(as_chats()[0], CURRENT, AddedFields(), notes, True, True))
    call = {(Kind.CALL_NAME, 0): "clock", (Kind.CALL_ARGUMENTS, 0): arguments}
    translator.write(Delta(call, finish="tool_calls", stop_string="END", call_ids={0: "c1"}))
    stop = json.loads(sse.data_of(sse.split_events(translator.end(None))[-2]))["delta"]
    assert stop == {"stop_reason": reason, "stop_sequence": None if reason == "tool_use" else "END"}
