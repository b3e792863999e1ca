"""Times the way from a SIGKILL to the next token that a client gets, on two simulated engines.

Run it as `python -m bench.resume_gap`. The survivor's own time to a first token is measured in the same run
and subtracted, which leaves what Lifeline adds. It exits with 1 if a median is above the target.
"""

import asyncio
import itertools
import os
import signal
import statistics
import sys
import time

from bench.proxies import fresh_stage
from tests.harness.streams import CHAT, hear
from tests.harness.waiting import eventually

EVENLY = {"policy": "least_loaded", "warm_up": 0}  # So that each engine has half of the streams.
TARGET, ROUNDS, TOKEN_DELAY = 0.1, 10, 0.02
BODY = {"messages": [{"role": "user", "content": "Go on."}], "max_tokens": 80, "ignore_eos": True}


async def first_token_time(stage, engine):
    began, times = time.monotonic(), []

    async def note(events):
        times.append(time.monotonic())

    await hear(stage.http, engine, CHAT, BODY | {"max_tokens": 1}, on_event=note)
    return times[0] - began


async def one_round(stage, proxy, streams):
    """What was added for each stream of the killed engine."""
    await proxy.await_state("ready")
    await asyncio.sleep(0.3)
    own_time = statistics.median(
        [await first_token_time(stage, await proxy.simulator("replica-1")) for _ in range(5)]
    )
    victim, timelines = await proxy.engine_pid("replica-0"), []

    async def listen():
        times = []
        async with stage.http.post(proxy.url + CHAT, json=BODY | {"stream": True}) as response:
            timelines.append((response.headers["x-lifeline-backend"], times))
            async for line in response.content:
                assert b'"error"' not in line, line
                times.append(time.monotonic())

    listeners = asyncio.gather(*(listen() for _ in range(2 * streams)))
    await eventually(lambda: len(timelines) == 2 * streams and all(len(times) > 30 for _, times in timelines))
    killed_at = time.monotonic()
    os.kill(victim, signal.SIGKILL)
    await listeners
    cut = [times for backend, times in timelines if backend == "replica-0"]
    return [end_of_pause(times, killed_at) - killed_at - own_time for times in cut]


def end_of_pause(times, killed_at):
    """Tokens that were on their way arrive just after the kill, so the longest pause around it is the one."""
    pauses = [
        (end - start, end)
        for start, end in itertools.pairwise(times)
        if start - TOKEN_DELAY < killed_at < end
    ]
    return max(pauses)[1]


async def main():
    medians = []
    async with fresh_stage() as stage:
        restart = {"max_backoff": 2, "backoff": 2}
        proxy = await stage.run(
            "--token-delay", TOKEN_DELAY, replicas=2, routing=EVENLY, health={"interval": 1}, restart=restart
        )
        for streams in (1, 16, 32):
            added = [gap for _ in range(ROUNDS) for gap in await one_round(stage, proxy, streams)]
            medians.append(median := statistics.median(added))
            print(
                f"{streams:2} streams on the engine: median {median * 1000:.0f} ms "
                f"({median / TARGET:.2f} of the target), "
                f"longest {max(added) * 1000:.0f} ms ({max(added) / TARGET:.2f})"
            )
    return int(max(medians) > TARGET)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
