"""What Lifeline's processes hold while no client is there."""

import asyncio
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from proxy.runtime import heap

_GAUGES = (
    "lifeline_requests_in_flight",
    "lifeline_requests_held",
    "lifeline_requests_queued",
    "lifeline_request_body_bytes",
    "lifeline_answer_bytes",
    "lifeline_backend_requests_in_flight",
)
MIB = 2**20


@dataclass(frozen=True)
class Footprint:
    gauges: int
    tasks: int
    descriptors: int
    children: int
    memory: dict[str, int]  # Of the largest process of each role.

    def __str__(self):
        counts = f"{self.tasks} tasks, {self.descriptors} descriptors, {self.children} children"
        memory = ", ".join(f"{role} {size / MIB:.1f}" for role, size in self.memory.items())
        return f"gauges at {self.gauges}, {counts}; MiB: {memory}"

    @property
    def counts(self):
        return self.gauges, self.tasks, self.descriptors, self.children

    def fits_in(self, other):
        """Memory apart, which is compared with an allowance."""
        return all(mine <= theirs for mine, theirs in zip(self.counts, other.counts, strict=True))

    def least(self, other):
        memory = {role: min(size, other.memory[role]) for role, size in self.memory.items()}
        return Footprint(*map(min, self.counts, other.counts), memory)


async def measure(proxy, seconds, *, until=None):
    """The least of each figure, since probes come and go. Ends early once it fits in `until`."""
    deadline, least = time.monotonic() + seconds, await _sample(proxy)
    trimmed_at = time.monotonic() + 1.5 * heap.LOOK_EVERY
    while time.monotonic() < deadline:
        if until and least.fits_in(until) and time.monotonic() > trimmed_at:
            break
        await asyncio.sleep(0.07)
        least = least.least(await _sample(proxy))
    return least


async def _sample(proxy):
    async with proxy.http.get(f"{proxy.admin_url}/metrics") as response:
        lines = (await response.text()).split("\n")
    wanted = [line for line in lines if line.startswith((*_GAUGES, "lifeline_tasks"))]
    totals = {}
    for family in text_string_to_metric_families("\n".join(wanted)):
        for sample in family.samples:
            totals[sample.name] = totals.get(sample.name, 0) + abs(int(sample.value))
    top = psutil.Process(proxy.pid)
    roles = {"top": [top]} | {role: proxy.processes(role) for role in ("launch", "control", "worker")}
    descriptors, memory = 0, dict.fromkeys(roles, 0)
    for role, processes in roles.items():
        for process in processes:
            with suppress(psutil.NoSuchProcess):  # An old worker, which has just finished.
                # Without the pages of files, which a forked process maps anew as it uses them.
                size = process.memory_info()
                memory[role] = max(memory[role], size.rss - size.shared)
                descriptors += process.num_fds()
    descriptors -= len(_kinds_of_saved_state(top))
    gauges, children = sum(totals[name] for name in _GAUGES), len(top.children(recursive=True))
    return Footprint(gauges, totals["lifeline_tasks"], descriptors, children, memory)


def _kinds_of_saved_state(top):
    """The top process holds a file of each, from when control first saves it. A second one is a leak."""
    kinds = set()
    for link in Path(f"/proc/{top.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            kinds.update(re.findall(r"^/memfd:(\D+)", str(link.readlink())))
    return kinds
