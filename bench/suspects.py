"""Times what the search for poison requests adds when an engine is killed under 40 streams in their prefill.

Run it as `python -m bench.suspects`. It exits with 1 if a ratio is above the target.
"""

import asyncio
import sys
import time

from bench.proxies import fresh_stage
from tests.harness.streams import CHAT, hear
from tests.resume.asks import chat

TARGET, STREAMS, PREFILL = 1.5, 40, 2


async def time_to_last_finish(kill_after, *, searches):
    async with fresh_stage() as stage:
        doomed, survivor = await stage.simulators(2, "--prefill-delay", PREFILL)
        proxy = await stage.serve(doomed, survivor, poison={"enabled": searches})
        await proxy.await_features(2)
        began, bodies = time.monotonic(), (chat(f"Question {number}") for number in range(STREAMS))
        streams = asyncio.gather(*(hear(stage.http, proxy, CHAT, body) for body in bodies))
        await asyncio.sleep(kill_after)
        await doomed.fault("crash")
        assert not any(heard.error for heard in await streams)
        return time.monotonic() - began


async def main():
    ratios = []
    for kill_after in (0.2, 1, 1.8):
        without, with_it = [await time_to_last_finish(kill_after, searches=each) for each in (False, True)]
        ratios.append(with_it / without)
        print(f"killed after {kill_after} s: {with_it:.1f} s against {without:.1f} s, {ratios[-1]:.2f} times")
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
