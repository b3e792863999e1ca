"""Runs in the engine's container, where Lifeline is not installed. The sidecar copies it to their volume.

    hooks.py run COMMAND...    the container's command
    hooks.py drain             its preStop hook

It needs only the standard library of Python 3.8. No trouble with the volume may stop the engine.
"""

from __future__ import annotations

import fcntl
import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

# The files of the volume. The first six begin with a boot id.
BOOT = "boot"  # Locked for as long as its container lives.
EXIT = "exit"
VERDICT = "verdict"
SERVED = "served"
DRAIN = "drain"
DRAINED = "drained"
HEARTBEAT = "heartbeat"
LOG, OLD_LOG = "engine.log", "engine.log.1"
SCRIPT, LIMITS = "hooks.py", "hooks.json"

SIDECAR_TIMEOUT = 5.0
LAST_OUTPUT_TIMEOUT = 1.0  # Workers that outlive the engine keep its pipe open.
_PIECE, _LONGEST_LINE = 64 * 1024, 16 * 1024
_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def new_boot_id() -> str:
    return os.urandom(8).hex()


def read(path: Path) -> str:
    """Empty if it cannot be read."""
    with suppress(OSError), os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:
        return (file.read(256) or b"").decode("ascii", "replace").strip()
    return ""


def write(path: Path, text: str, *, keep_locked: bool = False) -> None:
    """A reader sees all of it or none, whichever user it runs as."""
    draft = path.with_name(f".{path.name}.{new_boot_id()}")
    descriptor = _create(draft)
    try:
        _write_all(descriptor, f"{text}\n".encode())
        if keep_locked:
            with suppress(OSError):
                fcntl.flock(os.dup(descriptor), fcntl.LOCK_EX)
        draft.replace(path)
    finally:
        os.close(descriptor)
        draft.unlink(missing_ok=True)


def _create(path: Path) -> int:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    os.fchmod(descriptor, 0o644)
    return descriptor


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _limit(volume: Path, name: str, default: float) -> float:
    with suppress(ValueError, KeyError, TypeError):
        return float(json.loads(read(volume / LIMITS))[name])
    return default


class LogCopy:
    """Two files that together stay under `limit`. Each begins with a whole line."""

    def __init__(self, volume: Path, limit: int) -> None:
        self._volume = volume
        self._half = limit // 2
        self._file: int | None = None
        self._size, self._in_line = 0, False
        with suppress(OSError):
            self._rotate()

    def add(self, data: bytes) -> None:
        if self._file is None or self._size + len(data) > self._half - _LONGEST_LINE:
            if self._in_line:
                rest, end, data = data.partition(b"\n")
                self._in_line = not end
                self._write(rest[: max(self._half - self._size - 1, 0)] + end)
            if self._in_line:
                return
            self._rotate()
        if data:
            self._in_line = not data.endswith((b"\n", b"\r"))
            self._write(data)

    def _write(self, data: bytes) -> None:
        if self._file is not None:
            self._size += len(data)
            _write_all(self._file, data)

    def _rotate(self) -> None:
        if self._file is not None:
            os.close(self._file)
        self._file, self._size = None, 0
        with suppress(FileNotFoundError):
            (self._volume / LOG).replace(self._volume / OLD_LOG)
        self._file = _create(self._volume / LOG)


def _copy_output(pipe: int, copy: LogCopy) -> None:
    while data := os.read(pipe, _PIECE):
        with suppress(OSError):
            copy.add(data)
        with suppress(OSError):
            _write_all(1, data)


def _supervise(argv: list[str], output: int) -> int:
    """The engine's exit code, negative for a signal."""
    try:
        child = os.posix_spawnp(
            argv[0],
            argv,
            os.environ,
            file_actions=[(os.POSIX_SPAWN_DUP2, output, stream) for stream in (1, 2)],
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ, *_PASSED_ON),
        )
    except OSError as error:
        _write_all(output, f"cannot run {argv[0]}: {error.strerror}\n".encode(errors="replace"))
        return 127 if isinstance(error, FileNotFoundError) else 126

    def pass_on(number: int, _frame: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(child, number)

    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
    while True:
        pid, status = os.wait()  # As process 1, it inherits the engine's orphans.
        if pid == child:
            return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def run(volume: Path, argv: list[str]) -> int:
    # Until there is a child to pass them to. The copier keeps this mask, so they wake the main thread.
    signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    boot, copy = new_boot_id(), LogCopy(volume, int(_limit(volume, "max_log", 2**24)))
    try:
        write(volume / BOOT, boot, keep_locked=True)
    except OSError as error:
        print(f"lifeline: cannot write {volume / BOOT}: {error.strerror}", file=sys.stderr, flush=True)
        with suppress(OSError):
            (volume / BOOT).unlink()  # The last engine's id may be a condemned one.
    reading, writing = os.pipe()
    copier = threading.Thread(target=_copy_output, args=(reading, copy), daemon=True)
    copier.start()
    code = _supervise(argv, writing)
    os.close(writing)
    copier.join(LAST_OUTPUT_TIMEOUT)
    with suppress(OSError):
        write(volume / EXIT, f"{boot} {code}")
    return code if code >= 0 else 128 - code


def drain(volume: Path) -> int:
    """Waits for the sidecar's last request. The kubelet also runs it before it kills a condemned engine."""
    boot = read(volume / BOOT)

    def is_over() -> bool:
        return not boot or boot in (read(volume / VERDICT), read(volume / DRAINED))

    if is_over():
        return 0
    write(volume / DRAIN, boot)
    beat, heard_at = read(volume / HEARTBEAT), time.monotonic()
    deadline = heard_at + _limit(volume, "drain", 30) + SIDECAR_TIMEOUT
    while not is_over() and time.monotonic() < min(deadline, heard_at + SIDECAR_TIMEOUT):
        time.sleep(0.1)
        if (latest := read(volume / HEARTBEAT)) != beat:
            beat, heard_at = latest, time.monotonic()
    return 0


def main(volume: Path, words: list[str]) -> int:
    if words[:1] == ["run"] and words[1:]:
        return run(volume, words[1:])
    if words == ["drain"]:
        return drain(volume)
    print("usage: hooks.py run COMMAND... | hooks.py drain", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main(Path(__file__).parent, sys.argv[1:]))
