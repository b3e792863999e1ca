"""The Lifeline under a soak: its settings file, its admin API and the engines that it runs."""

import sys
from dataclasses import dataclass

import yaml

from tests.harness.processes import SIMULATE, Proxy
from tests.harness.waiting import eventually
from tests.resume.asks import PARSERS

REPLICAS = ("replica-0", "replica-1", "replica-2")
ENGINE_FLAGS = (*PARSERS, "--token-delay", "0.01")
_SETTINGS = {
    "port": 0,
    "admin_port": 0,
    # Short, so that a minute holds several hangs. A busy machine is silent for less than `hung_after`.
    "health": {"interval": 0.25, "stall_after": 2, "hung_after": 8, "canary_interval": 2},
    "restart": {"backoff": 0.1, "max_backoff": 1, "stop_timeout": 0.5},
    "incidents": {"max_count": 20},
    "routing": {"warm_up": 2, "drain_timeout": 0.3},
}


@dataclass(frozen=True)
class Engine:
    """One life of a supervised engine."""

    name: str
    url: str
    pid: int


class Deployment:
    def __init__(self, stage):
        self.stage, self.http = stage, stage.http
        self.path = stage.directory / "soak.yaml"
        self.proxy = None
        self.patience = 120  # Enough for each replica to hang, and to wait its turn to be killed.

    async def start(self, module):
        self.write()
        self.proxy = self.stage.spawn(
            [sys.executable, "-X", "faulthandler", "-m", module, "serve", "-c", str(self.path)], Proxy
        )
        await self.proxy.await_listening()
        await eventually(self.is_complete, self.patience)

    def write(self, *more_backends, **sections):
        backends = [*map(supervised, REPLICAS), *more_backends]
        settings = _SETTINGS | {key: _SETTINGS.get(key, {}) | value for key, value in sections.items()}
        draft = self.path.with_suffix(".new")
        draft.write_text(yaml.safe_dump(settings | {"backends": backends}))
        draft.replace(self.path)

    async def order(self, path, **body):
        async with self.http.post(f"{self.proxy.admin_url}/admin/v1/{path}", json=body) as response:
            return response.status, await response.json() if response.status < 500 else await response.text()

    async def read(self, path):
        async with self.http.get(f"{self.proxy.admin_url}/admin/v1/{path}") as response:
            return await response.json()

    async def ready_engines(self):
        backends = (await self.read("status"))["backends"]
        ready = [each for each in backends if each["state"] == "ready" and each["name"] in REPLICAS]
        return [Engine(each["name"], each["url"], each["pid"]) for each in ready if each["pid"]]

    async def is_complete(self):
        return await self.proxy.states() == dict.fromkeys(REPLICAS, "ready")


def supervised(name):
    """Its workers outlive a SIGKILL, and one of them leaves the process group."""
    return {"name": name, "command": [*SIMULATE, *ENGINE_FLAGS, "--workers", "2", "--port", "{port}"]}
