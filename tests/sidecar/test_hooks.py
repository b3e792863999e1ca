"""The wrapper and the preStop hook by themselves, as the engine's container has them."""

import ast
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from proxy.config.sidecar import SidecarSettings
from proxy.control.supervise.pod import hooks
from proxy.control.supervise.pod.volume import Run, Volume
from tests.harness.waiting import eventually

CAP = 128 * 1024


@pytest.fixture
def volume(tmp_path):
    (path := tmp_path / "volume").mkdir()
    volume = Volume(path, SidecarSettings(dir=path, max_log=CAP))
    volume.prepare(60)
    return volume


def hook(stage, volume, *words):
    return stage.spawn([sys.executable, "-IS", str(volume.path / "hooks.py"), *words])


@pytest.mark.parametrize(
    ("argv", "code", "recorded", "said"),
    [
        (["sh", "-c", 'printf "%s" "$0" >&2; exit 3', "a 'b' $c"], 3, 3, "a 'b' $c"),
        (["sh", "-c", "echo bye; kill -SEGV $$"], 139, -11, "bye\n"),
        (["sh", "-c", "sleep 3 & echo a worker keeps the pipe"], 0, 0, "a worker keeps the pipe\n"),
        (["no-such-program"], 127, 127, "cannot run no-such-program: No such file or directory\n"),
    ],
)
async def test_the_exit_code_and_the_last_words_are_kept(stage, volume, argv, code, recorded, said):
    wrapper = hook(stage, volume, "run", *argv)
    assert await wrapper.await_exit() == code
    assert wrapper.output == (volume.path / "engine.log").read_text() == said
    run = volume.look(Run())
    assert (run.is_alive, run.last_exit) == (False, (run.boot, recorded))


async def test_signals_reach_the_engine_and_each_start_has_its_own_id(stage, volume):
    boots = set()
    for name in ("TERM", "INT", "HUP", "QUIT"):
        script = f"trap 'exit 7' {name}; echo up; while :; do sleep 0.05; done"
        wrapper = hook(stage, volume, "run", "sh", "-c", script)
        await wrapper.await_output("up")
        run = volume.look(Run())
        assert run.is_alive
        boots.add(run.boot)
        os.kill(wrapper.pid, signal.Signals[f"SIG{name}"])
        assert await wrapper.await_exit() == 7
    assert len(boots) == 4


async def test_the_copy_of_the_log_is_capped_and_the_log_itself_is_whole(stage, volume):
    flood = "seq -f 'line %g' 99999; head -c 1000000 /dev/zero | tr '\\0' x; echo; echo the cause"
    wrapper = hook(stage, volume, "run", "sh", "-c", flood)
    assert await wrapper.await_exit() == 0

    assert wrapper.output.count("\n") == 100_001
    old, new = ((volume.path / name).read_text() for name in ("engine.log.1", "engine.log"))
    assert len(old) + len(new) <= CAP
    assert old.startswith(("line ", "xxx"))
    assert new == "the cause\n"  # The rest of a long line, a prompt perhaps, must not pass for a line.


async def test_an_engine_starts_although_the_volume_takes_nothing_and_no_old_verdict_applies(stage, volume):
    for name in ("boot", "verdict"):
        volume.write(name, "old")
    full = f"ulimit -f 0; exec {sys.executable} -IS {volume.path}/hooks.py run sh -c 'echo served'"
    wrapper = stage.spawn(["sh", "-c", f"({full}) 2>&1 | cat"])

    await wrapper.await_exit()

    assert wrapper.output.endswith("served\n")
    assert not (volume.path / "boot").exists()


async def test_prestop_waits_only_for_a_living_sidecar_and_an_engine_that_is_not_condemned(stage, volume):
    volume.write("boot", "one")
    volume.write("verdict", "one")
    assert await hook(stage, volume, "drain").await_exit() == 0
    assert not volume.look(Run()).wants_drain

    volume.write("boot", "two")
    waiting = hook(stage, volume, "drain")
    await eventually(lambda: volume.look(Run()).wants_drain)
    assert waiting.process.poll() is None
    assert await waiting.await_exit() == 0  # With no heartbeat, well before the drain's own limit.
    assert json.loads(volume.read("hooks.json"))["drain"] > 30


def test_the_hooks_need_only_the_standard_library_of_an_old_python():
    tree = ast.parse(Path(hooks.__file__).read_text(), feature_version=(3, 8))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert {getattr(node, "module", node.names[0].name) for node in imports} <= sys.stdlib_module_names
