"""What a killed engine leaves in /dev/shm is removed, and nothing else there."""

import fcntl
import mmap
import secrets
from contextlib import suppress
from pathlib import Path

import pytest

from tests.harness.waiting import eventually
from tests.supervise.support import ENGINE, QUICK, await_life, engine_trees, living, script


@pytest.fixture
def segments():
    tag = secrets.token_hex(8)
    names = ("psm_own", "vllm_offload_own", "psm_shared", "foreign", "psm_unrelated")
    paths = {name: Path(f"/dev/shm/{name}_{tag}") for name in names}
    try:
        for path in paths.values():
            path.write_bytes(b"x")
        try:
            with paths["psm_own"].open() as file:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError:
            pytest.skip("this kernel has no file leases")
        yield paths
    finally:
        for path in paths.values():
            with suppress(FileNotFoundError):
                path.unlink()


@pytest.mark.parametrize("end", ["the engine dies", "Lifeline is killed"])
async def test_only_the_engines_own_unused_segments_are_removed(stage, tmp_path, segments, end):
    held = " ".join(f"{number}<{path}" for number, path in enumerate([*segments.values()][:4], 3))
    once = tmp_path / "began"
    worker = f"trap '' TERM\n[ -e {once} ] || sleep 600 {held} &"
    engine = script(tmp_path / "engine", f"{worker}\nexec {ENGINE} --port $1")
    proxy = await stage.lifeline("serve", backends=[{"command": [str(engine), "{port}"]}], restart=QUICK)
    processes = engine_trees(proxy)
    once.touch()

    with segments["psm_shared"].open("r+b") as file, mmap.mmap(file.fileno(), 1):
        if end == "the engine dies":
            await proxy.fault("replica-0", "crash")
            await await_life(proxy, 2)
        else:
            proxy.process.kill()
        await eventually(lambda: not living(processes))

    left = [name for name, path in segments.items() if path.exists()]
    assert left == ["psm_shared", "foreign", "psm_unrelated"]
