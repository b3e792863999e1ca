"""Several workers' schedulers in the test's own process, and connections to a chosen real worker."""

import asyncio
import math
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
from aiohttp.test_utils import make_mocked_request

from proxy.apis.routes import RouteTable
from proxy.config import Live, Settings
from proxy.link.cells import HEARTBEAT, WORKER
from proxy.link.messages import Answer, Question
from proxy.policy.state import State
from proxy.worker.call import Call
from proxy.worker.copies.connection import ControlConnection
from proxy.worker.history import History
from proxy.worker.request import ClientRequest
from proxy.worker.routing.target import Target
from proxy.worker.scheduling.limiter import ConcurrencyLimiter
from proxy.worker.scheduling.scheduler import Scheduler
from proxy.worker.shared.peers import Peers
from tests.forwarding.raw_http import connect, request
from tests.harness.fleets import LinkedFleets, private_tables
from tests.harness.waiting import eventually


def unlinked_peers(count):
    """They share a table, and have no control."""
    tables = private_tables(count)
    for number, table in enumerate(tables, 1):
        table.own[WORKER], table.own[HEARTBEAT] = number, math.inf
    return [Peers(table, ControlConnection(table)) for table in tables]


class Member:
    def __init__(self, side, live):
        self.fleet, self.table, self._settings = side.fleet, side.control._table, live.settings
        self.table.own[HEARTBEAT] = math.inf
        side.control.on(Question, lambda question: side.control.send(Answer(question.number, b"heard")))
        peers = Peers(self.table, side.control)
        self.scheduler = Scheduler(self.fleet, ConcurrencyLimiter(self.fleet, peers, Mock()), live, peers)

    def call(self, client="a", conversation=None):
        http = make_mocked_request("POST", "/v1/completions").clone(remote=client)
        asked = ClientRequest(http, RouteTable(), self._settings)
        asked.intent = SimpleNamespace(conversation=conversation, stream=True)
        return Call(asked, Target(self.fleet, None), History(), SimpleNamespace(has_output=False))

    async def begin(self, call=None):
        """Returns once the request has its slot, waits for one or has been refused."""
        call = call or self.call()
        task = asyncio.create_task(self.scheduler.acquire(call))
        await asyncio.sleep(0)
        return SimpleNamespace(task=task, end=lambda: self.scheduler.release(call, task.result()))


class Crew(LinkedFleets):
    async def start(self, backends=1, max_concurrent=None, **settings):
        live = Live(Settings(**settings))
        self.members = [Member(side, live) for side in self.workers]
        self.connect()
        for number in range(backends):
            added = self.fleet.add(f"gpu-{number}", f"http://gpu-{number}", max_concurrent=max_concurrent)
            added.change_state(State.READY, "up")
        await self.settle()
        return self.members

    async def settle(self):
        """Until each worker has heard what the others have said."""
        await self.channels.catch_up()
        await self.channels.catch_up()


@pytest.fixture
async def crew():
    crew = Crew(workers=3)
    yield crew
    crew.cut()
    await eventually(lambda: not crew.channels.numbers)


async def both_workers(proxy):
    await eventually(lambda: len(proxy.processes("worker")) == 2)
    return proxy.processes("worker")


@asynccontextmanager
async def connect_to(proxy, worker):
    others = [each for each in proxy.processes("worker") if each != worker]
    try:
        for other in others:
            other.suspend()
        await eventually(lambda: all(each.status() == psutil.STATUS_STOPPED for each in others))
        async with connect(proxy) as client:
            await client.ask(request("/livez", b"", method="GET"))
            while others:
                others.pop().resume()
            yield client
    finally:
        for other in others:
            other.resume()
