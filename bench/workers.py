"""Four workers against one: the CPU for a token, how evenly they share streams, and what they carry.

Run it as `python -m bench.workers [--rounds N]`. It exits with 1 if a target is missed.
"""

import argparse
import asyncio
import os
import statistics
import sys
from collections import defaultdict
from urllib.parse import urlsplit

import uvloop

from bench import cost, proxies, scale, wrk
from proxy.root.linux import raise_open_file_limit

WORKERS, STREAMS, TOKENS = 4, 1000, 200
TOKEN_DELAY, SECONDS = 0.04, 17  # Two whole answers on each connection, at a rate that one worker can carry.
FLOOD_STREAMS, FLOOD_TOKEN_DELAY, FLOOD_SECONDS = 256, 0.002, 10  # For each worker, and more than it can.
LOAD_CORES = 2 * WORKERS  # Each worker keeps an engine and a thread of wrk busy.
MOST_CPU, MOST_OVER_MEAN, LEAST_CARRIED = 1.1, 1.1, 3.5
CPU, CARRIED = "CPU us per token", "Tokens a second"
AT_ONCE, ONE_BY_ONE = (f"Busiest over the mean, streams opened {how}" for how in ("at once", "one by one"))


def busiest_over_mean(proxy):
    port = urlsplit(proxy.url).port
    counts = [
        sum(bool(each.raddr) and each.laddr.port == port for each in worker.net_connections())
        for worker in proxy.workers
    ]
    assert sum(counts) >= STREAMS, counts
    return max(counts) / statistics.mean(counts)


async def stream(workers, cores):
    async with proxies.fresh_stage() as stage:
        engines = await proxies.lean_engines(stage, TOKEN_DELAY)
        proxy = await proxies.start(stage, "Lifeline", engines, core=cores, workers=workers)
        cpu, tokens = proxy.cpu_seconds(), await cost.tokens_made(stage, engines)
        load = {"connections": STREAMS, "seconds": SECONDS, "stream": True, "max_tokens": TOKENS}
        async with asyncio.TaskGroup() as group:
            group.create_task(wrk.run(stage, proxy.url, **load))
            await asyncio.sleep(SECONDS * 3 / 4)
            spread = busiest_over_mean(proxy)
        tokens = await cost.tokens_made(stage, engines) - tokens
        return {CPU: (proxy.cpu_seconds() - cpu) / tokens * 1e6, AT_ONCE: spread}


async def open_one_by_one(workers, cores):
    async with proxies.fresh_stage() as stage:
        engines = await proxies.lean_engines(stage, scale.TOKEN_DELAY)
        proxy = await proxies.start(stage, "Lifeline", engines, core=cores, workers=workers)
        await scale.open_streams(proxy.url, STREAMS)
        await asyncio.sleep(2)
        return {ONE_BY_ONE: busiest_over_mean(proxy)}


async def flood(workers, cores):
    """A worker that is behind reads several tokens at once, so each must have as many streams as one had."""
    async with proxies.fresh_stage() as stage:
        engines = await proxies.lean_engines(stage, FLOOD_TOKEN_DELAY, ["simulated"] * workers)
        proxy = await proxies.start(stage, "Lifeline", engines, core=cores, workers=workers)
        load = {"connections": workers * FLOOD_STREAMS, "threads": workers, "seconds": FLOOD_SECONDS}
        result = await wrk.run(stage, proxy.url, **load, stream=True, max_tokens=TOKENS)
        return {CARRIED: result.requests * TOKENS / FLOOD_SECONDS}


def judge(what, value, *, most=float("inf"), least=0):
    is_met = least <= value <= most
    target = f"at least {least}" if least else f"at most {most}"
    print(f"{what}: {value:.2f} ({target}){' MISSED' * (not is_met)}")
    return is_met


async def main(rounds):
    available, samples = len(os.sched_getaffinity(0)), defaultdict(list)
    has_cores = available >= WORKERS + LOAD_CORES
    cores = proxies.divide_cores(WORKERS, LOAD_CORES) if has_cores else proxies.divide_cores()
    trials = [(stream, 1), (stream, WORKERS), (open_one_by_one, WORKERS)]
    trials += [(flood, 1), (flood, WORKERS)] * has_cores
    for trial, workers in trials * rounds:
        for what, value in (await trial(workers, cores)).items():
            samples[what, workers].append(value)
    del samples[AT_ONCE, 1]
    for (what, workers), values in sorted(samples.items()):
        print(f"{what}, with {workers}, in each round:", *(f"{value:,.2f}" for value in values))
    medians = {key: statistics.median(values) for key, values in samples.items()}

    def judge_ratio(what, **target):
        return judge(
            f"{what}, {WORKERS} workers over one", medians[what, WORKERS] / medians[what, 1], **target
        )

    met = [judge_ratio(CPU, most=MOST_CPU)]
    met += [judge(what, medians[what, WORKERS], most=MOST_OVER_MEAN) for what in (AT_ONCE, ONE_BY_ONE)]
    if has_cores:
        met.append(judge_ratio(CARRIED, least=LEAST_CARRIED))
    else:
        print(f"{CARRIED}: could not be measured on {available} cores. It takes {WORKERS + LOAD_CORES}.")
    return int(not all(met))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    proxies.require("wrk", "taskset")
    raise_open_file_limit()
    sys.exit(uvloop.run(main(options.rounds)))
