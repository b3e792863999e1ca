"""A wrong file gets its line, key, reason and nearest valid key: never a traceback or a secret."""

from contextlib import suppress

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from proxy.config import ConfigError, Settings, load_settings
from proxy.config.problems import valid_keys
from proxy.control.supervise.preflight import check_backends


@pytest.mark.parametrize(
    ("content", "place", "nearest"),
    [
        ("health:\n  stal_after: 1s", "f.yaml:2: health.stal_after", "health.stall_after"),
        ("stall_after: 1s", "f.yaml:1: stall_after", "health.stall_after"),
        ("hold:\n  max_body: 1", "f.yaml:2: hold.max_body", "limits.max_body"),
        ("Admin-Port: 1", "f.yaml:1: Admin-Port", "admin_port"),
        ("port: 1\nhelth:", "f.yaml:2: helth", "health"),
        ("backends:\n- a:1\n- url: b:1\n  nme: x", "f.yaml:4: backends[1].nme", "backends.name"),
        ("backends:\n- url: b\n  port: 1", "f.yaml:3: backends[0].port", "backends.url"),
    ],
)
def test_an_unknown_key(refusal, content, place, nearest):
    assert refusal(content).startswith(f"{place}: unknown key. The nearest valid key is {nearest}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port: abc", "f.yaml:1: port: 'abc' is not a whole number"),
        ("health: 5", "f.yaml:1: health: expected indented lines"),
        ("health.interval: 1", "Write it as `interval:`, indented under `health:`"),
        ("hold:\n  forever: 1", "Valid here: timeout, grace"),
        ("health: {stall_after: 5m}", "hung_after (120s) must not be less than stall_after (300s)"),
        ("port: 1\nadmin_port: 1", "port and admin_port are both 1"),
        ("port: 1\nport: 2", "f.yaml:2: port is set twice"),
        ("backends: [a:1, 'http://a:1/v1']", "http://a:1 is listed twice"),
        ("backends: [{name: a}]", "needs a url or a command"),
        ("backends: [{url: 'a:1', env: {A: b}}]", "only to a backend with a command"),
        ("backends: [{url: 'a:1', name: é}]", "ASCII"),
        ("health: {api_key: '${KEY}'}", "is not expanded"),
        ("routes: {allow: [/a/../b]}", "is not a route"),
        ("health:\n\tinterval: 1", "f.yaml:2: not valid YAML: YAML allows spaces here, not tabs"),
        ("```yaml\nport: 1\n```", "Markdown fence"),
        ("backends:\n- [::1]:8000", "quote an IPv6 address"),
        ("- port", "expected lines of `key: value`"),
        ("port: 1\n---\nport: 2", "f.yaml:3: a second YAML document"),
        ('host: "\\UFFFFFFFF"', "names no character"),
        (b"port: 1\n# caf\xe9", "f.yaml:2: not UTF-8"),
        ("x-a: &a [*a]", "nested too deeply"),
        pytest.param("port: " + "[" * 2000, "nested too deeply", id="brackets"),
        pytest.param("#" * 2**21, "larger than 1 MiB", id="huge"),
    ],
)
def test_a_wrong_file(refusal, content, message):
    assert message in refusal(content)


def test_every_problem_is_listed_at_once(refusal):
    assert len(refusal("prot: 1\nhealth: {hung_after: x}\nlog: {level: loud}").splitlines()) == 3


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        load_settings(tmp_path / "missing.yaml")
    with pytest.raises(ConfigError, match="Is a directory"):
        load_settings(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        "health:\n  api_key: [hunter2]",
        "health:\n  api_key:hunter2",
        "health: {api_key:hunter2}",
        "health:\n  api_key: *hunter2",
        "health:\n  api_key: 'hunter2",
        "health:\n  interval: 1\n    api_key hunter2",
        "backends: ['http://me:hunter2@gpu:8000']",
        "backends: [{command: x, env: [HF_TOKEN=hunter2]}]",
        "backends: [{command: x, env: {HF_TOKEN=hunter2}}]",
        "backends: [{command: [vllm serve --api-key hunter2]}]",
    ],
)
def test_a_slip_near_a_secret_does_not_print_it(refusal, content):
    assert "hunter2" not in refusal(content)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.text("0.:/[]{}$~'\\ -sa"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=300, suppress_health_check=list(HealthCheck))
@given(key=st.sampled_from(list(valid_keys(Settings))), value=VALUES)
def test_no_value_of_any_key_crashes(load, key, value):
    for name in reversed(key):
        value = {name: value}
    with suppress(ConfigError):
        check_backends(load(yaml.safe_dump(value)))
