"""What a token and a request cost in Lifeline and in four other proxies.

Run it as `python -m bench.cost [--rounds N] [--against CHECKOUT] [PROXY...]`.
It exits with 1 if a target is missed.
"""

import argparse
import asyncio
import statistics
import sys
from collections import defaultdict

from bench import proxies, wrk

STREAMING = {"connections": 256, "stream": True, "max_tokens": 200}
PLAIN = {"connections": 32, "max_tokens": 1}
TOKEN_DELAY, STREAM_SECONDS = 0.02, 12  # Three whole answers on each connection.
PLAIN_SECONDS, LATENCY_SECONDS = 4, 2
# Lifeline parses each event of a chat with media.
WITH_PICTURE = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": ""}}]}]}
MEASURES = ("CPU us per token", "CPU us per request", "Added latency, us", "MB at 256 streams")
TOKEN, REQUEST, LATENCY, MEMORY = MEASURES
PARSED_TOKEN = "CPU us per parsed token"
OTHER = "Other"  # Lifeline from another checkout.
TARGETS = [
    (TOKEN, OTHER, 1),
    (TOKEN, "vllm-router", 1),
    (TOKEN, "SMG", 1),
    (REQUEST, "vllm-router", 2.5),
    (REQUEST, "SMG", 1.7),
    (LATENCY, "SMG", 1.7),
    (MEMORY, "vllm-router", 1.5),
]


async def tokens_made(stage, engines):
    total = 0
    for url in engines:
        async with stage.http.get(f"{url}/metrics") as response:
            total += int((await response.text()).split()[-1])
    return total


async def stream(stage, engines, proxy, **fields):
    """Microseconds for each token, and megabytes while all streams are open."""
    cpu, tokens = proxy.cpu_seconds(), await tokens_made(stage, engines)
    async with asyncio.TaskGroup() as group:
        group.create_task(wrk.run(stage, proxy.url, seconds=STREAM_SECONDS, **STREAMING, **fields))
        await asyncio.sleep(STREAM_SECONDS - 2)
        megabytes = proxy.megabytes()
    return (proxy.cpu_seconds() - cpu) / (await tokens_made(stage, engines) - tokens) * 1e6, megabytes


async def measure(stage, engines, proxy):
    async def median_latency(url):
        return (await wrk.run(stage, url, connections=1, seconds=LATENCY_SECONDS, max_tokens=1)).median_micros

    found = {LATENCY: await median_latency(proxy.url) - await median_latency(engines[0])}
    cpu = proxy.cpu_seconds()
    plain = await wrk.run(stage, proxy.url, seconds=PLAIN_SECONDS, **PLAIN)
    found[REQUEST] = (proxy.cpu_seconds() - cpu) / plain.requests * 1e6
    found[TOKEN], found[MEMORY] = await stream(stage, engines, proxy)
    return found


async def main(names, rounds, other):
    core, samples = proxies.divide_cores(), defaultdict(list)
    async with proxies.fresh_stage() as stage:
        engines = await proxies.lean_engines(stage, TOKEN_DELAY)
        for name in names * rounds:
            kind, checkout = ("Lifeline", other) if name == OTHER else (name, None)
            proxy = await proxies.start(stage, kind, engines, core=core, workers=1, checkout=checkout)
            # Without ids it would do less work than it does in front of vLLM.
            assert name != "Lifeline" or '"token_ids":true,"chat_from_ids":true' in proxy.child.output
            for what, value in (await measure(stage, engines, proxy)).items():
                samples[name, what].append(value)
            if name == "Lifeline":
                samples[name, PARSED_TOKEN].append((await stream(stage, engines, proxy, **WITH_PICTURE))[0])
            proxy.child.kill()
    for name in names:
        print(f"{name}, {TOKEN} in each round:", *(f"{value:.1f}" for value in samples[name, TOKEN]))
    medians = {key: statistics.median(values) for key, values in samples.items()}
    print(f"{'':12}" + "".join(f"{what:>21}" for what in MEASURES))
    for name in names:
        print(f"{name:12}" + "".join(f"{medians[name, what]:21.1f}" for what in MEASURES))
    for what in (TOKEN, PARSED_TOKEN) if "Lifeline" in names else ():
        micros = medians["Lifeline", what]
        print(f"At {micros:.1f} {what}, a worker is full at {1e6 / micros:,.0f} tokens a second.")
    missed = 0
    for what, peer, most in TARGETS:
        if {"Lifeline", peer} <= set(names):
            ratio = medians["Lifeline", what] / medians[peer, what]
            missed += ratio > most
            print(f"{what}: {ratio:.2f} of {peer}'s (at most {most}){' MISSED' * (ratio > most)}")
    return int(missed > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--against", metavar="CHECKOUT", help="also measure the Lifeline in this directory")
    parser.add_argument("proxy", nargs="*", choices=[[], *proxies.NAMES])
    options = parser.parse_args()
    chosen = options.proxy or list(proxies.NAMES)
    proxies.require("wrk", "taskset", *(proxies.PROGRAMS[name] for name in chosen if name != "Lifeline"))
    sys.exit(asyncio.run(main(chosen + [OTHER] * bool(options.against), options.rounds, options.against)))
