"""Rewrites an EBNF grammar as Lark.

llguidance's own converter makes lexemes of whole rules. Its lexer is greedy, so it then refuses texts that
the engine wrote. Here each lexeme is one character, which keeps the language as it is.
"""

import re

from proxy.apis.grammar.patterns import literal

_TOKEN = re.compile(
    r"""(?P<space>\s+|\#.*)
      | (?P<name>[\w.-]+)(?P<defines>\s*::=)?
      | "(?P<text>(?:[^"\\\n]|\\.)*)"
      | \[(?P<negated>\^?)(?P<members>(?:[^\]\\\n]|\\.)*)\]
      | (?P<operator>[()|*+?]|\{[0-9, ]+\})""",
    re.VERBOSE,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.")
_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))


def to_lark(ebnf: str) -> str:
    """Raises ValueError."""
    names, parts, at = {"root": "start"}, [], 0
    while at < len(ebnf):
        token = _TOKEN.match(ebnf, at)
        if token is None:
            raise ValueError("not EBNF")
        at = token.end()
        if token["name"]:
            name = names.setdefault(token["name"], f"r{len(names)}")
            parts.append(f"\n{name}:" if token["defines"] else name)
        elif token["text"] is not None:
            lexemes = " ".join(f"/{_character(each)}/" for each in _CHARACTER.findall(token["text"]))
            parts.append(f"({lexemes})" if lexemes else '""')
        elif token["members"] is not None:
            members = (
                each if each == "-" else _character(each) for each in _CHARACTER.findall(token["members"])
            )
            parts.append(f"/[{token['negated']}{''.join(members)}]/")
        elif token["operator"]:
            parts.append(token["operator"])
    return " ".join(parts)


def _character(written: str) -> str:
    if len(written) > 2:
        return literal(chr(int(written[2:], 16)))
    return literal(_ESCAPES.get(written[1], written[1]) if len(written) == 2 else written)
