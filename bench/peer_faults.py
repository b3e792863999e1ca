"""Breaks one of two simulated engines behind each proxy, and counts the requests that suffer.

Run it as `python -m bench.peer_faults`. It exits with 1 if one does behind Lifeline.
"""

import asyncio
import itertools
import sys

from bench import proxies
from bench.faults import TOKEN_DELAY, TOKENS, is_whole, question
from proxy.drill.load import Load
from tests.harness.streams import CHAT

CLIENTS, AFTER, STUCK_AFTER = 16, 4.0, 25.0
# Lifeline, nginx and HAProxy check each second or on each request, and give up on silence after 10 s.
ROUTER_FLAGS = ("--policy", "round_robin", "--health-check-interval-secs", 1, "--request-timeout-secs", 10)
FAULTS = {
    "The API server is killed": ("crash", "current"),
    "The engine dies": ("die", "current"),
    "It dies with a 400": ("die-as-400", "current"),
    "It dies inside a 200": ("die-in-200", "current"),
    "It aborts its work": ("abort", "current"),
    "It hangs": ("hang", "current"),
    "It dies as 0.6 does": ("die", "0.6"),
    "It gives plain 500s": ("error-plain", "current"),
}


async def count_losses(name, fault, era):
    async with proxies.fresh_stage() as stage:
        engines = await stage.simulators(2, "--era", era, "--token-delay", TOKEN_DELAY)
        reference = await stage.simulator("--era", era, "--token-delay", 0)
        try:
            proxy = await proxies.start(
                stage, name, [each.url for each in engines], flags=ROUTER_FLAGS, patience=20
            )
        except AssertionError:
            return None
        numbers = itertools.count()
        load = Load(proxy.url + CHAT, lambda client: question(client, next(numbers), era), STUCK_AFTER)
        async with load.running(CLIENTS, ramp=TOKENS * TOKEN_DELAY):
            await engines[0].fault(fault)
            await asyncio.sleep(AFTER)
        whole = [
            not answer.failure and await is_whole(stage.http, reference, answer) for answer in load.answers
        ]
    return whole.count(False), len(whole)


async def main():
    print(f"{'Failed, damaged or stuck':26}" + "".join(f"{name:>13}" for name in proxies.NAMES))
    is_clean = True
    for label, (fault, era) in FAULTS.items():
        counts = [await count_losses(name, fault, era) for name in proxies.NAMES]
        cells = (f"{count[0]} of {count[1]}" if count else "no answer" for count in counts)
        print(f"{label:26}" + "".join(f"{cell:>13}" for cell in cells), flush=True)
        is_clean &= counts[0] is not None and counts[0][0] == 0
    return int(not is_clean)


if __name__ == "__main__":
    proxies.require(*proxies.PROGRAMS.values())
    sys.exit(asyncio.run(main()))
