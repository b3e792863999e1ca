"""Plays the kubelet for one pod: runs the commands, probes and hooks of its spec as local processes.

Volumes become directories, and ports 8000 and 8080 free ones. Probe periods, back-offs and the grace period
of a liveness kill are divided by `haste`. There are no namespaces, so a container is a process group.
"""

import asyncio
import os
import re
import shlex
import signal
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

import aiohttp
import yaml

from tests.harness.forks import through_stand_in
from tests.harness.processes import LIFELINE, SIMULATE, Proxy, Simulator, unused_port
from tests.harness.waiting import eventually

PATCH = Path(__file__).parents[2] / "config/kubernetes/sidecar-patch.yaml"
QUICK = {"health": {"interval": 0.1, "stall_after": 0.5, "hung_after": 1.5}, "restart": {"backoff": 0.05}}
_IN_THE_POD = re.compile(r"(?<![\w/])(?:/etc|/var/lib)?/lifeline\b|\b(?:8000|8080)\b|\b0\.0\.0\.0\b")


def patched_pod():
    spec = yaml.safe_load(PATCH.read_text())["spec"]["template"]["spec"]
    spec["containers"][0]["args"] = ["simulated", "--port", "8000"]
    return spec


class Kubelet:
    def __init__(self, stage, spec, settings_file="", haste=20):
        self.stage, self.spec, self.haste = stage, spec, haste
        self.root = stage.directory / f"pod-{os.urandom(4).hex()}"
        self.volume = self.root / "lifeline"
        self.ports = {"8000": unused_port(), "8080": unused_port()}
        self.url = f"http://127.0.0.1:{self.ports['8080']}"
        self.simulator = Simulator(f"http://127.0.0.1:{self.ports['8000']}", stage.http)
        self.sidecar = self.engine = self._keeper = None
        self.exit_codes, self.kills, self.passed_probes = [], 0, 0
        self.may_start, self.obeys_probes = asyncio.Event(), True
        self.may_start.set()
        self._starts_once = False
        self._container, self._env = spec["containers"][0], {}
        for path in ("lifeline", "etc/lifeline", "var/lib/lifeline", "bin"):
            (self.root / path).mkdir(parents=True)
        (self.root / "etc/lifeline/settings.yaml").write_text(self._localise(settings_file))
        self.install("python3", [sys.executable, "-S"])  # Quicker, and without Lifeline's packages.
        self.install("lifeline", LIFELINE)
        self.use_simulator()

    def install(self, name, argv, skip=0):
        """Puts a program in the engine's image. It drops its first `skip` arguments."""
        (self.root / "bin" / name).write_text(f'#!/bin/sh\nshift {skip}\nexec {shlex.join(argv)} "$@"\n')
        (self.root / "bin" / name).chmod(0o755)

    def use_simulator(self, *flags):
        """From the next start, `vllm serve MODEL` is the simulated engine."""
        argv = [*SIMULATE, "--token-delay", "0.005", *map(str, flags)]
        self.install("vllm", through_stand_in(argv, 0.3), skip=2)

    def allow_one_start(self):
        """With back-offs this short, a further container would replace the log before the sidecar read it."""
        self._starts_once = True
        self.may_start.set()

    async def start(self, ready=True, **settings):
        """Keywords are sections of Lifeline's settings, and are given as variables."""
        self._env = {"LIFELINE_ADMIN_PORT": "0"} | {
            f"LIFELINE_{section}__{key}".upper(): str(value)
            for section in QUICK | settings
            for key, value in (QUICK.get(section, {}) | settings.get(section, {})).items()
        }
        if "initContainers" in self.spec:
            await self.start_sidecar()
        self._keeper = asyncio.create_task(self._keep_engine())
        if ready:
            await eventually(self.is_ready, 600 / self.haste)
        return self

    async def start_sidecar(self):
        [container] = self.spec["initContainers"]
        argv = [*LIFELINE, *map(self._localise, container["args"])]
        env, settings_file = self._environment(container), self.root / "etc/lifeline/settings.yaml"
        assert f":{self.ports['8000']}" in env.get("LIFELINE_SIDECAR__ENGINE", settings_file.read_text())
        self.sidecar = self.stage.spawn(argv, Proxy, env=env, fork=True)
        await self.sidecar.await_listening()
        assert await self.passes(container["startupProbe"])

    async def is_ready(self):
        containers = (*self.spec.get("initContainers", ()), self._container)
        return all([await self.passes(c["readinessProbe"]) for c in containers if "readinessProbe" in c])

    async def passes(self, probe):
        if get := probe.get("httpGet"):
            with suppress(aiohttp.ClientError):
                url = f"http://127.0.0.1:{self.ports[str(get['port'])]}{get['path']}"
                async with self.stage.http.get(url, headers={"Connection": "close"}) as response:
                    return response.status < 400
            return False
        env = os.environ | self._environment(self._container)
        argv = map(self._localise, probe["exec"]["command"])
        process = await asyncio.create_subprocess_exec(*argv, env=env, stderr=asyncio.subprocess.DEVNULL)
        try:
            return await process.wait() == 0
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()

    async def outlives_probes(self, number=8):
        engine, goal = self.engine, self.passed_probes + number
        await eventually(lambda: self.passed_probes >= goal or self.engine is not engine)
        return self.engine is engine

    async def delete(self):
        """A native sidecar gets its SIGTERM once the engine has gone."""
        await self.close()
        await self.stop_engine(self.spec["terminationGracePeriodSeconds"])
        if self.sidecar:
            self.sidecar.process.terminate()
            await self.sidecar.await_exit()

    async def stop_engine(self, grace):
        engine = self.engine
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                if engine.process.poll() is None:
                    assert await self.passes(self._container["lifecycle"]["preStop"])
                engine.process.terminate()
                await engine.await_exit(grace + 1)
        engine.kill()

    async def close(self):
        if self._keeper:
            self._keeper.cancel()
            with suppress(asyncio.CancelledError):
                await self._keeper

    async def _keep_engine(self):
        container = self._container
        for restarts in count():
            await self.may_start.wait()
            if self._starts_once:
                self._starts_once = False
                self.may_start.clear()
            argv = [self._localise(word) for word in (*container["command"], *container["args"])]
            self.engine = engine = self.stage.spawn(argv, env=self._environment(container))
            for probe in (container["startupProbe"], container["livenessProbe"]):
                if await self._has_failed(probe, until_passed=probe is container["startupProbe"]):
                    self.kills += 1
                    await self.stop_engine(probe["terminationGracePeriodSeconds"] / self.haste)
            with suppress(ProcessLookupError):
                os.killpg(engine.pid, signal.SIGKILL)  # What the end of a container leaves none of.
            self.exit_codes.append(engine.process.returncode)
            await asyncio.sleep(min(restarts, 1) * 10 / self.haste)

    async def _has_failed(self, probe, until_passed):
        failures = 0
        await asyncio.sleep(probe.get("initialDelaySeconds", 0) / self.haste)
        while self.engine.process.poll() is None:
            if await self.passes(probe):
                failures, self.passed_probes = 0, self.passed_probes + 1
                if until_passed:
                    break
            elif (failures := failures + 1) >= probe["failureThreshold"] and self.obeys_probes:
                return True
            await asyncio.sleep(probe["periodSeconds"] / self.haste)
        return False

    def _environment(self, container):
        given = {each["name"]: self._localise(each.get("value", "")) for each in container.get("env", ())}
        return given | self._env | {"PATH": f"{self.root / 'bin'}:{os.environ['PATH']}"}

    def _localise(self, text):
        # The kubelet would expand these, and this one does not.
        assert "$(" not in text
        assert "$$" not in text
        places = self.ports | {"0.0.0.0": "127.0.0.1"}
        return _IN_THE_POD.sub(lambda found: str(places.get(found[0], f"{self.root}{found[0]}")), text)
