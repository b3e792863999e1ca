"""What other parts of Lifeline can ask of a supervised backend, and read from it."""

import asyncio
from contextlib import asynccontextmanager
from unittest.mock import AsyncMock, Mock

from proxy.config import HealthSettings, RestartSettings
from proxy.control.fleet.backend import ManagedFleet
from proxy.control.fleet.monitor import Monitor
from proxy.control.supervise.drivers.base import Driver, DriverError
from proxy.control.supervise.permits import KillPermits
from proxy.control.supervise.supervisor import Supervisor
from proxy.diagnose.catalogue import load_catalogue
from proxy.engine.client import EngineClient
from proxy.policy.state import State
from tests.harness.waiting import eventually


class Recorder(Driver):
    name = "recorder"

    def __init__(self, events):
        super().__init__()
        self.events = events

    async def _restart(self, order):
        self.events.append(f"restart: {order.reason}")
        return True


@asynccontextmanager
async def supervised(stage, *, is_child=False, launch_error=None, **settings):
    fleet, events = ManagedFleet(), []
    backend = fleet.add("gpu", (await stage.simulator()).url, supervised=is_child)

    async def before_kill(*_):
        # Long enough for probes to find the engine well, were they looking.
        await backend.changed.until(lambda: backend.state is not State.DEAD, 0.3)
        events.append("saved")

    incidents, permits = Mock(before_kill=AsyncMock(side_effect=before_kill)), KillPermits(fleet, 1)
    restart = RestartSettings(backoff=0.01, **settings)
    supervisor = Supervisor(backend, Recorder(events), permits, incidents, restart, Mock())
    monitor = Monitor(backend, fleet, EngineClient(stage.http), HealthSettings(interval=0.05), Mock())
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(job) for job in (supervisor.run(launch_error), monitor.run())]
        await eventually(lambda: backend.state is State.READY)
        yield backend, events
        for task in tasks:
            task.cancel()


async def test_a_condemned_engine_is_restarted_although_it_answers(stage):
    async with supervised(stage) as (backend, events):
        assert backend.condemn("it leaks")
        assert not backend.condemn("again")
        await eventually(lambda: backend.state is State.READY)
    assert events == ["saved", "restart: it leaks"]


async def test_observe_mode_condemns_nothing(stage):
    async with supervised(stage, mode="observe") as (backend, _):
        assert not backend.condemn("it leaks")
        assert backend.state is State.READY


async def test_a_fallback_in_force_shows_on_the_backend(stage):
    fallbacks = {"segfault": {"args": "--enforce-eager"}}
    async with supervised(stage, is_child=True, fallbacks=fallbacks) as (backend, _):
        backend.set_diagnosis(load_catalogue().diagnose("segfault", was_serving=True))
        for expected in ((), ("segfault",)):
            backend.condemn("it crashed")
            await eventually(lambda: backend.state is State.READY)
            assert backend.fallbacks.in_force == expected


async def test_a_launch_that_met_a_shortage_is_soon_tried_again(stage):
    async with supervised(stage, is_child=True, launch_error=DriverError("no free port")) as (_, events):
        assert events == ["restart: no free port"]
