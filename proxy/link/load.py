"""How near an event loop is to saturation.

Its use of the CPU cannot tell. Under a container's limit, or on a busy machine, a loop can have no time to
spare and still use little. So the time for which it was ready to run, and had no CPU, counts too.
"""

import os
import time
from contextlib import suppress
from typing import NamedTuple

WINDOW = 5.0  # Seconds over which a share is smoothed.


class Times(NamedTuple):
    """Seconds: on the clock, on a CPU, and waiting for one."""

    at: float
    ran: float
    waited: float


class Load(NamedTuple):
    """Shares of the recent past. `busy` includes `cpu_wait`."""

    busy: float = 0
    cpu_wait: float = 0

    def after(self, earlier: Times, later: Times) -> "Load":
        elapsed, waited = later.at - earlier.at, later.waited - earlier.waited

        def smoothed(share: float, seconds: float) -> float:
            return min(share + (seconds - share * elapsed) / max(WINDOW, elapsed), 1)

        return Load(smoothed(self.busy, later.ran - earlier.ran + waited), smoothed(self.cpu_wait, waited))


class LoadMeter:
    """For the thread that makes it."""

    def __init__(self) -> None:
        self._statistics: int | None = None  # Kept open: a busy process may have no descriptor left.
        with suppress(OSError):  # Not every kernel or sandbox has this file.
            self._statistics = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self._load, self._last = Load(), self._read()

    def measure(self) -> Load:
        earlier, self._last = self._last, self._read()
        self._load = self._load.after(earlier, self._last)
        return self._load

    def _read(self) -> Times:
        waited = 0 if self._statistics is None else int(os.pread(self._statistics, 128, 0).split()[1])
        return Times(time.monotonic(), time.thread_time(), waited / 1e9)
