"""What an incident says, for each order in which the news of a death can come."""

import asyncio
import json
import sys
from time import monotonic

import pytest

from proxy.diagnose.incident import MAX_BYTES
from proxy.link.incidents import Encounter, Fate, Result
from proxy.policy.state import State
from tests.incidents.conftest import KEY

ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered"
INFO = "(APIServer pid=7) INFO 03-01 03:15:01 [launcher.py:254]"
SIGNALLED = f"{INFO} [shutdown] API server: shutdown triggered"
DEAD = "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue."
RESTART = ("restarting", "starting", "ready")


def encounter(morgue, ago=0, backend=None):
    backend = backend or morgue.backend
    return Encounter(backend, backend.deaths, monotonic() - ago)


def finish(morgue, name, fate, *encounters):
    result = Result(fate, name, "team", "before_output")
    morgue.coroner.count_request(result, list(encounters))
    return result


@pytest.mark.parametrize("exit_first", [True, False])
@pytest.mark.parametrize(
    ("error", "code", "cause", "signal", "on_purpose"),
    [
        (None, -9, "host_oom_kill", "SIGKILL", False),
        (None, 139, "segfault", "SIGSEGV", False),
        (None, -15, "unknown", "SIGTERM", True),
        (None, 0, "unknown", None, True),
        (None, 1, "unknown", None, False),
        ("ZeroDivisionError: division by zero", 0, "unknown", None, False),
        (ILLEGAL, 0, "illegal_memory_access", None, False),
        (ILLEGAL, -9, "illegal_memory_access", "SIGKILL", False),
    ],
)
async def test_the_log_and_the_exit_decide_the_cause(
    morgue, exit_first, error, code, cause, signal, on_purpose
):
    morgue.log("INFO:     Application startup complete.")
    steps = [lambda: morgue.coroner.saw_exit(morgue.backend, code), lambda: morgue.move("dead")]
    for step in steps if exit_first else reversed(steps):
        step()
    if error:
        morgue.crash(error)

    [incident] = await morgue.saved()
    assert (incident["cause"], incident["signal"], incident["on_purpose"]) == (cause, signal, on_purpose)
    assert incident["exit_code"] == (code if code >= 0 else None)
    assert (morgue.backend.incident, morgue.backend.ended_on_purpose) == (incident["id"], on_purpose)


@pytest.mark.parametrize(
    ("lines", "on_purpose"),
    [
        ((SIGNALLED, DEAD), True),
        ((DEAD, SIGNALLED), False),
        ((f"{INFO} Added request {SIGNALLED}", DEAD), False),
    ],
)
async def test_a_sigterm_that_cuts_requests_is_known_by_the_line_before_their_errors(
    morgue, lines, on_purpose
):
    morgue.log(*lines)
    morgue.coroner.saw_exit(morgue.backend, 0)
    morgue.move("dead")
    assert morgue.backend.ended_on_purpose is on_purpose


async def test_the_incident_is_on_disk_before_the_kill_whose_effects_change_nothing(morgue):
    morgue.move("dead", reason="/health answered 503")
    await morgue.coroner.before_kill(morgue.backend, None)
    [before] = morgue.on_disk()
    morgue.crash("KeyboardInterrupt: terminated")
    morgue.coroner.note(morgue.backend, "killed the tree")
    assert (morgue.backend.diagnosis, morgue.backend.ended_on_purpose) == (None, False)
    morgue.move(*RESTART, "draining")

    [after] = await morgue.saved()
    assert (before["cause"], before["noticed"]) == ("unknown", "/health answered 503")
    assert (before["recovery_seconds"], after["cause"]) == (None, "unknown")
    assert after["recovery_seconds"] >= 0
    events = [entry["event"].split(":")[0] for entry in after["timeline"]]
    assert events == ["dead", "killed the tree", *RESTART]


async def test_each_run_is_judged_by_its_own_log(morgue):
    morgue.crash(ILLEGAL)
    assert (morgue.backend.diagnosis.cause, morgue.backend.incident) == ("illegal_memory_access", None)
    morgue.move("dead", "restarting", "starting")
    morgue.log("INFO 03-01 03:15:09 [api_server.py:1] Loading")
    assert morgue.backend.diagnosis.cause == "illegal_memory_access"
    morgue.move("dead")
    assert morgue.backend.diagnosis is None
    morgue.move(*RESTART)

    found = {each["kind"]: (each["cause"], each["recovery_seconds"] >= 0) for each in await morgue.saved()}
    assert found == {"death": ("illegal_memory_access", True), "failed_start": ("unknown", True)}
    assert {cause for cause, count in morgue.coroner.counts.items() if count == 1} == {
        "illegal_memory_access",
        "unknown",
    }


async def test_an_error_that_the_engine_long_outlived_is_not_the_cause(morgue):
    morgue.crash("zmq.error.ZMQError: Too many open files")
    assert morgue.backend.diagnosis.cause == "fd_exhaustion"
    morgue.backend.evidence.progress_at = monotonic() + 600
    morgue.move("dead")
    assert (await morgue.saved())[0]["cause"] == "unknown"


async def test_a_request_counts_once_for_the_death_that_it_met_whenever_it_ends(morgue):
    long_ago = encounter(morgue, ago=600)
    finish(morgue, "unrelated", Fate.LOST, long_ago)
    morgue.move("suspect")
    met = encounter(morgue)
    finish(morgue, "early", Fate.SAVED, met, met)
    finish(morgue, "early-lost", Fate.LOST, met)
    morgue.move("dead")
    finish(morgue, "slow", Fate.SAVED, long_ago)
    morgue.coroner.count_wait(finish(morgue, "held", Fate.REFUSED), [morgue.backend], monotonic())
    morgue.coroner.count_wait(finish(morgue, "of another model", Fate.REFUSED), [], monotonic())
    morgue.move(*RESTART, "dead", reason="again")
    finish(morgue, "late", Fate.SAVED, met)

    counts = {incident["noticed"]: incident["requests"] for incident in await morgue.saved()}
    assert counts["a test"] == {
        "saved": 2,
        "lost": 1,
        "refused": 1,
        "lost_ids": ["early-lost"],
        "lost_by_key": {"team": 1},
    }
    assert counts["again"] == {"saved": 0, "lost": 0, "refused": 0, "lost_ids": [], "lost_by_key": {}}


@pytest.mark.parametrize("ends_early", [False, True])
async def test_a_request_that_meets_two_outages_is_in_one_incident(morgue, ends_early):
    backends = [morgue.backend, morgue.fleet.add("gpu-1", "", supervised=True)]
    backends[1].move(State.READY, "/health answers")
    met = [encounter(morgue, backend=backend) for backend in backends]

    def end_requests():
        finish(morgue, "saved", Fate.SAVED, *met)
        for result in finish(morgue, "lost", Fate.LOST, *met), finish(morgue, "refused", Fate.REFUSED):
            morgue.coroner.count_wait(result, backends, monotonic())

    for backend in backends:
        backend.move(State.SUSPECT, "a test")
    if ends_early:
        end_requests()
    for backend in backends:
        backend.move(State.DEAD, "a test")
    if not ends_early:
        end_requests()

    incidents = await morgue.saved()
    for count in "saved", "lost", "refused":
        assert sorted(incident["requests"][count] for incident in incidents) == [0, 1]


async def test_a_suspect_may_come_early_and_its_verdict_late(morgue):
    def note(name, verdict):
        morgue.coroner.note_suspect(morgue.backend, name, f"print-{name}", verdict)

    note("a", "suspected")
    morgue.move("dead")
    note("b", "suspected")
    morgue.move(*RESTART)
    note("a", "cleared")
    morgue.move("dead", reason="again")
    note("b", "quarantined")

    found = {
        incident["noticed"]: [(each["request_id"], each["verdict"]) for each in incident["suspects"]]
        for incident in await morgue.saved()
    }
    assert found == {"a test": [("a", "cleared"), ("b", "quarantined")], "again": [("b", "quarantined")]}


async def test_a_file_is_bounded_and_holds_no_prompt_key_or_control_character(morgue):
    token = "hf_" + "SECRET" * 6
    morgue.log("INFO 03-01 03:15:01 logger.py:36] Received request a: prompt: 'SECRET', params: x")
    morgue.crash(f"{ILLEGAL} {KEY} {token} Bearer SECRET-too api_key='SECRET' \x07 \udc80")
    met = encounter(morgue)
    morgue.move("dead")
    for index in range(500):
        text = f"{index} {KEY}" + '"' * 2000
        morgue.coroner.note(morgue.backend, text)
        morgue.coroner.note_suspect(morgue.backend, str(index) + '"' * 2000, '"' * 2000, '"' * 2000)
        finish(morgue, '"' * 2000, Fate.LOST, met)

    [incident] = await morgue.saved()
    text = json.dumps(incident)
    assert (incident["cause"], incident["requests"]["lost"]) == ("illegal_memory_access", 500)
    assert "illegal memory access" in "".join(incident["evidence"])
    assert "SECRET" not in text
    assert "\\u0007" not in text
    assert len(text) < MAX_BYTES / 2  # The other half is for stacks.


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (
            """echo '[{"thread_id": 1, "frames": [{"name": "'"$*"'", "filename": "a.py", "line": 3}]}]'""",
            "Thread 1\n  dump --json --nonblocking --pid {pid} (a.py:3)",
        ),
        ("echo 'Permission Denied' >&2; exit 1", "py-spy failed: Permission Denied"),
        ("exec sleep 600", "py-spy gave no answer in 0.1 s"),
        ("exec yes", "py-spy failed: y"),
    ],
)
async def test_a_hung_childs_stacks_are_dumped_within_bounds(morgue, tmp_path, monkeypatch, script, expected):
    py_spy = tmp_path / "py-spy"
    py_spy.write_text(f"#!/bin/sh\n{script}\n")
    py_spy.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr("proxy.control.incidents.stacks.TIMEOUT", 0.1 if "sleep" in script else 30)
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", "input()", stdin=asyncio.subprocess.PIPE
    )
    try:
        morgue.move("dead", reason="no progress for 120s", hung=True)
        await morgue.coroner.before_kill(morgue.backend, child.pid)
    finally:
        await child.communicate(b"\n")

    assert morgue.on_disk()[0]["stacks"] == [{"pid": child.pid, "dump": expected.format(pid=child.pid)}]
