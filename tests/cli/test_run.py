"""`lifeline run`, and engines from a file."""

import os
import shlex
import sys

import psutil
import pytest

from tests.harness.processes import LIFELINE, SIMULATE, Proxy
from tests.harness.waiting import eventually
from tests.supervise.support import ENGINE, chat, living, script, unused_port

FREE_PORTS = ["--port", "0", "--admin-port", "0"]


@pytest.fixture
def with_vllm(tmp_path):
    """An environment whose `vllm serve MODEL -tp N` is the simulated engine."""
    script(tmp_path / "vllm", f'echo "$* on $CUDA_VISIBLE_DEVICES"\nshift 4\nexec {ENGINE} "$@"')
    return {"PATH": f"{tmp_path}:{os.environ['PATH']}", "LIFELINE_HEALTH__CANARY_INTERVAL": "0.1"}


async def test_it_is_a_prefix_to_a_vllm_serve_line(stage, with_vllm):
    port = unused_port()
    line = shlex.split(f"vllm serve m -tp 2 --host 127.0.0.1 --port {port} --api-key engine-key")
    argv = [*LIFELINE, "run", "--admin-port", "0", "--replicas", "2", "--", *line]
    proxy = stage.spawn(argv, Proxy, env=with_vllm | {"CUDA_VISIBLE_DEVICES": "4,5,6,7"})
    await proxy.await_listening()
    await proxy.await_state("ready")
    assert proxy.url == f"http://127.0.0.1:{port}"

    for name, gpus in (("replica-0", "4,5"), ("replica-1", "6,7")):
        private = (await proxy.simulator(name)).url.removeprefix("http://127.0.0.1:")
        assert private != str(port)
        expected = f"serve m -tp 2 --api-key [removed] --host 127.0.0.1 --port {private} on {gpus}"
        assert (await proxy.logged("engine output", backend=name))[0]["line"] == expected
    # No client has come yet, so these tokens are for a probe that had the key.
    await eventually(lambda: proxy.metric("vllm:generation_tokens_total"))
    assert (await chat(proxy))[0] == 401
    assert (await chat(proxy, headers={"Authorization": "Bearer engine-key"}))[0] == 200
    assert "engine-key" not in await proxy.log_text()


async def test_each_engine_in_a_file_has_its_own_command_environment_and_directory(stage, tmp_path):
    script(tmp_path / "engine", f'echo "$WHO $SHARED $(pwd -P)"\nexec {ENGINE} --port $PORT')
    outside = await stage.simulator()
    backends = [
        {"name": "a", "command": "./engine", "cwd": str(tmp_path), "env": {"WHO": "a", "PORT": "{port}"}},
        {"name": "b", "command": [*SIMULATE, "--served-model-name", "b{replica}"], "env": {"SHARED": "own"}},
        {"name": "outside", "url": outside.url},
    ]
    proxy = await stage.lifeline("serve", backends=backends, env={"SHARED": "inherited"})
    assert await proxy.states() == {"a": "ready", "b": "ready", "outside": "ready"}
    assert (await proxy.logged("engine output", backend="a"))[0][
        "line"
    ] == f"a inherited {tmp_path.resolve()}"
    second = psutil.Process(await proxy.engine_pid("b"))
    assert "b1" in second.cmdline()
    assert second.environ()["SHARED"] == "own"
    proxy.process.terminate()
    assert await proxy.await_exit() == 0
    assert not living([second])
    assert await outside.stat("pid") == outside.child.pid


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("missing", "missing: No such file or directory"),
        ("plain", "plain: Permission denied"),
        ("windows", "windows: its #! line names '/bin/sh\\r', which cannot be run"),
    ],
)
async def test_a_command_that_cannot_start_says_so_at_once(stage, tmp_path, name, reason):
    (tmp_path / "plain").write_text("#!/bin/sh\n")
    script(tmp_path / "windows", "").write_bytes(b"#!/bin/sh\r\n")
    lifeline = stage.spawn([*LIFELINE, "run", *FREE_PORTS, "--", f"./{name}"], cwd=tmp_path, fork=True)
    assert await lifeline.await_exit() == 1
    assert lifeline.output.splitlines()[-1] == f"lifeline: cannot start replica-0: ./{reason}"


async def test_a_second_engine_that_cannot_start_takes_the_first_with_it(stage):
    backends = [{"command": SIMULATE}, {"command": SIMULATE, "cwd": "/no/such/directory"}]
    proxy = await stage.lifeline("serve", backends=backends, ready=False)
    assert await proxy.await_exit() == 1
    assert "cannot start replica-1: /no/such/directory: No such file" in proxy.output
    assert not psutil.pid_exists((await proxy.logged("engine started", backend="replica-0"))[-1]["pid"])


@pytest.mark.parametrize("kubernetes", [True, False])
async def test_under_kubernetes_it_says_where_the_liveness_probe_belongs(stage, kubernetes):
    env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"} if kubernetes else {}
    command = [sys.executable, "-c", "import signal; signal.pause()"]
    proxy = await stage.lifeline("run", "--", *command, ready=False, env=env)
    await proxy.await_output("engine started")
    assert ("/livez" in await proxy.log_text()) is kubernetes
