"""Finds and kills what is left of an engine whose keeper was itself killed."""

import os
import time
from contextlib import suppress

import psutil

MARK = "LIFELINE_PROCESS_TREE"
_KILL_ROUND = 0.02


def kill_strays(leader: int, mark: str, timeout: float) -> bool:
    """Blocks until they are gone, and says whether they are."""
    deadline = time.monotonic() + timeout
    strays: set[psutil.Process] = set()
    while strays := {process for process in strays | _find(leader, mark) if _is_alive(process)}:
        if time.monotonic() > deadline:
            return False
        for process in strays:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(_KILL_ROUND)
    return True


def _find(leader: int, mark: str) -> set[psutil.Process]:
    """No one sign is enough: workers leave the session, lose their parent and overwrite their environment."""
    found = set()
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            process = psutil.Process(pid)
            if (leader and os.getsid(pid) == leader) or process.environ().get(MARK) == mark:
                found.add(process)
                found.update(process.children(recursive=True))
    return found


def _is_alive(process: psutil.Process) -> bool:
    try:
        # A zombie with threads left has not released its memory or its port yet.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False
