"""`restart.fallbacks`: other flags or variables for an engine that keeps dying of one cause. No I/O."""

from collections import Counter
from collections.abc import Iterable, Mapping

from proxy.config import FallbackSettings
from proxy.engine.command_line import CommandLine


class Fallbacks:
    def __init__(self, settings: Mapping[str, FallbackSettings]) -> None:
        self.in_force: tuple[str, ...] = ()
        self._settings = settings
        self._deaths: Counter[str] = Counter()
        self._proven: tuple[str, ...] = ()  # Those that the engine has served with.

    def count_death(self, cause: str) -> bool:
        """Whether that puts the cause's fallback in force. Each gets one chance."""
        if cause not in self._settings:
            return False
        self._deaths[cause] += 1
        is_due = self._deaths[cause] == self._settings[cause].after
        if is_due:
            self.in_force += (cause,)
        return is_due

    def note_serving(self) -> None:
        self._proven = self.in_force

    def withdraw_unproven(self) -> tuple[str, ...]:
        withdrawn, self.in_force = self.in_force[len(self._proven) :], self._proven
        return withdrawn


def apply_fallbacks(command: CommandLine, fallbacks: Iterable[FallbackSettings]) -> None:
    for fallback in fallbacks:
        command.argv = [*_without(command.argv, fallback.remove_args), *fallback.args]
        command.env |= fallback.env


def _without(argv: list[str], flags: list[str]) -> list[str]:
    """Drops each flag with its values. vLLM takes `_` for `-`."""
    unwanted = {flag.replace("_", "-") for flag in flags}
    kept, dropping = [], False
    for word in argv:
        if word.startswith("-") and not word[1:2].isdigit():
            dropping = word.partition("=")[0].replace("_", "-") in unwanted
        if not dropping:
            kept.append(word)
    return kept
