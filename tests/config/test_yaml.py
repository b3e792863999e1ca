"""Stored files keep their meaning. Each expected value is what a reader on PyYAML's parser gave."""

import pytest
import yaml

from proxy.config import ConfigError
from proxy.config.yaml_file import read_yaml
from proxy.engine.config_file import read_vllm_file

WORDS = [
    "off",
    "yes",
    "No",
    "y",
    "010",
    "0o10",
    "0x1F",
    "1e3",
    "12e34",
    "1.10",
    "1_000",
    "1:30",
    ".inf",
    "2026-01-01",
    "2026-13-01",
    "=",
    "+_",
]
ANCHORS = "x-a: &a {p: a, q: a}\nx-b: &b {q: b, r: b}\n"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (path := tmp_path / "f.yaml").write_text(text)
        return read_yaml(path)

    return read


@pytest.mark.parametrize("word", WORDS)
def test_a_scalar_is_text_as_a_value_an_item_and_a_key(read, word):
    assert read(f"a: {word}\nb: [{word}]\n{word}: c").values == {"a": word, "b": [word], word: "c"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("k: [~, null, 'null', '']", [None, None, "null", ""]),
        ("k: {NULL: a, ~: b}", {"NULL": "a", "~": "b"}),
        ("k: [!!int 010, !!set {a}]", ["010", {"a": None}]),
        (
            "k: {allow:[/a], env:{A: b}, name:, key:}",
            {"allow": ["/a"], "env": {"A": "b"}} | dict.fromkeys(("name", "key")),
        ),
        ("k: [gpu:8000, http://gpu/v1]", ["gpu:8000", "http://gpu/v1"]),
        ("k: >\n  a\n  b\n", "a b\n"),
        ("x-m: &m qwen\nk:\n  *m: small", {"qwen": "small"}),
        ("a: b\N{LINE SEPARATOR}k: c", "c"),
        ("%YAML 1.0\n---\nk: no", "no"),
        ("%YAML 1.2\n---\nk: no", "no"),
        (ANCHORS + "k: {p: own, <<: *a}", {"p": "own", "q": "a"}),
        (ANCHORS + "k: {<<: [*b, *a]}", {"p": "a", "q": "b", "r": "b"}),
        (ANCHORS + "k:\n  <<: *a\n  <<: *b", {"p": "a", "q": "a", "r": "b"}),
        (ANCHORS + "x-c: &c {<<: *a, q: c}\nk: [{<<: *c}, *c]", [{"p": "a", "q": "c"}] * 2),
    ],
)
def test_what_a_form_means(read, text, expected):
    assert read(text).values["k"] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ANCHORS + "k:\n  <<: *a\n  key: hunter2\n  key: hunter2", ":6: key is set twice$"),
        ("k: {<<: text}", ":1: .*<< takes a mapping"),
        ("a: b\nk: !hunter2", ":2: YAML tags are not supported"),
        ("? [a]\n: b", ":1: a key must be plain text"),
        ("k: &k {<<: *k}", "nested too deeply"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)), "too large"),
    ],
    ids=["twice", "merge", "tag", "key", "endless", "enormous"],
)
def test_what_is_refused(read, text, message):
    with pytest.raises(ConfigError, match=message) as caught:
        read(text)
    assert "hunter2" not in str(caught.value)


def test_an_inherited_or_missing_key_has_the_line_of_its_parent(read):
    file = read(ANCHORS + "k:\n  - <<: *a\n    own: text")
    locations = [("k",), ("k", 0, "own"), ("k", 0, "own", 0), ("k", 0, "p"), ("k", 1)]
    assert [file.place_of(each).rpartition(":")[2] for each in locations] == ["3", "5", "5", "4", "3"]
    assert file.place_of(("other",)) == str(file.path)


@pytest.mark.parametrize("word", ["y", "010", "0o10", "1e3", "12e34", "1:30", "2026-01-01"])
def test_vllms_file_has_the_values_that_pyyaml_gives_vllm(tmp_path, word):
    (path := tmp_path / "vllm.yaml").write_text(f"api-key: {word}")
    assert read_vllm_file(path).words == ["--api-key", str(yaml.safe_load(word))]
