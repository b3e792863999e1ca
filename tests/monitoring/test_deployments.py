"""The compose files and the systemd unit: read by their own tools, then run as written on simulated engines.

No Docker engine and no systemd runs them. The test plays that part, with their paths moved to its own folder.
"""

import asyncio
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import psutil
import pytest

from proxy.config import Settings
from tests.harness.processes import LIFELINE, SIMULATE, Proxy, Simulator, unused_port
from tests.harness.streams import CHAT, hear
from tests.resume.asks import USAGE, chat

ROOT = Path(__file__).parents[2]
UNIT = ROOT / "config/systemd/lifeline.service"
MODEL = "Qwen/Qwen3-8B"
STORY = chat(model=MODEL, max_tokens=40, ignore_eos=True) | USAGE
LONGEST_STOP = Settings().shutdown.drain_timeout + Settings().restart.stop_timeout
FREE_PORTS = {"LIFELINE_PORT": "0", "LIFELINE_ADMIN_PORT": "0", "LIFELINE_HOST": "127.0.0.1"}


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def programs(tmp_path):
    """A folder with a `vllm` that is the simulated engine."""
    folder = tmp_path / "opt/vllm/bin"
    simulate = f'exec {shlex.join(SIMULATE)} --token-delay 0.03 --served-model-name "$model" "$@"'
    write_program(folder / "vllm", f'test "$1" = serve || exit 2\nmodel=$2\nshift 2\n{simulate}')
    return folder


def services_of(name):
    command = ["docker-compose", "-f", ROOT / f"config/compose/{name}.yaml", "config", "--format", "json"]
    result = subprocess.run(
        command, capture_output=True, text=True, env={"PATH": os.environ["PATH"]}, check=True
    )
    assert not result.stderr
    services = json.loads(result.stdout)["services"]
    assert (Path(services["lifeline"]["build"]["context"]) / "Dockerfile").is_file()
    return services


def seconds(duration):
    return sum(int(number) * {"m": 60, "s": 1}[unit] for number, unit in re.findall(r"(\d+)([ms])", duration))


async def assert_whole_despite(stage, proxy, interruption):
    async def interrupt(events):
        if events == 5:
            await interruption()

    heard = await hear(stage.http, proxy, CHAT, STORY, on_event=interrupt)
    assert (heard.error, heard.tokens) == (None, 40)


async def assert_survives_a_crash_and_drains(stage, proxy):
    async def kill_the_engines():
        for pid in [await proxy.engine_pid(name) for name in await proxy.states()]:
            os.kill(pid, signal.SIGKILL)

    async def stop():
        proxy.process.send_signal(signal.SIGTERM)

    await assert_whole_despite(stage, proxy, kill_the_engines)
    await proxy.await_state("ready")
    tree = psutil.Process(proxy.pid).children(recursive=True)
    await assert_whole_despite(stage, proxy, stop)
    assert await proxy.await_exit() == 0
    assert not psutil.wait_procs(tree, 10)[1]


async def test_compose_holds_a_stream_while_docker_restarts_the_engine(stage, programs, tmp_path):
    services = services_of("compose")
    service, port = services.pop("lifeline"), str(unused_port())
    assert set(service["depends_on"]) == set(services)
    assert service["ports"][0]["target"] == Settings().port
    assert seconds(service["stop_grace_period"]) > Settings().shutdown.drain_timeout
    gpus = [
        each["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] for each in services.values()
    ]
    assert gpus == [["0"], ["1"]]

    engine = services["gpu-0"]
    [alias] = engine["networks"]["default"]["aliases"]
    [mount] = (volume for volume in service["volumes"] if volume["type"] == "bind")
    settings = (Path(mount["source"]) / "lifeline.yaml").read_text()
    (tmp_path / "lifeline.yaml").write_text(settings.replace(f"{alias}:8000", f"localhost:{port}"))
    moved = {"8000": port, "0.0.0.0": "127.0.0.1", "vllm": str(programs / "vllm")}
    engine_command = [moved.get(word, word) for word in (*engine["entrypoint"], *engine["command"])]
    container = stage.spawn(engine_command)
    command = [word.replace(mount["target"], str(tmp_path)) for word in service["command"]]
    proxy = stage.spawn([*LIFELINE, *command], Proxy, env=FREE_PORTS)
    await proxy.await_listening()
    await proxy.await_features(1)

    async def die_and_restart():
        await Simulator(f"http://127.0.0.1:{port}", stage.http).fault("die")
        assert await container.await_exit() == 0
        assert engine["restart"] == "unless-stopped"
        stage.spawn([*engine_command, "--startup-delay", str(Settings().hold.grace + 1)])

    await assert_whole_despite(stage, proxy, die_and_restart)


async def test_the_supervised_compose_service(stage, programs):
    service = services_of("supervised")["lifeline"]
    assert seconds(service["stop_grace_period"]) > LONGEST_STOP
    command = service["command"]
    assert command[-2:] == ["--port", str(service["ports"][0]["target"])]
    env = FREE_PORTS | {"PATH": f"{programs}:{os.environ['PATH']}"}
    proxy = stage.spawn([*LIFELINE, *command[:-1], str(unused_port())], Proxy, env=env)
    await proxy.await_listening()
    await proxy.await_features(1)
    [check] = re.findall(r"^HEALTHCHECK .*\n +CMD (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    check = [sys.executable, *json.loads(check)[2:], str(proxy.pid)]
    assert await stage.spawn(check).await_exit() == 0
    await assert_survives_a_crash_and_drains(stage, proxy)


@pytest.fixture
def unit(tmp_path, programs):
    """Its keys and their values, once systemd has found nothing to say about it."""
    write_program(tmp_path / "opt/lifeline/bin/lifeline", f'exec {sys.executable} -m proxy "$@"')
    text = re.sub(r"/opt/|/etc/", lambda found: f"{tmp_path}{found[0]}", UNIT.read_text())
    (tmp_path / UNIT.name).write_text(text)
    result = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / UNIT.name], capture_output=True, check=True
    )
    assert UNIT.name.encode() not in result.stdout + result.stderr
    keys = defaultdict(list)
    for key, value in re.findall(r"^(\w+)=(.*)$", text, re.MULTILINE):
        keys[key].append(value.replace("%S", f"{tmp_path}/var/lib").replace("%C", f"{tmp_path}/var/cache"))
    return keys


async def test_the_unit_starts_reloads_upgrades_and_stops(stage, unit, tmp_path):
    assert (unit["KillMode"], unit["OOMPolicy"]) == (["mixed"], ["continue"])
    assert int(unit["TimeoutStopSec"][0]) > LONGEST_STOP
    env = dict(word.split("=", 1) for line in unit["Environment"] for word in line.split()) | FREE_PORTS
    env["PYTHONPATH"] = str(ROOT)
    state, settings = (
        tmp_path / "var/lib" / unit["StateDirectory"][0],
        tmp_path / "etc/lifeline/lifeline.yaml",
    )
    for folder in state, settings.parent:
        folder.mkdir(parents=True)
    example = (ROOT / "config/supervised.yaml").read_text()
    settings.write_text(example)

    def start():
        return stage.spawn(shlex.split(unit["ExecStart"][0]), Proxy, env=env, cwd=unit["WorkingDirectory"][0])

    async def reload():
        for line in unit["ExecReload"]:
            if await stage.spawn(shlex.split(line.replace("$MAINPID", str(proxy.pid))), env=env).await_exit():
                return False
        return True

    proxy = start()
    await proxy.await_listening()
    await proxy.await_features(2)
    assert await reload()
    await proxy.logged("reloaded")

    async def upgrade():
        """As docs/deployment.md says: from a shell that has none of the unit's environment."""
        command = [str(tmp_path / "opt/lifeline/bin/lifeline"), "upgrade", "--admin-url", proxy.admin_url]
        assert await stage.spawn(command).await_exit(60) == 0

    control, engines = proxy.control, [await proxy.engine_pid(name) for name in await proxy.states()]
    await assert_whole_despite(stage, proxy, upgrade)
    assert proxy.control != control
    assert [await proxy.engine_pid(name) for name in await proxy.states()] == engines

    settings.write_text(f"{example}\nprot: 1\n")
    assert not await reload()
    assert [str(await start().await_exit())] == unit["RestartPreventExitStatus"]

    await assert_survives_a_crash_and_drains(stage, proxy)
    assert len(await asyncio.to_thread(os.listdir, state / "incidents")) == 2
