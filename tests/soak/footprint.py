"""What Lifeline holds while no client is there."""

import asyncio
import time
from dataclasses import astuple, dataclass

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
    memory: int

    def __str__(self):
        counts = f"{self.tasks} tasks, {self.descriptors} descriptors, {self.children} children"
        return f"gauges at {self.gauges}, {counts}, {self.memory / MIB:.1f} MiB"

    def fits_in(self, other):
        """Memory apart, which is compared with an allowance."""
        return all(mine <= theirs for mine, theirs in zip(astuple(self)[:-1], astuple(other), strict=False))


async def measure(proxy, seconds, *, until=None):
    """The least of each figure, since probes come and go. Ends early once it fits in `until`."""
    deadline, least = time.monotonic() + seconds, await _sample(proxy)
    trimmed_at = time.monotonic() + 1.5 * heap.LOOK_EVERY
    while time.monotonic() < deadline:
        if until and least.fits_in(until) and time.monotonic() > trimmed_at:
            break
        await asyncio.sleep(0.07)
        least = Footprint(*map(min, astuple(least), astuple(await _sample(proxy))))
    return least


async def _sample(proxy):
    async with proxy.http.get(f"{proxy.admin_url}/metrics") as response:
        lines = (await response.text()).split("\n")
    wanted = [line for line in lines if line.startswith((*_GAUGES, "lifeline_tasks"))]
    totals = {}
    for family in text_string_to_metric_families("\n".join(wanted)):
        for sample in family.samples:
            totals[sample.name] = totals.get(sample.name, 0) + abs(int(sample.value))
    process = psutil.Process(proxy.pid)
    return Footprint(
        gauges=sum(totals[name] for name in _GAUGES),
        tasks=totals["lifeline_tasks"],
        descriptors=process.num_fds(),
        children=len(process.children(recursive=True)),
        memory=process.memory_info().rss,
    )
