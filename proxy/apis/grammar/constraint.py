"""What a client asks its answer to fit, as grammars for llguidance."""

import re
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, Literal

import msgspec
from llguidance import LLMatcher, regex_to_lark
from msgspec import Struct

from proxy.apis.failures import MismatchError
from proxy.apis.grammar.ebnf import to_lark
from proxy.apis.grammar.patterns import literal
from proxy.apis.nesting import decode_shallow

# llguidance's own limits miss some cases. A long chain of references overflows its stack, which ends the
# process, and a long pattern or a long list of optional keys takes it minutes.
_LARGEST = 128 * 1024  # In bytes.
_DEEPEST = 400  # A level takes up to 4 KiB of stack, and a thread may have only 2 MiB.
_MOST_VALUES, _MOST_KEYS = 5000, 1000
_LONGEST_PATTERNS = 2048  # All of a constraint's together.
_LONGEST_EBNF = 16 * 1024
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_CHILDREN = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_EBNF = re.compile(r"^[ \t]*root\s*::=", re.MULTILINE)
# Ids mean the model's tokens, and ours are bytes. The directives can loosen the check.
_UNCHECKED = re.compile(r"<\[[\^*0-9]|x-guidance|%llguidance\s*\{\s*[^\s}]")


ConstraintKind = Literal["json", "regex", "choice", "grammar"]


class Constraint(Struct, frozen=True):
    kind: ConstraintKind
    value: Any  # A schema or its JSON, a pattern, a list of strings, or EBNF or Lark, as the client sent it.


def grammars(constraint: Constraint) -> list[str]:
    """The ways to read it, strictest first. Raises MismatchError."""
    try:
        value = constraint.value
        text = value.encode() if isinstance(value, str) else msgspec.json.encode(value)
        _limit(len(text), _LARGEST)
        if constraint.kind == "json":
            return _from_schema(text)
        return [LLMatcher.grammar_from_lark(_lark(constraint))]
    except (ValueError, TypeError, OverflowError, RecursionError, msgspec.MsgspecError):
        raise MismatchError("the constraint on the output cannot be read") from None


def _limit(size: int, most: int) -> None:
    if size > most:
        raise MismatchError("the constraint on the output is too large to check")


def _lark(constraint: Constraint) -> str:
    match constraint.kind, constraint.value:
        case "regex", str(pattern):
            _limit(len(pattern), _LONGEST_PATTERNS)
            return f"start: /{regex_to_lark(pattern, 'dws')}/"  # \d, \w and \s are ASCII, as in xgrammar.
        case "choice", [_, *_] as choices if all(isinstance(each, str) for each in choices):
            return f"start: /({'|'.join(map(literal, choices))})/"
        case "grammar", str(text) if _EBNF.search(text):
            _limit(len(text), _LONGEST_EBNF)
            _limit(text.count("::=") + text.count("("), _DEEPEST)
            return to_lark(text)
        case "grammar", str(text) if not _UNCHECKED.search(text):
            _limit(len(text), _LONGEST_PATTERNS)  # Lark's terminals are patterns.
            return text
    raise ValueError("not a constraint")


def _from_schema(text: bytes) -> list[str]:
    """xgrammar allows only the keys that a schema names, so a free model does not get to invent any."""
    schema = decode_shallow(text)
    if not isinstance(schema, dict):
        raise ValueError("not a schema")
    _limit_schema(schema)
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
        overrides={
            "coerce_one_of": True,  # xgrammar, too, reads oneOf as anyOf.
            "json_allowed_escapes": 'nrbtf\\"' + ("" if has_other_keys else "u"),
            "json_allow_general_unicode_escapes": not has_other_keys,
        },
    )


def _limit_schema(schema: dict[str, Any]) -> None:
    """Looks at every object, since a $ref can point anywhere."""
    values: list[tuple[Any, int]] = [(schema, 1)]
    for value, depth in values:
        if isinstance(value, dict):
            values += [(each, depth + 1) for each in value.values()]
        elif isinstance(value, list):
            values += [(each, depth) for each in value]
        _limit(len(values), _MOST_VALUES)
    objects = sorted((each for each in values if isinstance(each[0], dict)), key=itemgetter(1))

    def names(keyword: str) -> list[str]:
        return [name for each, _ in objects if isinstance(each.get(keyword), dict) for name in each[keyword]]

    patterns = [each["pattern"] for each, _ in objects if isinstance(each.get("pattern"), str)]
    _limit(sum(map(len, patterns + names("patternProperties"))), _LONGEST_PATTERNS)
    _limit(len(names("properties")), _MOST_KEYS)
    # At worst, one chain goes through every target. Below an id, the same $ref can have another target.
    has_ids = any(isinstance(each.get(key), str) for each, _ in objects[1:] for key in ("$id", "id"))
    links = {id(each) if has_ids else str(each["$ref"]): depth for each, depth in objects if "$ref" in each}
    _limit(sum(links.values()) + objects[-1][1], _DEEPEST)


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
