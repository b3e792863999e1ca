"""Where Lifeline's Python spends its time under the loads of `bench.cost`, by py-spy.

Run it as `python -m bench.profile tokens` or `requests`, with the right to trace a process.
"""

import argparse
import asyncio
from collections import Counter

from bench import cost, proxies, wrk

SECONDS, SHOWN = 20, 15
LOADS = {"tokens": cost.STREAMING, "requests": cost.PLAIN}


async def main(load):
    core, functions = proxies.divide_cores(), Counter()
    async with proxies.fresh_stage() as stage:
        engines = await proxies.lean_engines(stage, cost.TOKEN_DELAY)
        proxy, stacks = await proxies.start(stage, "Lifeline", engines, core=core), stage.directory / "stacks"
        flags = (
            f"record --nonblocking --function -f raw -r 500 -d {SECONDS} -p {proxy.workers[0].pid}".split()
        )
        spy = stage.spawn(["py-spy", *flags, "-o", str(stacks)])
        await wrk.run(stage, proxy.url, seconds=SECONDS, **load)
        assert await spy.await_exit() == 0, spy.output
        for line in stacks.read_text().splitlines():
            stack, _, samples = line.rpartition(" ")
            functions[stack.rpartition(";")[2]] += int(samples)
    print("A write counts for the function that makes it. Reads and the event loop count for `run`.")
    for function, samples in functions.most_common(SHOWN):
        print(f"{samples / functions.total():6.1%} {function}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("load", choices=LOADS)
    chosen = LOADS[parser.parse_args().load]
    proxies.require("wrk", "taskset", "py-spy")
    asyncio.run(main(chosen))
