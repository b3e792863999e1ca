"""`restart.fallbacks`: other flags or variables for an engine that keeps dying of one cause. No I/O."""

from collections.abc import Iterable
from pathlib import Path

from proxy.config import FallbackSettings
from proxy.engine.command_line import CommandLine


def with_fallbacks(
    command: CommandLine, fallbacks: Iterable[FallbackSettings], cwd: Path | None
) -> CommandLine:
    argv, env = command.argv, command.env
    for fallback in fallbacks:
        argv, env = [*_without(argv, fallback.remove_args), *fallback.args], env | fallback.env
    return CommandLine(argv, env, cwd)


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
