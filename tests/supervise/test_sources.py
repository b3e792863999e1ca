"""The logs of engines that are not Lifeline's children."""

import asyncio
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest

from proxy.control.supervise.docker_api import DockerApi
from proxy.control.supervise.sources.base import keep_following
from proxy.control.supervise.sources.command import CommandSource
from proxy.control.supervise.sources.docker import DockerSource
from proxy.control.supervise.sources.file import FileSource
from tests.harness.waiting import eventually
from tests.supervise.mock_docker import mock_docker
from tests.supervise.support import living


@asynccontextmanager
async def following(kind, *arguments):
    lines, warnings = [], []
    log = SimpleNamespace(warning=lambda _, reason: warnings.append(reason))
    task = asyncio.create_task(keep_following(kind(*arguments, lines.append), log))
    try:
        yield lines, warnings
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


def append(path, text):
    with path.open("a") as file:
        file.write(text)


async def test_a_file_is_read_from_its_end_and_through_rotation(tmp_path):
    path, rotated = tmp_path / "log", tmp_path / "log.1"
    path.write_text("an earlier run\nthe start of a prompt, ")
    async with following(FileSource, path) as (lines, _):
        append(path, "and its rest\none\n")
        await eventually(lambda: lines)
        path.rename(rotated)
        append(rotated, "two\n")
        append(path, "three\n")
        await eventually(lambda: len(lines) == 3)
        append(rotated, "from a writer that has not reopened\n")
        await eventually(lambda: len(lines) == 4)
    assert sorted(lines[:3]) == ["one", "three", "two"]


@pytest.mark.parametrize("new", ["short", "a line that is longer than the old file was", "\0" * 20 + "hole"])
async def test_a_file_that_comes_late_and_is_truncated(tmp_path, new):
    path = tmp_path / "later" / "log"
    async with following(FileSource, path) as (lines, warnings):
        await eventually(lambda: warnings)
        path.parent.mkdir()
        path.write_text("the first line\n")
        await eventually(lambda: lines)
        path.write_text(f"{new}\n")
        await eventually(lambda: len(lines) == 2)
    assert lines == ["the first line", new.lstrip("\0")]
    assert warnings == [f"{path}: No such file or directory"]


async def test_a_command_is_run_again_when_it_ends_and_does_not_outlive_its_reader(tmp_path):
    once = tmp_path / "once"
    program = f"echo $$; [ -e {once} ] && exec sleep 600; touch {once}; exit 4"
    async with following(CommandSource, ["sh", "-c", program]) as (lines, warnings):
        await eventually(lambda: len(lines) == 2)
        second = psutil.Process(int(lines[1]))
    assert warnings == ["sh ended: it exited with code 4"]
    assert not living([second])


@pytest.mark.parametrize("tty", [False, True])
async def test_a_containers_log_comes_once_and_whole_across_a_restart(tty):
    async with mock_docker(tty) as docker:
        docker.write("before Lifeline\n")
        async with following(DockerSource, DockerApi(docker.socket), "vllm") as (lines, warnings):
            docker.write("out\n")
            docker.write(" 10%\r 20%\r\n", stream=2)
            docker.write("x" * 100_000 + "\n")
            await eventually(lambda: len(lines) == 4)
            docker.write("last words\n", stream=2)
            docker.start()
            docker.write("new run\n")
            await eventually(lambda: "new run" in lines)
    assert [line[:10] for line in lines] == ["out", " 10%", " 20%", "x" * 10, "last words", "new run"]
    assert not warnings


async def test_a_missing_container_or_daemon_is_reported(tmp_path):
    async with mock_docker() as docker:
        for socket, expected in (
            (docker.socket, "No such container: typo"),
            (tmp_path / "no", "cannot talk"),
        ):
            async with following(DockerSource, DockerApi(socket), "typo") as (_, warnings):
                assert expected in (await eventually(lambda: warnings))[0]
