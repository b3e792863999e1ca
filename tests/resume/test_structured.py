"""Sampled structured output is valid as a whole, or ends in an error. The simulated model always strays."""

import json
import re

import jsonschema
import pytest

from tests.harness.streams import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.resume.asks import PARSERS, SAMPLED, USAGE, chat, completion, message, response, without

SCHEMA = {
    "type": "object",
    "properties": {
        "sky": {"enum": ["blue", "grey"]},
        "winds": {"type": "array", "items": {"type": "integer", "maximum": 12}, "maxItems": 2},
    },
    "required": ["sky", "winds"],
}
FORMAT = {"type": "json_schema", "name": "weather", "schema": SCHEMA}
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": FORMAT}}
PATTERN = r"[a-c]{3}-\d\d (yes|no)"


@pytest.mark.parametrize("flags", [(), (*PARSERS, "--ignore-prompt-ids")], ids=["plain", "reasoning"])
async def test_json_fits_its_schema_in_every_api(rig, flags):
    await rig.start(*flags)
    for heard in await rig.cut_everywhere(CHAT, chat(max_tokens=200, **SAMPLED, **AS_JSON, **USAGE), 36):
        assert (heard.error, heard.ends, heard.parts[0, "finish"]) == (None, 1, "stop None")
        jsonschema.validate(json.loads(heard.text), SCHEMA)
    for path, body in (
        (MESSAGES, message(output_config={"format": FORMAT})),
        (RESPONSES, response(text={"format": FORMAT})),
    ):
        heard = await rig.cut(path, body, 26 if flags else 8)
        assert (heard.error, len(rig.legs[heard.case]) > 2) == (None, True)
        jsonschema.validate(json.loads(list(heard.parts.values())[-1]), SCHEMA)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": PATTERN}, PATTERN),
        ({"choice": ["north by east", "north by west"]}, "north by (ea|we)st"),
        ({"grammar": 'root ::= "(" root ")" | "[" [0-9] [0-9] "]"'}, r"(\(*)\[\d\d\]\)*"),
    ],
)
async def test_other_constraints_hold_and_the_ids_spell_the_text(rig, stage, constraint, pattern):
    await rig.start()
    body = completion(structured_outputs=constraint, max_tokens=200, return_token_ids=True, **SAMPLED)
    for heard in await rig.cut_everywhere(COMPLETIONS, body, 10):
        assert re.fullmatch(pattern, heard.text), heard
        assert heard.text.count("(") == heard.text.count(")")
        async with stage.http.post(f"{rig.engine.url}/detokenize", json={"tokens": heard.ids[0]}) as reply:
            assert (await reply.json())["prompt"].removesuffix("<|im_end|>") == heard.text
    assert (await rig.resumes())["tokens"] > 2


async def test_an_engine_that_ignores_the_steering_gets_an_error_and_no_clean_end(rig):
    await rig.start()
    rig.edit(edit_request=lambda body, leg: without(body, "structured_outputs"))
    heard = await rig.cut(CHAT, chat(max_tokens=200, **SAMPLED, **AS_JSON), 4)
    assert (heard.ends, heard.parts[0, "finish"]) == (0, "")
    assert "incomplete" in heard.error["message"]
    assert '{"sky": "'.startswith(heard.text[:9])


async def test_a_constraint_that_cannot_be_checked_is_not_continued(rig):
    await rig.start()
    unchecked = FORMAT | {"schema": SCHEMA | {"not": {"required": ["rain"]}}}
    body = chat(max_tokens=200, response_format={"type": "json_schema", "json_schema": unchecked}, **SAMPLED)
    heard = await rig.cut(CHAT, body, 4)
    assert (heard.ends, len(rig.legs[heard.case])) == (0, 1)
    assert "x-lifeline-resume: hold" in heard.error["message"]
    assert (await rig.cut(CHAT, body, 4, mode="hold")).error is None


async def test_a_constraint_does_not_start_over_after_text_that_a_stop_string_kept_back(rig):
    await rig.start()
    fields = {"structured_outputs": {"choice": ["north by east"]}, "stop": ["never said"], "logprobs": 0}
    for heard in await rig.cut_everywhere(COMPLETIONS, completion(n=2, **fields, **SAMPLED), 26):
        assert [heard.parts[choice, "content"] for choice in (0, 1)] == ["north by east"] * 2, heard
