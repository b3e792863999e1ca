"""What one control leaves for the next, without the processes."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import pytest

from proxy.config import Live, Settings
from proxy.config.credentials import load_credentials
from proxy.control.handover import SavedEntry
from proxy.control.reloading import Reading
from proxy.control.settings_in_force import restore_settings, save_settings
from proxy.link import packets
from proxy.link.root import Root
from proxy.policy.reconcile import list_entries
from tests.harness.local_store import LocalStore

URL = "http://127.0.0.1:8000"


@pytest.mark.parametrize(
    "backend",
    [
        URL,
        "dns+http://engines.example:8000",
        {"command": "vllm serve 'a b' --port {port}", "env": {"A": 1}, "cwd": ".", "name": "own"},
        {"url": URL, "driver": {"command": "systemctl restart vllm", "timeout": "5m"}, "logs": "/var/log/v"},
        {"url": URL, "driver": {"docker": "/vllm"}, "logs": {"command": "journalctl -f"}},
        {"url": URL, "driver": {"webhook": f"{URL}/hush", "headers": {"Authorization": "hush"}}},
    ],
)
def test_a_saved_entry_needs_no_restart_to_match_its_settings(backend):
    named = Settings(backends=[backend]).named_backends()
    [entry] = list_entries(named, {each.dns: [URL] for each in named.values()})
    packed = msgspec.msgpack.encode(SavedEntry.of(entry, 0, "sesame"))
    assert msgspec.msgpack.decode(packed, type=SavedEntry).read().is_like(entry)


def test_the_settings_in_force_outlast_upgrades_that_reload_and_then_fail():
    store = LocalStore()

    def control(generation, alias):
        store.generation = generation
        settings = Settings(backends=[URL], routing={"aliases": {alias: "model"}})
        return SimpleNamespace(root=store, live=Live(settings, load_credentials(settings)))

    save_settings(control(1, "reloaded"), Reading({}))
    for generation in (2, 3):
        new = control(generation, "new")
        assert restore_settings(new) is None
        save_settings(new, Reading({}))

        restore_settings(old := control(1, "at the start"))
        assert list(old.live.settings.routing.aliases) == ["reloaded"]
    for name in list(store.descriptors):
        store.forget(name)


def test_a_burst_of_descriptors_reaches_the_top_process_whole():
    def read_all(top):
        names = []
        while received := packets.receive(top):
            names.append(received[0].get("keep"))
            for descriptor in received[1]:
                os.close(descriptor)
        return list(filter(None, names))

    top, own = packets.pair()
    facts = "row", "number", "generation", "is_first", "instance", "started_at", "table_version", "ports"
    packets.send(top, {"begin": dict.fromkeys(facts)})
    with top, ThreadPoolExecutor() as pool:
        with own:
            root = Root(own)
            own.setblocking(False)
            while packets.send(own, {}):
                pass
            heard, names = pool.submit(read_all, top), [f"keeper-{n}" for n in range(2000)]
            for name in names:
                root.keep(name, 0)
        assert heard.result() == names
