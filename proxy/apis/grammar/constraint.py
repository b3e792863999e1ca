"""What a client asks its answer to fit, as grammars for llguidance."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from llguidance import LLMatcher, regex_to_lark
from msgspec import Struct

from proxy.apis.failures import MismatchError
from proxy.apis.grammar.ebnf import to_lark
from proxy.apis.grammar.patterns import literal
from proxy.apis.nesting import decode_shallow

LARGEST = 128 * 1024  # In bytes.
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_CHILDREN = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_EBNF = re.compile(r"^[ \t]*root\s*::=", re.MULTILINE)
_TOKEN_IDS = re.compile(r"<\[[\^*0-9]")  # These mean the model's tokens, and ours are bytes.


class Constraint(Struct, frozen=True):
    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any  # A schema or its JSON, a pattern, a list of strings, or EBNF or Lark, as the client sent it.


def grammars(constraint: Constraint) -> list[str]:
    """The ways to read it, strictest first. Raises MismatchError."""
    try:
        value = constraint.value
        text = value.encode() if isinstance(value, str) else msgspec.json.encode(value)
        if len(text) > LARGEST:
            raise MismatchError("the constraint on the output is too large to check")
        if constraint.kind == "json":
            return _from_schema(text)
        return [LLMatcher.grammar_from_lark(_lark(constraint))]
    except (ValueError, TypeError, OverflowError, RecursionError, msgspec.MsgspecError):
        raise MismatchError("the constraint on the output cannot be read") from None


def _lark(constraint: Constraint) -> str:
    match constraint.kind, constraint.value:
        case "regex", str(pattern):
            return f"start: /{regex_to_lark(pattern, 'dws')}/"  # \d, \w and \s are ASCII, as in xgrammar.
        case "choice", [_, *_] as choices if all(isinstance(each, str) for each in choices):
            return f"start: /({'|'.join(map(literal, choices))})/"
        case "grammar", str(text) if _EBNF.search(text):
            return to_lark(text)
        case "grammar", str(text) if not _TOKEN_IDS.search(text):
            return text
    raise ValueError("not a constraint")


def _from_schema(text: bytes) -> list[str]:
    """xgrammar allows only the keys that a schema names, so a free model does not get to invent any."""
    schema = decode_shallow(text)
    if not isinstance(schema, dict):
        raise ValueError("not a schema")
    schema.pop("x-guidance", None)  # Options for llguidance, some of which loosen the check.
    as_it_is = _json_grammar(schema)
    parts = list(_subschemas(schema))
    # The branches of an allOf would forbid each other's keys.
    if any(isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1 for part in parts):
        return [as_it_is]
    for part in parts:
        if part.get("properties") or part.get("patternProperties"):
            part.setdefault("additionalProperties", False)
    return list(dict.fromkeys([_json_grammar(schema), as_it_is]))


def _json_grammar(schema: dict[str, Any]) -> str:
    # Where other keys are allowed, "\u0061" would pass for one of them, and give "a" any value.
    has_other_keys = any(
        part.get("patternProperties")
        or (part.get("properties") and part.get("additionalProperties") is not False)
        for part in _subschemas(schema)
    )
    return LLMatcher.grammar_from_json_schema(
        msgspec.json.encode(schema).decode(),
        # xgrammar, too, reads oneOf as anyOf.
        overrides={"coerce_one_of": True, "json_allow_general_unicode_escapes": not has_other_keys},
    )


def _subschemas(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    waiting: list[Any] = [schema]
    while waiting:
        part = waiting.pop()
        if isinstance(part, list):
            waiting += part
        elif isinstance(part, dict):
            yield part
            waiting += [part[key] for key in _CHILDREN if key in part]
            waiting += [list(part[key].values()) for key in _MAPS if isinstance(part.get(key), dict)]
