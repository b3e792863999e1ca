"""llguidance's matcher over bytes, with a bound on the processor time that it takes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from proxy.apis.failures import MismatchError

# A call holds the GIL and cannot be interrupted, so text goes in small pieces.
_PIECE = 16
# Seconds of processor time. Each byte earns some, and no more than the reserve can be saved up.
_RESERVE, _PER_BYTE = 0.25, 100e-6


class Matcher:
    """Every method raises MismatchError once the grammar has proved to be too much work."""

    def __init__(self, grammar: str) -> None:
        limits = LLParserLimits(max_lexer_states=50_000, max_grammar_size=100_000, verbose_errors=False)
        self._matcher = LLMatcher(LLTokenizer("byte", slices=[]), grammar, log_level=0, limits=limits)
        self._credit = _RESERVE
        if self._matcher.is_error():
            raise MismatchError("the constraint on the output cannot be compiled")

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

    def take(self, data: bytes) -> int:
        """Takes as many bytes as fit, and says how many."""
        taken = 0
        while taken < len(data):
            piece, started = data[taken : taken + _PIECE], time.thread_time()
            count = self._matcher.try_consume_tokens(list(piece))
            self._charge(started, count)
            taken += count
            if count < len(piece):
                break
        return taken

    def give_back(self, count: int) -> None:
        if count:
            self._matcher.rollback(count)

    @contextmanager
    def after(self, data: bytes) -> Iterator[None]:
        """Looks ahead, past bytes that fit."""
        taken = self.take(data)
        try:
            yield
        finally:
            self.give_back(taken)

    def next_bytes(self) -> bytes:
        if self._matcher.is_stopped():
            return b""
        started = time.thread_time()
        mask = self._matcher.compute_logit_bias()
        self._charge(started, 0)
        return bytes(byte for byte in range(0xF5) if mask[byte])  # UTF-8 has no higher ones.

    def _charge(self, started: float, count: int) -> None:
        self._credit = min(_RESERVE, self._credit + count * _PER_BYTE - (time.thread_time() - started))
        if self._credit < 0 or self._matcher.is_error():
            raise MismatchError("the constraint on the output takes too much work to check")
