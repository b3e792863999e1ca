"""Keeps the model's tokens inside a regular expression, a choice or a grammar, with llguidance's masks."""

import functools
from types import SimpleNamespace
from typing import TYPE_CHECKING, Literal

from proxy.sim.text import tokenizer
from proxy.sim.text.tokenizer import EOS, PIECES

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Guide:
    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy())

    def correct(self, wanted: int, draw: int, *, may_end: bool) -> int:
        """The token that the model wanted if that is allowed, else one that is."""
        allowed = [token for token, bias in enumerate(self._matcher.compute_logit_bias()) if bias]
        others = [token for token in allowed if token != EOS]
        if wanted in allowed:
            token = wanted
        elif not others or (may_end and EOS in allowed):
            token = EOS
        else:
            plain = [token for token in others if PIECES[token].isascii() and PIECES[token] >= b" "] or others
            token = plain[(draw >> 24) % len(plain)]
        self._matcher.consume_token(token)
        return token


def compile_guide(kind: Literal["regex", "choice", "grammar"], text: str) -> Guide:
    """Raises ValueError for a constraint that does not compile."""
    import llguidance  # Few engines ever need it, and hundreds are started in a run of the tests.

    matcher = llguidance.LLMatcher(_vocabulary(), llguidance.grammar_from(kind, text), log_level=0)
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return Guide(matcher)


@functools.cache
def _vocabulary() -> "LLTokenizer":
    import llguidance

    class Vocabulary(SimpleNamespace):
        def __call__(self, text: str) -> list[int]:
            return tokenizer.encode(text)

    vocabulary = Vocabulary(
        tokens=PIECES, eos_token_id=EOS, bos_token_id=tokenizer.BOS, special_token_ids=tokenizer.SPECIAL
    )
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), slices=[])
