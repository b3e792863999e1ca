"""Follows an answer through the client's constraint."""

from msgspec import Struct

from proxy.apis.failures import MismatchError
from proxy.apis.grammar.constraint import Constraint, grammars
from proxy.apis.grammar.matcher import Matcher
from proxy.apis.grammar.patterns import literal
from proxy.apis.grammar.steering import Steering


class Step(Struct, frozen=True):
    valid: str  # The longest beginning of the refused text that fits.
    regex: str | None  # For `structured_outputs.regex`. None if the answer is whole and ends here.


class Checker:
    """Making one can take a while, so do that in a thread.

    `accept` and `next_step` raise MismatchError too, if the constraint is too much work or has a dead end.
    """

    def __init__(self, constraint: Constraint, delivered: str) -> None:
        self._is_json = constraint.kind == "json"
        failure = MismatchError("the delivered text does not fit the constraint on the output")
        for grammar in grammars(constraint):
            try:
                self._matcher, self._has_begun = Matcher(grammar), False
            except MismatchError as error:
                failure = error
                continue
            if self.accept(delivered):
                return
        raise failure

    def accept(self, text: str) -> bool:
        """Takes all of the text, or none of it."""
        _, data = self._split(text)
        taken = self._matcher.take(data)
        if taken < len(data):
            self._matcher.give_back(taken)
            return False
        self._has_begun |= bool(data)
        return True

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_complete

    def next_step(self, refused: str) -> Step:
        """What to ask of the engine in place of `refused`, which has not been accepted."""
        padding, data = self._split(refused)
        taken = self._matcher.take(data)
        self._matcher.give_back(taken)
        fitting = data[:taken].decode(
            errors="ignore"
        )  # Without the first bytes of a character that does not.
        with self._matcher.after(fitting.encode()):
            ways = Steering(self._matcher, is_json=self._is_json).ways_on()
        valid = padding + fitting
        return Step(valid, literal(valid) + ways or None)

    def _split(self, text: str) -> tuple[str, bytes]:
        """JSON may come after white space, as it does after reasoning, but llguidance allows none there."""
        rest = text.lstrip(" \t\r\n") if self._is_json and not self._has_begun else text
        return text[: len(text) - len(rest)], rest.encode(errors="surrogatepass")
