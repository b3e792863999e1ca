"""The checker for structured output, as plain functions."""

import datetime
import enum
import json
import random
import re
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from proxy.apis.failures import MismatchError
from proxy.apis.grammar import Checker, Constraint, Step


class Colour(enum.StrEnum):
    RED = "red"
    ROSE = "rosé"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    tag: str = Field(pattern=r"^[A-Z]\d$")


class Owner(BaseModel):
    name: str = Field(max_length=4, description="Their name")
    colour: Colour
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(max_length=2)
    born: datetime.date | None = None


OWNER = Constraint("json", Owner.model_json_schema())
OBJECT = Constraint("json", {"type": "object"})
NAMED = {"type": "object", "properties": {"a": {"type": "integer"}}}
SUMS = """
# A rule can go on in the next line.
root ::= word word "!"
    | sum
word ::= [a-c\\u00e9]+
sum  ::= [0-9]{1,2} ("+" sum | "")
"""


def allows(step, text):
    return re.fullmatch(step.regex, text) is not None


def is_whole(constraint, text):
    checker = Checker(constraint, "")
    return checker.accept(text) and checker.is_complete


def is_owner(text):
    return jsonschema.Draft202012Validator(OWNER.value).is_valid(json.loads(text))


def matches(pattern):
    return re.compile(pattern, re.ASCII).fullmatch


def write(pattern, rng):
    """A random text that a step's regex matches, with nothing for its free end."""

    def walk(nodes):
        for kind, value in nodes:
            match kind.name:
                case "LITERAL":
                    yield chr(value)
                case "RANGE":
                    yield chr(rng.randint(*value))
                case "IN":
                    yield from walk([rng.choice(value)])
                case "BRANCH":
                    yield from walk(rng.choice(value[1]))
                case "SUBPATTERN":
                    yield from walk(value[3])
                case "MAX_REPEAT" if value[1] == 1 and rng.random() < 0.5:
                    yield from walk(value[2])

    return "".join(walk(re._parser.parse(pattern)))


NOISE = ["", "", '"', '"', "}", "]", ",", " ", "\n", "a", "é", "中", "😀", "7", "\\", "\x00", '":', "null"]
PATTERN = r"(\d{2}[-/.\]^]){1,2}[é-ü中😀]\w?\s[^a\n]"
CHOICES = ["yes", "yes, but", "né", "a|b", 'say "\\n"\n']


@pytest.mark.parametrize(
    ("constraint", "is_valid"),
    [
        (OWNER, is_owner),
        (Constraint("regex", PATTERN), matches(PATTERN)),
        (Constraint("choice", CHOICES), CHOICES.__contains__),
        (Constraint("grammar", SUMS), matches(r"[a-cé]{2,}!|\d\d?(\+\d\d?)*")),
        (Constraint("grammar", 'start: "<" N ("," N)* ">"\nN: /[0-9]/'), matches(r"<\d(,\d)*>")),
    ],
    ids=["json", "regex", "choice", "ebnf", "lark"],
)
def test_a_model_that_writes_noise_is_steered_to_a_valid_answer(constraint, is_valid):
    rng = random.Random(1)
    for _ in range(5):
        delivered, forced, reached = "", "", 0
        for _ in range(100):
            checker = Checker(constraint, delivered)
            assert checker.accept(forced)
            delivered += forced
            while (event := "".join(rng.choices(NOISE, k=2))) and checker.accept(event):
                delivered += event
            assert not checker.is_complete or is_valid(delivered)
            step = checker.next_step(event)
            forced = write(step.regex or "", rng)
            assert event.startswith(step.valid)
            assert forced.startswith(step.valid)
            if not forced:
                break
            assert len(delivered + forced) > reached
            reached = len(delivered + forced)
        assert checker.is_complete
        assert is_valid(delivered)


def test_every_cut_of_a_valid_answer_goes_on():
    text = '\n\n{ "name": "\\u00e9\\n😀",\n "colour": "rosé", "pets": [{"kind": "dog", "tag": "A1"}]}'
    for cut in range(len(text)):
        checker = Checker(OWNER, text[:cut])
        assert not checker.is_complete
        assert checker.accept(text[cut:])
        assert checker.is_complete


def test_a_key_and_an_enums_value_come_whole():
    step = Checker(OWNER, '{"name": "Al"').next_step(', "age')
    assert step.valid == ', "'
    assert allows(step, ', "colour": "rosé", "pets": []}')
    assert not allows(step, ', "colour": "rust"')
    assert not allows(step, ', "cost')


def test_the_valid_beginning_ends_between_characters():
    assert Checker(Constraint("choice", ["aé"]), "").next_step("aè") == Step("a", "aé")


def test_padding_is_not_offered_but_a_space_in_a_string_is():
    assert not allows(Checker(OBJECT, '{"a": 1').next_step("x"), " }")
    step = Checker(OBJECT, '{"a": "b').next_step("\n")
    assert all(allows(step, text) for text in (" c", "中", '"}', "\\n"))
    assert not allows(step, "\n")


def test_a_number_that_the_model_wanted_to_end_gets_no_more_digits():
    step = Checker(OBJECT, '{"a": 1.5').next_step("]")
    assert [allows(step, text) for text in ("}", ',"b"', "0")] == [True, True, False]


def test_the_last_of_many_ways_comes_whole_too():
    step = Checker(Constraint("regex", "(ant|bee|cow){9}"), "").next_step("x")
    assert allows(step, "cow" * 9)
    assert not allows(step, "cat" + "cow" * 8)


def test_whole_json_ends():
    assert Checker(OBJECT, "{}").next_step("\nThat") == Step("", None)
    assert Checker(Constraint("json", {"type": "integer"}), "1").next_step(" cat") == Step("", None)
    step = Checker(OBJECT, "{").next_step("}\n")
    assert allows(step, "}")
    assert not allows(step, "}\n")


def test_a_pattern_that_may_end_or_go_on_leaves_that_to_the_model():
    step = Checker(Constraint("regex", "a(,a)*"), "a").next_step(" and")
    assert [allows(step, text) for text in ("", ",a", " and")] == [True, True, False]


def test_keys_are_not_invented_unless_the_schema_or_the_engine_allowed_it():
    assert not Checker(Constraint("json", NAMED), '{"a": 1').accept(', "b"')
    assert Checker(Constraint("json", json.dumps(NAMED)), '{"a": 1, "b": 2').accept(', "c"')
    assert is_whole(Constraint("json", NAMED | {"additionalProperties": True}), '{"b": 2}')
    assert is_whole(Constraint("json", NAMED | {"required": ["b"]}), '{"b": 2}')
    assert is_whole(Constraint("json", {"allOf": [NAMED, {"properties": {"b": {}}}]}), '{"a": 1, "b": 2}')
    assert is_whole(Constraint("json", {"const": NAMED}), json.dumps(NAMED))
    assert "additionalProperties" not in NAMED


@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        (Constraint("json", NAMED | {"additionalProperties": True}), '{"\\u0061": "x"}'),
        (Constraint("json", {"type": "array", "x-guidance": {"item_separator": ";"}}), "[1;2]"),
        (Constraint("regex", r"\d"), "٣"),
        (Constraint("regex", "."), "\ud800"),
        (Constraint("choice", ["a"]), " a"),
    ],
)
def test_what_the_constraint_forbids_is_refused(constraint, text):
    assert not is_whole(constraint, text)


def test_delivered_text_that_does_not_fit_is_a_mismatch():
    with pytest.raises(MismatchError, match="does not fit"):
        Checker(OWNER, '{"name": 1')


def chain(length):
    links = {str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


@pytest.mark.parametrize(
    ("kind", "value", "reason"),
    [
        ("json", chain(1000), "too large"),
        ("json", {"properties": dict.fromkeys(map(str, range(4000)), True)}, "too large"),
        ("json", {"oneOf": [True] * 20_000}, "too large"),
        ("json", {"pattern": "a?" * 5000}, "too large"),
        ("json", '{"items":' * 5000 + "{}" + "}" * 5000, "cannot be read"),
        ("json", "{", "cannot be read"),
        ("json", {"properties": 1, "allOf": 2, "$ref": []}, "cannot be compiled"),
        (
            "json",
            {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
            "cannot be compiled",
        ),
        ("regex", "a?" * 5000, "too large"),
        ("regex", "(" * 1000 + ")" * 1000, "cannot be compiled"),
        ("regex", "(?=a)a", "cannot be compiled"),
        ("choice", ["a" * 200_000], "too large"),
        ("choice", [1], "cannot be read"),
        (
            "grammar",
            "root ::= r0\n" + "".join(f"r{n} ::= ((((r{n + 1}))))\n" for n in range(600)),
            "too large",
        ),
        ("grammar", "start: R0\n" + "".join(f"R{n}: R{n + 1}\n" for n in range(5000)), "too large"),
        ("grammar", "start: <[65]>", "cannot be read"),
        ("grammar", 'root ::= "a', "cannot be read"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_what_cannot_be_checked_is_refused_in_silence(kind, value, reason, capfd):
    with pytest.raises(MismatchError, match=reason):
        Checker(Constraint(kind, value), "")
    assert capfd.readouterr() == ("", "")


def test_a_grammar_that_gets_slower_with_each_character_is_given_up():
    with pytest.raises(MismatchError, match="too much work"):
        Checker(Constraint("grammar", 'root ::= root root | "a"'), "a" * 100_000)
