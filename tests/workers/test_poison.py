"""The search for a poison request, with each request on a worker that the test has chosen."""

import asyncio
import json

import aiohttp
import pytest

from tests.harness.streams import CHAT
from tests.harness.waiting import eventually
from tests.poison.cast import POISON, broken, fragile
from tests.resume.asks import chat
from tests.sidecar.talk import HOP


class Line:
    """One connection to one worker."""

    def __init__(self, proxy):
        self._proxy, self._connections, trace = proxy, 0, aiohttp.TraceConfig()
        trace.on_connection_create_end.append(self._count)
        self.http = aiohttp.ClientSession(proxy.url, trace_configs=[trace])

    async def _count(self, *_):
        self._connections += 1

    async def connect(self, worker):
        others = [each for each in self._proxy.processes("worker") if each != worker]
        for other in others:
            other.suspend()
        await eventually(lambda: all(other.status() == "stopped" for other in others))
        async with self.http.get("/livez") as response:
            await response.read()
        for other in others:
            other.resume()

    async def ask(self, body, headers=None):
        """The code of its error, if it has one."""
        async with self.http.post(CHAT, json=body, headers=headers) as response:
            events = [line.removeprefix("data: ") for line in (await response.text()).splitlines()]
        assert self._connections == 1
        return next((json.loads(each)["error"]["code"] for each in events if '"error"' in each), None)


@pytest.fixture
async def line_to():
    lines = []

    async def connect(proxy, worker):
        lines.append(line := Line(proxy))
        await line.connect(worker)
        return line

    yield connect
    for line in lines:
        await line.http.close()


async def front(stage, count, *flags):
    engines = await stage.simulators(count, *flags)
    proxy = await stage.serve(*engines, workers=2, hold={"grace": 0.5})
    await proxy.await_features(2 * count)
    return engines, proxy


async def test_strikes_follow_a_clients_retries_to_other_workers_and_to_a_new_one(stage, line_to):
    """The header of a Lifeline leaves all retries to the client."""
    engines, proxy = await front(stage, 4, *fragile())
    first, second = proxy.processes("worker")
    assert await (await line_to(proxy, first)).ask(POISON, HOP) == "engine_dead"
    await proxy.await_metric("lifeline_engine_deaths_total", 1)
    first.kill()
    [new] = await eventually(lambda: set(proxy.processes("worker")) - {first, second})
    await proxy.await_features(2 * 4 + 3)
    lines = [await line_to(proxy, worker) for worker in (new, second, new, second)]

    errors = [
        await lines[0].ask(POISON, HOP),
        *await asyncio.gather(*(each.ask(POISON) for each in lines[1:])),
    ]

    assert errors == ["engine_dead"] + ["request_quarantined"] * 3
    assert await broken(engines) == 2
    assert await proxy.metric("lifeline_suspects_total") == 1
    await proxy.logged("suspect quarantined")
    assert len(await proxy.logs("suspect quarantined")) == 1


async def test_one_that_kills_late_is_stopped_although_each_try_reaches_the_other_worker(stage, line_to):
    engines, proxy = await front(stage, 4, *fragile(after_tokens=8), "--token-delay", 0.02)
    lines = [await line_to(proxy, worker) for worker in proxy.processes("worker")]
    errors = [await lines[number % 2].ask(POISON | {"stream": True}, HOP) for number in range(2)]
    for worker in proxy.processes("worker"):  # A stream that breaks may take its connection with it.
        errors.append(await (await line_to(proxy, worker)).ask(POISON | {"stream": True}, HOP))
    assert errors == ["engine_dead"] * 3 + ["request_quarantined"]
    assert await broken(engines) == 3


async def test_a_bystander_that_is_alone_on_its_worker_is_not_blamed(stage, line_to):
    """Their conversation keeps the two together, so it is on the engine at each death."""
    engines, proxy = await front(
        stage, 4, *fragile(after_tokens=1), "--prefill-delay", 0.7, "--token-delay", 0.4
    )
    guilty, innocent = [await line_to(proxy, worker) for worker in proxy.processes("worker")]
    session = await proxy.session_on("backend-0")
    bystander = asyncio.ensure_future(innocent.ask(chat(max_tokens=4, stream=True), session))
    await proxy.await_metric("lifeline_backend_requests_in_flight", 1)

    assert await guilty.ask(POISON | {"stream": True}, session) == "request_quarantined"
    assert await bystander is None
    assert await broken(engines) <= 3
