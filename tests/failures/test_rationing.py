"""The retry budget, the pacing of rescues, and the clock of a hold."""

import asyncio

import pytest

from proxy.apis.errors import Code, ProxyError
from proxy.apis.failures import Failure, FailureKind
from proxy.apis.http import Request
from proxy.apis.intent import read_intent
from proxy.apis.routes import RouteTable
from proxy.config import Live, Settings
from proxy.link.fleet import Fleet
from proxy.policy.retry import RetryBudget
from proxy.policy.state import State
from proxy.worker import scheduler as picking
from proxy.worker.call import Call, FailedAttempt
from proxy.worker.scheduling.limiter import ConcurrencyLimiter
from proxy.worker.scheduling.pacer import Pacer
from tests.harness.waiting import eventually


def retries(budget, now):
    return sum(budget.withdraw(now) for _ in range(1000))


def test_traffic_earns_retries_that_expire():
    budget = RetryBudget(0.2, 0)
    for now in (100, 105):
        for _ in range(50):
            budget.deposit(now)
    assert [retries(budget, 110), retries(budget, 110)] == [10, 0]


def test_the_reserve_refills_but_does_not_pile_up():
    budget = RetryBudget(0.2, 10)
    assert [retries(budget, now) for now in (100, 100.5, 1000)] == [10, 5, 10]


async def test_a_rescue_waits_for_a_slot_and_a_slot_comes_back_once():
    pacer = Pacer(1)
    first = await pacer.take_slot(stream=True)
    second, third = (asyncio.create_task(pacer.take_slot(stream=True)) for _ in range(2))
    await asyncio.sleep(0)
    assert not second.done()
    first.release()
    first.release()
    slot = await second
    await asyncio.sleep(0)
    assert not third.done()
    slot.release()
    (await third).release()


async def test_a_rescue_that_shows_no_output_gives_its_slot_up_by_itself():
    pacer = Pacer(1)
    await pacer.take_slot(stream=False)
    (await asyncio.wait_for(pacer.take_slot(stream=False), 5)).release()


class Hold:
    """One request held at the default settings while its only engine restarts."""

    def __init__(self):
        self.now = 0
        self.fleet = Fleet()
        self.backend = self.fleet.add("replica", "", supervised=True)
        self.picker = picking.Scheduler(
            self.fleet, ConcurrencyLimiter(self.fleet, recorder=None), Live(Settings()), lambda _: False
        )
        route = RouteTable().match("/v1/completions")
        self.call = Call("id", route, read_intent(route, "", b""), Request("POST", b"", b"", b""))
        self.call.find_pool = lambda _: self.fleet

    async def pick(self):
        task = asyncio.create_task(self.picker.pick(self.call))
        await eventually(lambda: self.picker.held or task.done())
        return task


@pytest.fixture
def hold(monkeypatch):
    hold = Hold()
    monkeypatch.setattr(picking, "monotonic", lambda: hold.now)
    return hold


async def test_a_request_that_was_refused_is_served_after_a_restart_longer_than_the_grace(hold):
    hold.call.turned_away = [hold.backend]
    task = await hold.pick()
    hold.now = 60
    hold.backend.move(State.READY, "up")
    assert (await task)[0] is hold.backend


async def test_a_backend_that_was_busy_is_shunned_for_a_moment(hold):
    busy, other = hold.backend, hold.fleet.add("other", "")
    for backend in (busy, other):
        backend.move(State.READY, "up")
    hold.picker.standing.note_setback(FailedAttempt(busy, Failure(FailureKind.BUSY, ""), 0, at=0))

    for now, expected in [(0.9, {other}), (1.1, {busy, other})]:
        hold.now = now
        picked = [(await hold.picker.pick(hold.call))[0] for _ in range(2)]
        assert set(picked) == expected
        for backend in picked:
            hold.picker.leave(hold.call, backend)


async def test_the_grace_begins_where_the_restart_ends(hold):
    task = await hold.pick()
    hold.now = 60
    hold.backend.move(State.READY, "up")
    await task
    hold.backend.move(State.SLEEPING, "paused")
    hold.now = 69
    task = await hold.pick()
    assert not task.done()

    hold.now = 70
    hold.fleet.changed.fire()
    with pytest.raises(ProxyError) as caught:
        await task
    assert caught.value.code is Code.NO_HEALTHY_BACKEND
