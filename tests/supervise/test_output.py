"""Engine output reaches Lifeline's own, and never blocks an engine."""

import shlex

from proxy.control.supervise.output import MAX_BACKLOG, MAX_LINE, LineSplitter, PacedLines
from tests.harness.processes import LIFELINE
from tests.harness.waiting import eventually
from tests.supervise.support import ENGINE, engine_output, script, unused_port


async def test_output_is_marked_by_replica(stage, tmp_path):
    engine = script(
        tmp_path / "engine", f'echo "out $2"\necho "err $2" > /dev/stderr\nexec {ENGINE} --port $1'
    )
    proxy = await stage.lifeline("run", "--replicas", 2, "--", engine, "{port}", "{replica}")
    for replica in (0, 1):
        await eventually(lambda replica=replica: len(engine_output(proxy, f"replica-{replica}")) > 2)
        assert engine_output(proxy, f"replica-{replica}")[:2] == [f"out {replica}", f"err {replica}"]


async def test_on_a_console_the_last_words_of_an_engine_come_with_its_name(stage):
    command = ["sh", "-c", "printf 'no line end'; exit 3 # {port}"]
    argv = [*LIFELINE, "run", "--port", "0", "--admin-port", "0", "--", *command]
    proxy = stage.spawn(argv, env={"LIFELINE_LOG__FORMAT": "console"})
    await proxy.await_output(r"(?m)^\[replica-0\] no line end$")
    await proxy.await_output("exited with code 3")


async def test_a_flood_blocks_nothing_when_nobody_reads_lifelines_output(stage, tmp_path, http):
    flood = "yes 'a line of some length, over and over' | head -c 30000000\nhead -c 30000000 /dev/zero"
    engine = script(tmp_path / "engine", f'{flood}\nexec {ENGINE} "$@"')
    port = unused_port()
    lifeline = shlex.join([*LIFELINE, "run", "--port", str(port), "--admin-port", "0", "--", str(engine)])
    stage.spawn(["sh", "-c", f"{lifeline} 2>&1 | sleep 600"])

    async def serves():
        try:
            async with http.get(f"http://127.0.0.1:{port}/health") as response:
                return response.status == 200
        except OSError:
            return False

    await eventually(serves)


def read(*pieces):
    lines = []
    reader = LineSplitter(lines.append)
    for piece in pieces:
        reader.feed(piece)
    reader.end()
    return lines


async def test_lines_are_whole_and_plain_however_they_arrive():
    raw = "\x1b[1;36mé\x1b[0m\r\n 10%\r 20%\r\n\n".encode() + b"\xff end"
    assert read(*(bytes([byte]) for byte in raw)) == read(raw) == ["é", " 10%", " 20%", "\ufffd end"]


async def test_an_endless_line_is_cut():
    assert read(*[b"x" * 10_000] * 100, b"\nnext") == ["x" * MAX_LINE, "next"]


async def test_the_log_loses_the_oldest_lines_of_a_flood_and_says_so():
    lines = []
    paced = PacedLines(lines.append)
    for number in range(2 * MAX_BACKLOG):
        paced.add(str(number))
    at_once = len(lines)
    assert at_once < MAX_BACKLOG
    await eventually(lambda: len(lines) > at_once + MAX_BACKLOG)
    assert lines[at_once].startswith(f"[{MAX_BACKLOG - at_once} lines skipped")
    assert lines[at_once + 1 :] == [str(number) for number in range(MAX_BACKLOG, 2 * MAX_BACKLOG)]


async def test_a_cause_in_the_middle_of_a_flood_is_found(stage, tmp_path):
    flood = f"seq {3 * MAX_BACKLOG}"
    cause = "echo 'RuntimeError: CUDA error: device-side assert triggered'"
    engine = script(tmp_path / "engine", f"{flood}\n{cause}\n{flood}\nexit 1")
    proxy = await stage.lifeline("run", "--", engine, ready=False, restart={"max_failed_starts": 1})
    [line] = await proxy.logged("backend failed")
    assert "device_side_assert" in line["reason"]
