"""The YAML of Lifeline's files: version 1.1, with every scalar as text and no key set twice."""

from itertools import chain, islice
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import RoundTripConstructor
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import Reader
from ruamel.yaml.scanner import Scanner

from proxy.config.problems import key_name

_MAX_VALUES, _MAX_DEPTH = 100_000, 20
_MAP, _MERGE, _NULL, _SEQ, _STR = (
    f"tag:yaml.org,2002:{name}" for name in ["map", "merge", "null", "seq", "str"]
)


class RuleError(Exception):
    """The message starts with the number of the line."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(f"{node.start_mark.line + 1}: {reason}")


def parse_yaml(text: str) -> Any:
    """A mapping. It and each collection in it give the lines of their keys in `lc`."""
    yaml = YAML(typ="safe", pure=True)
    yaml.version, yaml.Reader, yaml.Scanner, yaml.Constructor = (1, 1), _Reader, _Scanner, _TextConstructor
    yaml.composer.warn_double_anchors = False  # The warning would quote the line.
    documents = [node for node in yaml.compose_all(text) if node.tag != _NULL]
    if not documents:
        return {}
    root, *others = documents
    if others:
        raise RuleError(others[0], "a second YAML document starts here; keep one")
    if not isinstance(root, MappingNode):
        raise RuleError(root, "expected lines of `key: value`")
    _check_size(root)
    return yaml.constructor.construct_document(root)


def _check_size(root: Node) -> None:
    """Aliases can make a small file enormous, or endless."""
    level, depth = [root], 0
    while level:
        if len(level) > _MAX_VALUES or depth > _MAX_DEPTH:
            raise RuleError(level[-1], "nested too deeply, or too large once its aliases are expanded")
        level, depth = list(islice(chain.from_iterable(map(_values_in, level)), _MAX_VALUES + 1)), depth + 1


def _values_in(node: Node) -> list[Node]:
    if isinstance(node, MappingNode):
        return [value for _, value in node.value]
    return node.value if isinstance(node, SequenceNode) else []


class _TextConstructor(RoundTripConstructor):
    def construct_non_recursive_object(self, node: Node, tag: str | None = None) -> Any:
        """Scalars stay text, since YAML would turn `010`, `1:30` and `no` into 8, 90 and false."""
        if not isinstance(node, ScalarNode):
            kind = _MAP if isinstance(node, MappingNode) else _SEQ
            return super().construct_non_recursive_object(node, kind)
        if str(node.tag).startswith("!"):
            raise RuleError(node, "YAML tags are not supported; quote a value that starts with !")
        return None if node.tag == _NULL else node.value

    def flatten_mapping(self, node: MappingNode) -> Any:
        """`<<` may be repeated, as in Compose files. Every other key is text, even `NULL`."""
        own = []
        parents: list[Node] = []
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise RuleError(key, "a key must be plain text")
            if key.tag == _MERGE:
                parents += value.value if isinstance(value, SequenceNode) else [value]
            else:
                own.append((ScalarNode(_STR, key.value, key.start_mark), value))
        node.value = [*own, (ScalarNode(_MERGE, "<<"), SequenceNode(_SEQ, parents, node.start_mark))]
        return super().flatten_mapping(node)

    def check_mapping_key(self, node: Node, key_node: Node, mapping: Any, key: str, value: Any) -> bool:
        if key in mapping:  # ruamel's own message quotes both values, and one may be a secret.
            raise RuleError(key_node, f"{key_name(key)} is set twice")
        return True


class _Reader(Reader):
    forward = Reader.forward_1_1  # In YAML 1.1, U+2028 and the like end a line.


class _Scanner(Scanner):
    """A colon ends the key in `{allow:[/a]}`, `{name:}` and `*model: x`. ruamel would read on."""

    def scan_plain(self) -> Any:
        token = super().scan_plain()
        if self.flow_level and self.reader.peek(-1) == ":" and self.reader.peek() in ",[]{}":
            token.value = token.value[:-1].rstrip()
            self.reader.pointer -= 1
        return token

    def scan_anchor(self, kind: Any) -> Any:
        token = super().scan_anchor(kind)
        token.value, colon, rest = token.value.partition(":")
        self.reader.pointer -= len(colon + rest)
        return token

    def scan_yaml_directive_value(self, start_mark: Any) -> tuple[int, int]:
        """A `%YAML` line changes no rule."""
        super().scan_yaml_directive_value(start_mark)
        self.yaml_version = (1, 1)
        return (1, 1)
