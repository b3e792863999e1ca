"""Lifeline with 10,000 open streams, and with an engine killed under 1,000.

Run it as `python -m bench.scale`. It exits with 1 if a target is missed.
"""

import asyncio
import json
import re
import resource
import statistics
import sys
import time
from urllib.parse import urlsplit

import uvloop

from bench import proxies
from bench.wrk import chat_body
from proxy.root.linux import raise_open_file_limit
from proxy.runtime import heap
from tests.harness.streams import CHAT, hear

OPEN_STREAMS, TOKENS, TOKEN_DELAY, OPENED_PER_SECOND = 10_000, 40, 1.0, 1000
MOST_MEGABYTES, SLOWEST_LIVEZ = 500, 0.1
KILLED_STREAMS, KILLED_TOKENS, KILLED_TOKEN_DELAY = 1000, 80, 0.15
KILLED_AT = 30  # Events.
_SPARE_FILES = 100
_WORD = re.compile(rb'"content":" w(\d+)"')


class Reader(asyncio.Protocol):
    """Cheap enough for ten thousand to share a core with the engines."""

    def __init__(self, request):
        self.is_whole = asyncio.get_running_loop().create_future()
        self._request, self._received = request, bytearray()

    def connection_made(self, transport):
        transport.write(self._request)

    def data_received(self, data):
        self._received += data

    def connection_lost(self, _error):
        words = [int(number) for number in _WORD.findall(self._received)]
        self.is_whole.set_result(words == list(range(TOKENS)) and b"data: [DONE]" in self._received)


async def open_streams(url, count):
    port, readers, began = urlsplit(url).port, [], time.monotonic()
    for number in range(count):
        await asyncio.sleep(began + number / OPENED_PER_SECOND - time.monotonic())
        body = chat_body(number, 4096, stream=True, max_tokens=TOKENS)
        head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
        readers.append(reader := Reader((head + body).encode()))
        await asyncio.get_running_loop().create_connection(lambda reader=reader: reader, "127.0.0.1", port)
    return readers


async def watch(stage, proxy, latencies, sizes):
    while True:
        began = time.monotonic()
        async with stage.http.get(f"{proxy.url}/livez", raise_for_status=True):
            latencies.append(time.monotonic() - began)
        if len(latencies) % 25 == 0:
            sizes.append(proxy.megabytes())
        await asyncio.sleep(0.02)


async def hold_many(core):
    count = min(OPEN_STREAMS, (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES) // 2)
    async with proxies.fresh_stage() as stage, asyncio.timeout(300):
        engines = await proxies.lean_engines(stage, TOKEN_DELAY)
        proxy, latencies, sizes = await proxies.start(stage, "Lifeline", engines, core=core), [], []
        watcher = asyncio.create_task(watch(stage, proxy, latencies, sizes))
        readers = await open_streams(proxy.url, count)
        at_once = sum(not reader.is_whole.done() for reader in readers)
        lost = count - sum(await asyncio.gather(*(reader.is_whole for reader in readers)))
        is_watched = watcher.cancel()
        await asyncio.sleep(3 * heap.LOOK_EVERY)
        at_rest = proxy.megabytes()
    p99 = statistics.quantiles(latencies, n=100)[-1]
    print(
        f"{at_once} open streams: {lost} lost, {max(sizes):.0f} MB ({max(sizes) / MOST_MEGABYTES:.2f} of the "
        f"target), /livez p99 {p99 * 1e3:.0f} ms ({p99 / SLOWEST_LIVEZ:.2f}), "
        f"slowest {max(latencies) * 1e3:.0f} ms, {at_rest:.0f} MB afterwards"
    )
    if count < OPEN_STREAMS:
        print(
            f"The limit on open files allows no more: {OPEN_STREAMS} need {2 * OPEN_STREAMS + _SPARE_FILES}."
        )
    is_light = max(sizes) < MOST_MEGABYTES and p99 < SLOWEST_LIVEZ
    return is_watched and is_light and at_once == OPEN_STREAMS and not lost


async def kill_under_many(core):
    async with proxies.fresh_stage() as stage, asyncio.timeout(600):
        engines = await stage.simulators(2, "--token-delay", KILLED_TOKEN_DELAY)
        reference = await stage.simulator("--token-delay", 0)
        proxy = await proxies.start(stage, "Lifeline", [engine.url for engine in engines], core=core)
        fields = {"max_tokens": KILLED_TOKENS, "ignore_eos": True, "temperature": 0}
        bodies = [json.loads(chat_body(number, 256, **fields)) for number in range(KILLED_STREAMS)]
        begun = 0

        async def kill_once_all_have_begun(events):
            nonlocal begun
            begun += events == KILLED_AT
            if begun == KILLED_STREAMS and events == KILLED_AT:
                engines[0].child.kill()

        listeners = (
            hear(stage.http, proxy, CHAT, body, on_event=kill_once_all_have_begun) for body in bodies
        )
        heard = await asyncio.gather(*listeners)
        unbroken = [await hear(stage.http, reference, CHAT, body) for body in bodies]
        gaps = [float(gap) for gap in re.findall(r'"gap_seconds":([\d.]+)', proxy.child.output)]
    lost = sum(got != expected for got, expected in zip(heard, unbroken, strict=True))
    print(
        f"{KILLED_STREAMS} streams, one of two engines killed: {lost} lost, {len(gaps)} resumed, "
        f"median gap {statistics.median(gaps):.1f} s, longest {max(gaps):.1f} s"
    )
    return not lost


async def main():
    core = proxies.divide_cores()
    return int(not all([await hold_many(core), await kill_under_many(core)]))


if __name__ == "__main__":
    raise_open_file_limit()
    sys.exit(uvloop.run(main()))
