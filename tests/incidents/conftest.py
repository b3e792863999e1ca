import json
from contextlib import asynccontextmanager

import pytest

from proxy.config import Settings
from proxy.control.incidents.recorder import IncidentRecorder
from proxy.diagnose.catalogue import load_catalogue
from proxy.policy.state import State
from proxy.runtime.logs import Logs
from tests.harness.fleets import managed_fleet

KEY = "SECRET-probe-key"


class Scene:
    """An incident recorder and one ready backend, with no engine behind it."""

    def __init__(self, state_dir, http, **incidents):
        settings = Settings(state_dir=state_dir, incidents=incidents)
        self.directory = state_dir / "incidents"
        self.fleet, self.logs = managed_fleet(), Logs(settings.log, [KEY])
        self.recorder = IncidentRecorder(settings, load_catalogue(), self.fleet, self.logs, http)
        self.backend = self.fleet.add("gpu-0", "", supervised=True)
        self.tracker = self.recorder.track(self.backend)
        self.backend.change_state(State.READY, "/health answers")

    def log(self, *lines):
        for line in lines:
            self.tracker.saw_line(line)

    def crash(self, error):
        self.log(
            "ERROR 03-01 03:15:02 [core.py:1512] EngineCore encountered a fatal error.",
            "ERROR 03-01 03:15:02 [core.py:1512] Traceback (most recent call last):",
            'ERROR 03-01 03:15:02 [core.py:1512]   File "model.py", line 1, in forward',
            f"ERROR 03-01 03:15:02 [core.py:1512] {error}",
        )

    def move(self, *states, reason="a test", hung=False):
        for state in states:
            self.backend.change_state(State(state), reason, hung=hung)

    async def saved(self):
        await self.recorder.archive.flush()
        return self.on_disk()

    def on_disk(self):
        return [json.loads(path.read_bytes()) for path in sorted(self.directory.glob("*.json"))]


@pytest.fixture
def open_scene(tmp_path, http, monkeypatch):
    monkeypatch.setattr("proxy.control.incidents.archive.FLUSH_TIMEOUT", 30)  # The disk may be busy.
    monkeypatch.setattr("proxy.control.incidents.tracker.SETTLE_AFTER", 60)

    @asynccontextmanager
    async def opened(state_dir=tmp_path / "state", **incidents):
        scene = Scene(state_dir, http, **incidents)
        async with scene.recorder.running():
            yield scene
        scene.logs.sink.close()

    return opened


@pytest.fixture
async def scene(open_scene):
    async with open_scene() as scene:
        yield scene
