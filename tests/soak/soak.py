"""Rounds of traffic and havoc. After each, Lifeline must come to rest as it began."""

import asyncio
import signal
import time

from tests.harness.waiting import eventually
from tests.soak.asks import KINDS
from tests.soak.clients import Clients
from tests.soak.deployment import ENGINE_FLAGS, REPLICAS, Deployment
from tests.soak.findings import Check, Findings
from tests.soak.footprint import MIB, measure
from tests.soak.havoc import Havoc, is_alive

LONGEST_ROUND = 120
MEMORY_ALLOWANCE = 8 * MIB  # For each process. Bounded tables go on filling for a while.
ERROR_ALLOWANCE = 0.05


class Soak:
    def __init__(self, stage, seed, *, module="proxy"):
        self.stage, self.seed, self.module = stage, seed, module
        self.time_to_rest = 40
        self.findings, self.deployment = Findings(), Deployment(stage)
        self.footprints, self._warm = (
            [],
            1,
        )  # The second is the index of the one that memory is compared with.

    async def start(self):
        stage = self.stage
        reference, guest, _ = await asyncio.gather(
            stage.simulator(*ENGINE_FLAGS, "--token-delay", 0, "--idle-timeout", 600),
            stage.simulator(*ENGINE_FLAGS),
            self.deployment.start(self.module),
        )
        self.proxy = self.deployment.proxy
        self.havoc = Havoc(self.deployment, guest, self.findings, self.seed)
        self.clients = Clients(self.proxy, reference, self.havoc, self.findings)
        await self.proxy.await_features(len(REPLICAS))
        self.footprints.append(await measure(self.proxy, 3))

    async def run(self, seconds):
        """On a slow machine it takes longer, until each act has had its turn.

        Its second half replaces none of Lifeline's processes, since that would hide what they leak.
        """
        rounds, began = max(2, round(seconds / LONGEST_ROUND)), time.monotonic()
        for number in range(1, rounds + 1):
            ends = max(began + seconds * number / rounds, time.monotonic() + seconds / rounds / 2)

            def is_over(ends=ends):
                return time.monotonic() >= ends and self.havoc.has_tried_everything

            await self.play(self.havoc.run(is_over, keep_processes=number > rounds // 2))
            self._warm = min(number, rounds // 2 + 1)
            whole = self.clients.outcomes["whole"]
            print(f"{time.monotonic() - began:5.0f} s, {whole:6} whole. At rest: {self.footprints[-1]}")
        whole, outcomes = self.clients.whole, self.clients.outcomes
        self.findings.expect(Check.SAVED, whole.keys() == set(KINDS), f"only these were whole: {whole}")
        rare = ("hung up", "of these, read slowly", "cut with their worker")
        self.findings.expect(Check.SAVED, all(outcomes[name] for name in rare), str(outcomes))

    async def play(self, havoc):
        """One round: traffic for as long as `havoc` lasts, and then a rest."""
        stop = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            group.create_task(self.clients.run(f"{self.seed} {len(self.footprints)}", stop))
            await havoc
            stop.set()
        try:
            await eventually(self.deployment.is_complete, self.deployment.patience)
        except AssertionError:
            self.findings.add(Check.REPLACED, f"at rest the backends are {await self.proxy.states()}")
        self.footprints.append(await measure(self.proxy, self.time_to_rest, until=self.footprints[0]))
        self._compare_footprints()

    async def finish(self):
        """Returns figures for the record."""
        outcomes = self.clients.outcomes
        errors = sum(count for name, count in outcomes.items() if name.startswith("error"))
        self.findings.expect(Check.SAVED, errors <= outcomes["whole"] * ERROR_ALLOWANCE, str(outcomes))
        totals = ("requests_saved", "engine_deaths", "engine_restarts")
        figures = {name: int(await self.proxy.metric(f"lifeline_{name}_total")) for name in totals}
        figures["resumes"] = int(await self.proxy.metric("lifeline_resumes_total", outcome="ok"))
        quarantined = await self.proxy.metric("lifeline_quarantined_requests")
        verdicts = await self.proxy.logs("suspect quarantined")
        self.findings.expect(Check.INNOCENT, not (quarantined or verdicts), f"{quarantined:g}: {verdicts}")
        await self._examine_lives()
        self.proxy.process.send_signal(signal.SIGTERM)
        code = await self.proxy.await_exit(60)
        self.findings.expect(Check.QUIET, code == 0, f"it exited with {code}")
        for line in await self.proxy.logs("internal error"):
            self.findings.add(Check.QUIET, str(line))
        return {"requests": dict(outcomes), "acts": dict(self.havoc.done), "lifeline": figures}

    def _compare_footprints(self):
        cold, warm, last = self.footprints[0], self.footprints[self._warm], self.footprints[-1]
        for check, holds in (
            (Check.GAUGES, last.gauges == 0),
            (Check.TASKS, last.tasks <= cold.tasks),
            (Check.DESCRIPTORS, last.descriptors <= cold.descriptors),
            (Check.CHILDREN, last.children <= cold.children),
            (
                Check.MEMORY,
                all(size <= warm.memory[role] + MEMORY_ALLOWANCE for role, size in last.memory.items()),
            ),
        ):
            self.findings.expect(check, holds, f"{last}, from {warm if check is Check.MEMORY else cold}")

    async def _examine_lives(self):
        """No verdict of death, and no exit, may lack a fault or an order to explain it."""
        pids, harmed = {}, self.havoc.harmed
        for line in await self.proxy.logs():
            name = line.get("backend")
            if line["event"] == "engine started":
                pid = pids[name] = line["pid"]
                may_end = pid in harmed or pid in self.havoc.retired or name not in REPLICAS
                self.findings.expect(Check.SPARED, may_end or is_alive(pid), f"this one is gone: {line}")
            elif line["event"] == "process failed":
                self.findings.expect(Check.UNPROVOKED, line["pid"] in self.havoc.struck, str(line))
            elif line.get("state") in ("dead", "failed"):
                self.findings.expect(Check.SPARED, pids.get(name) in harmed, str(line))
