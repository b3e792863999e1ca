"""How many CPUs this process may use."""

import os
from contextlib import suppress
from pathlib import Path

_QUOTAS = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))  # Of cgroups 2 and 1.


def usable_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """A container sees all of its node's, whatever its limit."""
    cpus: float = len(os.sched_getaffinity(0))
    for names in _QUOTAS:
        with suppress(OSError, ValueError):  # With no limit, the quota is `max` or -1.
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
            cpus = min(cpus, quota / period) if quota > 0 else cpus
    return cpus
