"""The supervisor and the monitor on a model of an engine, and on a clock that jumps."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from proxy.config import HealthSettings, Live, RestartSettings, Settings
from proxy.control.admin.actions import Actions
from proxy.control.admin.shapes import DrainOrder
from proxy.control.fleet.monitor import Monitor
from proxy.control.supervise.drivers.base import DriverError
from proxy.control.supervise.permits import KillPermits
from proxy.control.supervise.supervisor import Supervisor
from proxy.diagnose.catalogue import load_catalogue
from proxy.policy.state import State
from tests.chaos.model_engine import Condition, ModelClient, ModelEngine, Start
from tests.chaos.virtual_time import VirtualLoop
from tests.harness.fleets import managed_fleet


class Replica:
    """`events` has each saved incident and each call of the driver."""

    def __init__(self, loop, *, is_child=False, launch_error=None, **settings):
        self.loop, self.events, self.states, self.log = loop, [], [], Mock()
        fleet, client = managed_fleet(), ModelClient()
        self.backend = backend = fleet.add("gpu", "http://gpu", supervised=is_child)
        self.engine = client.engines[backend] = ModelEngine(
            is_child=is_child, on_kill=Mock(), on_start=Mock()
        )
        restart = self.engine._restart

        async def record_restart(order):
            self.events.append(f"restart: {order.reason}")
            return await restart(order)

        async def settle_and_save(_):
            await asyncio.sleep(5)  # Long enough for probes to find the engine well, were they looking.
            self.events.append("saved")

        self.engine._restart = record_restart
        incidents = Mock(settle_and_save=AsyncMock(side_effect=settle_and_save))
        self.supervisor = Supervisor(
            backend, self.engine, KillPermits(fleet, 1), incidents, RestartSettings(**settings), self.log
        )
        backend.subscribe(lambda change: self.states.append(change.new))
        if launch_error is None:
            loop.run_until_complete(self.supervisor.launch())
        monitor = Monitor(backend, fleet, client, HealthSettings(), Mock())
        self.tasks = [loop.create_task(job) for job in (self.supervisor.run(launch_error), monitor.run())]
        self.await_state(State.READY)

    def wait(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    def await_state(self, state):
        self.loop.run_until_complete(self.backend.changed.until(lambda: self.backend.state is state, 100))
        assert self.backend.state is state

    def warnings(self):
        return [call.args[0] for call in self.log.warning.mock_calls]


@pytest.fixture
def loop(monkeypatch):
    loop = VirtualLoop()
    loop.lend_clock(monkeypatch)
    yield loop
    for task in (tasks := asyncio.all_tasks(loop)):
        task.cancel()
    loop.run_until_complete(asyncio.wait(tasks))
    loop.close()


def test_a_condemned_engine_is_restarted_although_it_answers(loop):
    replica = Replica(loop)
    assert replica.backend.condemn("it leaks")
    assert not replica.backend.condemn("again")
    replica.await_state(State.READY)
    assert replica.events == ["saved", "restart: it leaks"]


def test_observe_mode_condemns_nothing(loop):
    backend = Replica(loop, mode="observe").backend
    assert not backend.condemn("it leaks")
    assert backend.state is State.READY


def test_a_fallback_in_force_shows_on_the_backend(loop):
    replica = Replica(loop, is_child=True, fallbacks={"segfault": {"args": "--enforce-eager"}})
    replica.backend.set_diagnosis(load_catalogue().diagnose("segfault", was_serving=True))
    for expected in ((), ("segfault",)):
        replica.backend.condemn("it crashed")
        replica.await_state(State.READY)
        assert replica.backend.fallbacks.in_force == expected


def test_a_fallback_that_cannot_start_is_withdrawn(loop):
    fallbacks = {"segfault": {"after": 1, "args": "--no-such-flag"}}
    replica = Replica(loop, is_child=True, fallbacks=fallbacks, max_failed_starts=1)
    backend, engine = replica.backend, replica.engine

    def choose_start(_):
        engine.next_start = Start.EXITS if backend.fallbacks.in_force else Start.SERVES

    backend.subscribe(choose_start)
    backend.set_diagnosis(load_catalogue().diagnose("segfault", was_serving=True))
    backend.condemn("it crashed")
    replica.await_state(State.READY)
    assert any("is withdrawn" in warning for warning in replica.warnings())
    assert State.FAILED not in replica.states


def test_a_launch_that_met_a_shortage_is_soon_tried_again(loop):
    replica = Replica(loop, is_child=True, launch_error=DriverError("no free port"))
    assert replica.events == ["restart: no free port"]


def test_an_engine_that_stays_down_after_its_drain_is_restarted_in_the_end(loop):
    replica, settings = Replica(loop), Settings(health={"startup_timeout": 60})
    actions = Actions(Live(settings), None, Mock(), None)
    actions.drain(replica, DrainOrder())
    replica.engine.become(Condition.GONE)
    replica.wait(100)
    assert replica.warnings() == ["the engine is not restarted while it is drained"]
    assert "lifeline restart gpu" in actions.undrain(replica)
    replica.wait(59)
    assert replica.events == ["saved"]
    replica.await_state(State.READY)
    assert len(replica.events) == 2
