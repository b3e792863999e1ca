"""The file that `vllm serve --config` names, read as vLLM reads it: with PyYAML, and only as UTF-8."""

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from proxy.config import ConfigError
from proxy.config.problems import key_name
from proxy.config.yaml_file import read_bytes, yaml_errors


@dataclass(frozen=True, slots=True)
class VllmFile:
    words: list[str] = field(default_factory=list)  # The arguments that it stands for.
    error: str | None = None  # Why vLLM would not start with it.
    warnings: list[str] = field(default_factory=list)


def read_vllm_file(path: Path) -> VllmFile:
    """Never raises. A missing file is no error, since the engine may see other files than Lifeline does."""
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for some paths.
        return VllmFile()
    try:
        values, keys = _parse(path)
    except ConfigError as error:
        return VllmFile(error=str(error))
    repeated = [key_name(key) for key, count in Counter(keys).items() if count > 1]
    return VllmFile(
        [word for key, value in values.items() for word in _as_words(key, value)],
        warnings=[f"{path}: {key} is set more than once, and vLLM takes the last" for key in repeated],
    )


def _parse(path: Path) -> tuple[dict[Any, Any], list[str]]:
    if path.suffix not in (".yaml", ".yml"):
        raise ConfigError(f"{path}: vLLM reads only a file whose name ends in .yaml or .yml")
    with yaml_errors(path):
        text = read_bytes(path).decode()
        root = yaml.compose(text, yaml.SafeLoader)
        try:
            values = yaml.safe_load(text)
        except (ValueError, LookupError, AttributeError):  # As for the date 2026-13-01.
            raise ConfigError(f"{path}: a value is not the date or number that it looks like") from None
    if root is None or not isinstance(values, dict):
        raise ConfigError(f"{path}: expected lines of `key: value`")
    return values, [str(key.value) for key, _ in root.value]


def _as_words(key: object, value: object) -> list[str]:
    if value is False or value == []:
        return []
    items = [] if value is True else value if isinstance(value, list) else [value]
    # Lifeline reads no nested value, and aliases can make one enormous.
    return [f"--{key}", *("{}" if isinstance(item, dict | list | tuple) else str(item) for item in items)]
