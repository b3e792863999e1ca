"""Reads a YAML file as text values, and remembers the line of each key."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml as pyyaml
from ruamel.yaml import error as ruamel

from proxy.config.problems import ConfigError, Location
from proxy.config.yaml_rules import RuleError, parse_yaml

MAX_BYTES = 1024 * 1024
_ADVICE = {
    "'\\t'": "YAML allows spaces here, not tabs",
    "'`'": "remove the backticks or the Markdown fence",
    "undefined alias": "undefined alias; quote a value that starts with *",
    "mapping values": "check the indentation, and quote a value in which a colon ends a word",
    "but found ':'": "check the indentation, and quote an IPv6 address",
    "for merging": "<< takes a mapping",
}


@dataclass(frozen=True, slots=True)
class YamlFile:
    path: Path
    values: dict[str, Any]

    def place_of(self, location: Location) -> str:
        """`path:line` of a key, or of the nearest key around it that the file spells out."""
        place = str(self.path)
        parent: Any = self.values
        with suppress(AttributeError, LookupError, TypeError):
            for part in location:
                place, parent = f"{self.path}:{parent.lc.key(part)[0] + 1}", parent[part]
        return place


def read_yaml(path: Path) -> YamlFile:
    """Raises ConfigError."""
    with yaml_errors(path):
        data = read_bytes(path)
        # Text copied from a web page is often indented with no-break spaces.
        text = data.decode(json.detect_encoding(data)).replace("\N{NO-BREAK SPACE}", " ")
        return YamlFile(path, parse_yaml(text))


def read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: larger than 1 MiB, so not a settings file")
    return data


@contextmanager
def yaml_errors(path: Path) -> Iterator[None]:
    """Turns what reading and parsing raise into ConfigError. It quotes no line, since one may hold a key."""
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None
    except RuleError as error:
        raise ConfigError(f"{path}:{error}") from None
    except (ruamel.MarkedYAMLError, pyyaml.MarkedYAMLError) as error:  # PyYAML reads vLLM's own file.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = str(error.problem)
        reason = next((advice for sign, advice in _ADVICE.items() if sign in problem), problem)
        raise ConfigError(f"{path}:{line}: not valid YAML: {reason}") from None
    except (ruamel.YAMLError, pyyaml.YAMLError):
        raise ConfigError(f"{path}: holds control characters; save the file as UTF-8 text") from None
    except (ValueError, OverflowError):
        raise ConfigError(f"{path}: not valid YAML: a \\U escape names no character") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply") from None
