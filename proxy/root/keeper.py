"""A small process between Lifeline and one engine. It exits only when the engine's whole tree is gone.

vLLM's workers outlive their parent, and some leave its process group. As a subreaper the keeper stays
their ancestor whatever they do. Its standard input is a socket to Lifeline, with one JSON object a line:

    in:   {"argv": [...], "env": {...}, "cwd": ...}, then any byte to ask for a SIGTERM
    out:  {"pid": N} or {"error": TEXT, "shortage": BOOL}, then {"returncode": N}

The end of that input means SIGKILL, so the tree also goes when Lifeline is killed.
"""

import ctypes
import errno
import fcntl
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_KILL_ROUND = 0.02
_SHARED_MEMORY = re.compile(r"/dev/shm/(psm|vllm)_[^/]+")


def main() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    wakeups, alarm = socket.socketpair()
    alarm.setblocking(False)
    signal.set_wakeup_fd(alarm.fileno(), warn_on_full_buffer=False)
    # Handlers, since an ignored signal would stay ignored in the engine.
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGIO):
        signal.signal(number, lambda *_: None)

    lifeline = socket.socket(fileno=0)
    order = lifeline.makefile("rb", buffering=0).readline()
    if not order.endswith(b"\n"):
        return
    launch = json.loads(order)
    try:
        engine = _start(**launch)
    except OSError as error:
        _tell(lifeline, error=_explain(error, **launch), shortage=error.errno in _SHORTAGES)
        return
    _tell(lifeline, pid=engine.pid)

    segments: set[str] = set()
    while _reap(lifeline, engine):
        readable, _, _ = select.select([lifeline, wakeups], [], [])
        if wakeups in readable:
            wakeups.recv(4096)
        if lifeline in readable:
            if not _receive(lifeline):
                break
            segments |= _find_shared_memory()
            _signal_tree(signal.SIGTERM)
            _signal_tree(signal.SIGCONT)
    segments |= _find_shared_memory()
    while _reap(lifeline, engine):
        _signal_tree(signal.SIGKILL)
        select.select([], [], [], _KILL_ROUND)
    for segment in segments:
        _remove_if_unused(segment)
    # Without a subreaper (macOS), orphans can be found only through their group.
    if sys.platform != "linux":
        with suppress(OSError):
            os.killpg(engine.pid, signal.SIGKILL)


def _start(argv: list[str], env: dict[str, str], cwd: str | None) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        argv,
        env=env,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        # Should Lifeline and its keeper be killed together, the engine is left to end its own workers.
        preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
    )


def _explain(error: OSError, argv: list[str], env: dict[str, str], cwd: str | None) -> str:
    # A script of a moved virtual environment, or one saved on Windows, is "not found" though it is there.
    if error.errno == errno.ENOENT and error.filename == argv[0]:
        script = Path(cwd or ".", argv[0]) if "/" in argv[0] else shutil.which(argv[0], path=env.get("PATH"))
        with suppress(OSError), Path(script or os.devnull).open("rb") as file:
            if shebang := re.match(rb"#! *([^ \n]+)", file.read(256)):
                return f"{argv[0]}: its #! line names {os.fsdecode(shebang[1])!r}, which cannot be run"
    return f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _reap(lifeline: socket.socket, engine: "subprocess.Popen[bytes]") -> bool:
    """Collects the dead, and says whether any process is left."""
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return False
        if pid == 0:
            return True
        if pid == engine.pid:
            engine.returncode = os.waitstatus_to_exitcode(status)
            _tell(lifeline, returncode=engine.returncode)


def _signal_tree(number: signal.Signals) -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.send_signal(number)


def _find_shared_memory() -> set[str]:
    """By descriptors, since reading a process's maps blocks while it is stuck in a driver."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(OSError):
            for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
                with suppress(OSError):
                    found.add(str(descriptor.readlink()))
    return set(filter(_SHARED_MEMORY.fullmatch, found))


def _remove_if_unused(segment: str) -> None:
    """A SIGKILL takes vLLM's own clean-up with it, and a few such leftovers can fill /dev/shm."""
    with suppress(OSError):
        descriptor = os.open(segment, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            # Refused if any other process has it open or mapped, even in another container.
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            Path(segment).unlink()
        finally:
            os.close(descriptor)


def _receive(lifeline: socket.socket) -> bytes:
    try:
        return lifeline.recv(4096)
    except OSError:
        return b""


def _tell(lifeline: socket.socket, **news: Any) -> None:
    with suppress(OSError):
        lifeline.sendall(json.dumps(news).encode() + b"\n")


if __name__ == "__main__":
    main()
