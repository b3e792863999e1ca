"""The ways to go on with an answer other than by prompt ids for chat, and the constraints on the rest."""

import json
import re

import pytest

from tests.sim.harness import CHAT, COMPLETIONS, PARSERS, STORY, chat, wait_until
from tests.sim.test_resume import TOOLS, calls_of, continued, detokenize, resume, stream

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
PICTURE = "data:image/png;base64,AAAA"
AS_CHAT = [
    {"role": "system", "content": "Be brief."},
    {
        "role": "user",
        "content": [{"type": "text", "text": "Where?"}, {"type": "image_url", "image_url": {"url": PICTURE}}],
    },
    {
        "role": "assistant",
        "reasoning": "Hm.",
        "content": "Checking.",
        "tool_calls": [
            {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"at":1}'}},
            {"id": "b", "type": "function", "function": {"name": "clock", "arguments": "{}"}},
        ],
    },
    {"role": "tool", "tool_call_id": "a", "content": "Sunny."},
    {"role": "tool", "tool_call_id": "b", "content": "Noon."},
    {"role": "user", "content": "And?"},
]
AS_BLOCKS = [
    {
        "role": "user",
        "content": [
            {"type": "text", "text": "Where?"},
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
        ],
    },
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": "x"},
            {"type": "text", "text": "Checking."},
            {"type": "tool_use", "id": "a", "name": "weather", "input": {"at": 1}},
            {"type": "tool_use", "id": "b", "name": "clock", "input": {}},
        ],
    },
    {
        "role": "user",
        "content": [
            {"type": "tool_result", "tool_use_id": "a", "content": "Sunny."},
            {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": "Noon."}]},
            {"type": "text", "text": "And?"},
        ],
    },
]
AS_ITEMS = [
    {
        "role": "user",
        "content": [{"type": "input_text", "text": "Where?"}, {"type": "input_image", "image_url": PICTURE}],
    },
    {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Checking."}]},
    {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"at": 1}'},
    {"type": "function_call", "call_id": "b", "name": "clock", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": "Sunny."},
    {"type": "function_call_output", "call_id": "b", "output": "Noon."},
    {"role": "user", "content": "And?"},
]


def tokenize(sim, **fields):
    return sim.post("/tokenize", {"add_special_tokens": False, **fields}).json()["tokens"]


def complete(sim, prompt, **fields):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 300, **fields}
    return sim.post(COMPLETIONS, body).json()["choices"][0]


def test_the_defaults_of_0_36_ignore_prompt_ids_and_store_nothing(start):
    sim = start("--ignore-prompt-ids", "--no-store")
    unbroken = stream(sim)
    assert resume(sim, unbroken, 5).token_ids() == unbroken.token_ids()[:-5]
    assert sim.get(f"{RESPONSES}/{sim.post(RESPONSES, {'input': 'Hi'}).json()['id']}").status == 404
    assert sim.post(RESPONSES, {"input": "Hi", "background": True}).status == 400


def test_reasoning_goes_on_through_completions_and_calls_through_a_continued_message(shared):
    sim = shared(*PARSERS)
    unbroken = stream(sim, tools=TOOLS)
    tokens, thought = unbroken.token_ids(), unbroken.text("reasoning")
    prompt, [end] = tokenize(sim, messages=STORY, tools=TOOLS) + tokens[:3], tokenize(sim, prompt="</think>")
    rest = complete(sim, prompt, stop_token_ids=[end])
    assert (detokenize(sim, tokens[1:3]) + rest["text"], rest["stop_reason"]) == (thought, end)
    assert complete(sim, prompt, return_token_ids=True)["token_ids"] == tokens[3:]

    word = detokenize(sim, [tokens[tokens.index(end) + 1]])
    after = stream(sim, tools=TOOLS, **continued(f"<think>{thought}</think>{word}"))
    assert (word + after.text(), calls_of(after)) == (unbroken.text(), [(0, "weather"), (1, "clock")])


@pytest.mark.parametrize("thinks", [True, False])
def test_every_api_renders_a_conversation_as_tokenize_does(shared, thinks):
    sim = shared(*PARSERS)
    prompt = tokenize(sim, messages=AS_CHAT, tools=TOOLS, chat_template_kwargs={"enable_thinking": thinks})
    common = {"temperature": 0, "tools": [tool["function"] for tool in TOOLS]}
    thinking, effort = ("adaptive", "low") if thinks else ("disabled", "none")
    unbroken = stream(sim, messages=AS_CHAT, tools=TOOLS, tool_choice="none", reasoning_effort=effort)
    blocks = {"system": "Be brief.", "messages": AS_BLOCKS, "max_tokens": 300, "thinking": {"type": thinking}}
    message = sim.post(MESSAGES, common | blocks).json()
    items = {"instructions": "Be brief.", "input": AS_ITEMS, "reasoning": {"effort": effort}}
    response = sim.post(RESPONSES, common | items).json()

    assert unbroken.events()[0]["prompt_token_ids"] == prompt
    assert message["usage"]["input_tokens"] == response["usage"]["input_tokens"] == len(prompt)
    assert message["content"][-1]["text"] == response["output"][-1]["content"][0]["text"] == unbroken.text()


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        ({"regex": r'", "é(?:xy|[0-9])[\s\S]*'}, r'", "é(xy|[0-9])[\s\S]{40,}\.'),
        ({"regex": r'"\}(?:,|\])'}, r'"\}[,\]]'),
        ({"regex": r"[a-c]+"}, r"[a-c]+"),
        ({"choice": ["yes", "no"]}, "yes|no"),
        ({"grammar": 'root ::= "(" [0-9] ")"'}, r"\(\d\)"),
    ],
)
def test_a_constraint_is_met_and_the_model_is_free_within_it(sim, constraint, expected):
    for choice in sim.post(CHAT, chat(structured_outputs=constraint, temperature=1, n=8)).json()["choices"]:
        assert re.fullmatch(expected, choice["message"]["content"])
        assert choice["finish_reason"] == "stop"


def test_a_constraint_waits_for_the_end_of_reasoning_even_in_a_completion(shared):
    sim, wanted = shared(*PARSERS), {"structured_outputs": {"regex": "ab"}}
    assert complete(sim, "Once", **wanted)["text"] != "ab"
    assert complete(sim, "Once</think>", **wanted)["text"] == stream(sim, **wanted).text() == "ab"
    assert sim.post(CHAT, chat(structured_outputs={"regex": "a("})).status == 400


def test_messages_follows_its_output_format(sim):
    wanted = {"format": {"type": "json_schema", "schema": {"properties": {"day": {"const": 1}}}}}
    message = sim.post(MESSAGES, {"messages": STORY[1:], "max_tokens": 99, "output_config": wanted}).json()
    assert json.loads(message["content"][0]["text"]) == {"day": 1}


def test_a_forced_stop_token_stores_a_response_that_adds_no_turn(sim):
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hello."}]}
    sim.post(RESPONSES, {"input": "Replaced.", "request_id": "resp_kept"})
    silent = {"logit_bias": {"100": 100}, "stop_token_ids": [100], "max_output_tokens": 1}
    kept = {"request_id": "resp_kept", "metadata": {"a": "b"}, "background": True}
    sim.post(RESPONSES, {"input": [*STORY, said], **silent, **kept})
    wait_until(lambda: sim.get(f"{RESPONSES}/resp_kept").json()["status"] == "completed")
    stored = sim.get(f"{RESPONSES}/resp_kept").json()
    assert (stored["output"], stored["metadata"]) == ([], {"a": "b"})

    later = {"input": "More.", "previous_response_id": "resp_kept", "max_output_tokens": 10**6}
    response = sim.post(RESPONSES, later).json()
    turns = [STORY[1], {"role": "assistant", "content": "Hello."}, {"role": "user", "content": "More."}]
    assert response["usage"]["input_tokens"] == len(tokenize(sim, messages=turns))
    assert response["max_output_tokens"] == 10**6 - response["usage"]["input_tokens"]
