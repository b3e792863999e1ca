"""The file, the environment and flags."""

import codecs

import pytest

from proxy.config import Settings

FILE = "port: 9000\nhealth:\n  interval: 2s  # café\nbackends:\n  - gpu:8000\n"


def test_flags_beat_the_environment_which_beats_the_file(load, monkeypatch):
    monkeypatch.setenv("LIFELINE_PORT", "2")
    monkeypatch.setenv("LIFELINE_ADMIN_PORT", "12")
    monkeypatch.setenv("LIFELINE_HEALTH__STALL_AFTER", "2s")
    file = "host: file\nport: 1\nadmin_port: 11\nhealth: {stall_after: 1s, interval: 7s}"
    settings = load(file, flags={"port": 3, "admin_port": None, "host": None})
    assert (settings.host, settings.admin_port, settings.port) == ("file", 12, 3)
    assert (settings.health.stall_after, settings.health.interval) == (2, 7)


@pytest.mark.parametrize("value", ["a:1,b:2", "a:1, b:2", "a:1 b:2", '["a:1", {"url": "b:2"}]'])
def test_a_list_in_a_variable_replaces_the_files(load, monkeypatch, value):
    monkeypatch.setenv("LIFELINE_BACKENDS", value)
    assert [backend.url for backend in load(FILE).backends] == ["http://a:1", "http://b:2"]


def test_variables_of_a_kubernetes_service_and_empty_ones_are_ignored(load, monkeypatch):
    monkeypatch.setenv("LIFELINE_PORT", "tcp://10.0.0.1:8080")
    monkeypatch.setenv("LIFELINE_PORT_8080_TCP_PORT", "8080")
    monkeypatch.setenv("LIFELINE_SERVICE_HOST", "10.0.0.1")
    monkeypatch.setenv("LIFELINE_SERVICE_PORT", "8080")
    monkeypatch.setenv("LIFELINE_HOST", "")
    assert load("") == Settings()


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("LIFELINE_HEALTH_STALL_AFTER", "LIFELINE_HEALTH__STALL_AFTER"),
        ("LIFELINE_HEALTH__STAL_AFTER", "LIFELINE_HEALTH__STALL_AFTER"),
        ("LIFELINE_BACKEND", "LIFELINE_BACKENDS"),
        ("LIFELINE_BACKENDS__0__URL", "LIFELINE_BACKENDS"),
    ],
)
def test_a_misspelt_variable_is_named_with_the_right_one(refusal, monkeypatch, name, meant):
    monkeypatch.setenv(name, "1")
    assert refusal("") == f"{name}: unknown variable. The nearest valid one is {meant}"


def test_a_wrong_value_is_blamed_on_the_source_that_set_it(refusal, monkeypatch):
    monkeypatch.setenv("LIFELINE_HOLD__GRACE", "soon")
    lines = refusal("port: 1\nadmin_port: x\nhold: {grace: 1}", flags={"port": -1, "admin_port": None})
    sources = [line.split(": ")[0] for line in lines.splitlines()]
    assert sources == ["command line", "f.yaml:2", "LIFELINE_HOLD__GRACE"]


@pytest.mark.parametrize(
    "content",
    [
        FILE.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + FILE.encode(),
        FILE.encode("utf-16"),
        FILE.encode("utf-32"),
        FILE.replace("  ", "\N{NO-BREAK SPACE}" * 2),
        f"---\n{FILE}---\n",
        f"{FILE}hold:\nadmin_port:\nlog:\n  level:\n",
        '{"port": 9000, "health": {"interval": 2}, "backends": "gpu:8000"}',
        "x-fast: &fast {interval: 2s}\nport: 9000\nhealth: {<<: *fast}\nbackends: {url: 'gpu:8000', name: }",
    ],
    ids=["crlf", "bom", "utf-16", "utf-32", "no-break spaces", "markers", "empty keys", "json", "anchors"],
)
def test_the_same_file_saved_another_way_means_the_same(load, content):
    assert load(content).model_dump() == load(FILE).model_dump()
