"""Each limit holds for all workers together."""

import asyncio
import os
import subprocess
import sys
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from time import monotonic
from types import SimpleNamespace

import pytest

from proxy.apis.errors import ProxyError
from proxy.apis.failures import Failure, FailureKind
from proxy.config import Settings
from proxy.diagnose.diagnosis import Diagnosis, Scope
from proxy.link.cells import HEARTBEAT
from proxy.link.table import Table
from proxy.policy.admission import room_to_leave
from proxy.policy.retry import RetryBudget
from proxy.policy.state import State
from proxy.worker.history import FailedAttempt
from proxy.worker.response.buffers import Buffers, Share
from proxy.worker.scheduling.pacer import Pacer
from tests.admission.test_queue import Counter
from tests.forwarding.conftest import start_engine  # noqa: F401
from tests.forwarding.raw_http import request
from tests.harness.fleets import private_tables
from tests.harness.waiting import eventually
from tests.workers.crew import both_workers, connect_to, crew, unlinked_peers  # noqa: F401

MIB = 2**20


def tokenize(user, padding=0):
    """The first letter of its name is its key."""
    body = b'{"user": "%s"}' % user.encode() + b" " * padding
    return request("/tokenize", body, [("x-api-key", user[0] * 8)])


async def test_real_workers_share_each_limit_and_a_killed_ones_share_is_freed(stage, start_engine):  # noqa: F811
    counter = Counter(await start_engine())
    proxy = await stage.serve(
        counter,
        workers=2,
        admission={"max_concurrent": 1, "max_queued": 1},
        access={"keys": [{"key": "a" * 8, "max_concurrent": 1}, "b" * 8]},
        limits={"max_body": 1000, "max_total_bodies": 1000},
    )
    one, other = await both_workers(proxy)
    async with AsyncExitStack() as stack:
        running, late, waiting, refused = [
            await stack.enter_async_context(connect_to(proxy, worker)) for worker in (one, one, other, other)
        ]
        await running.send(tokenize("a0", 600))
        await eventually(lambda: counter.seen == ["a0"])
        await waiting.send(tokenize("b0"))
        await proxy.await_metric("lifeline_requests_queued", 1)
        assert "admission.max_queued" in (await late.ask(tokenize("b1"))).error["message"]
        assert "access.keys.max_concurrent" in (await refused.ask(tokenize("a1"))).error["message"]
        assert "limits.max_total_bodies" in (await refused.ask(tokenize("b2", 600))).error["message"]

        control = proxy.control
        control.suspend()
        one.kill()
        await eventually(lambda: counter.seen == ["a0", "b0"])
        assert proxy.control == control
        control.resume()
        counter.release(3)
        assert (await waiting.read_message()).status == 200
        assert (await waiting.ask(tokenize("a2", 600))).status == 200


RACER = """
import os, sys
from proxy.link.table import Table
from proxy.worker.shared.count import SharedCount
table = Table(int(sys.argv[1]), int(sys.argv[2]))
count, holders, taken = SharedCount(table, 8), SharedCount(table, 9), 0
table.own[10] = 1
while table.total(10) < 2:
    os.sched_yield()
while taken < 20_000:
    if count.take(1):
        taken += 1
        holders.add(1)
        if holders.total > 1:
            table.own[11] += 1
        holders.add(-1)
        count.add(-1)
"""


def test_two_processes_that_race_for_the_last_place_never_both_get_it():
    descriptor = Table.create()
    table = Table(descriptor, 0)
    table.use_rows_up_to(2)
    argv = [sys.executable, "-c", RACER, str(descriptor)]
    racers = [subprocess.Popen([*argv, row], pass_fds=[descriptor]) for row in "12"]
    try:
        assert [racer.wait(60) for racer in racers] == [0, 0]
    finally:
        for racer in racers:
            racer.kill()
        os.close(descriptor)
    assert table.total(11) == 0


async def order_of(crew, running, waiting):  # noqa: F811
    """Ends each request in turn, and names those that get the room."""
    order = []
    while waiting:
        running.end()
        [name] = await eventually(lambda: [name for name, each in waiting.items() if each.task.done()])
        order.append(name)
        running = waiting.pop(name)
        await crew.settle()
    return order


async def refusal_of(begun):
    with pytest.raises(ProxyError) as caught:
        await asyncio.wait_for(begun.task, 10)
    return caught.value.message


async def test_rescues_go_first_and_clients_take_turns_whichever_worker_has_them(crew):  # noqa: F811
    one, two, three = await crew.start(max_concurrent=1)
    running = await one.begin()
    places = {"a1": two, "a2": one, "a3": two, "a4": three, "b1": one, "b2": three}
    waiting = {name: await worker.begin(worker.call(name[0])) for name, worker in places.items()}
    call = three.call()
    call.note_failure(FailedAttempt(three.fleet.backends[0], Failure(FailureKind.DEAD, ""), 0))
    waiting["rescue"] = await three.begin(call)
    assert await order_of(crew, running, waiting) == ["rescue", "a1", "b1", "a2", "b2", "a3", "a4"]


async def test_a_newcomer_leaves_the_room_to_one_that_waits_in_another_worker(crew):  # noqa: F811
    one, two, _ = await crew.start(max_concurrent=1)
    running, waiting = await one.begin(), await two.begin()
    crew.cut()
    running.end()
    newcomer = await one.begin()
    await asyncio.wait_for(waiting.task, 10)
    assert await order_of(crew, waiting, {"newcomer": newcomer}) == ["newcomer"]


async def test_one_clients_requests_keep_their_order_with_no_word_from_control(crew):  # noqa: F811
    one, two, _ = await crew.start(max_concurrent=1)
    running = await one.begin()
    waiting = {name: await each.begin() for name, each in {1: one, 2: two, 3: one, 4: one, 5: two}.items()}
    crew.cut()
    assert await order_of(crew, running, waiting) == [1, 2, 3, 4, 5]


async def test_nobody_leaves_room_for_a_request_that_would_not_take_it(crew):  # noqa: F811
    one, two, _ = await crew.start(backends=2, max_concurrent=1)
    running = await one.begin()
    [free] = [each for each in two.fleet.backends if each.name != running.task.result().backend.name]
    call = two.call()
    call.history.rule_out(free)
    waiting, newcomer = await two.begin(call), await one.begin()
    assert newcomer.task.result().backend.name == free.name
    assert await order_of(crew, running, {"waiting": waiting}) == ["waiting"]


async def test_a_frozen_workers_waiters_lose_their_turns_and_their_places(crew, monkeypatch):  # noqa: F811
    one, frozen, _ = await crew.start(max_concurrent=1, admission={"max_queued": 1})
    running, stuck = await one.begin(), await frozen.begin()
    monkeypatch.setattr(frozen.scheduler.queue, "admit", lambda: None)
    assert "admission.max_queued" in await refusal_of(await one.begin())
    frozen.table.own[HEARTBEAT] = monotonic() - 2
    assert await order_of(crew, running, {"next": await one.begin()}) == ["next"]
    stuck.task.cancel()


async def test_a_client_cannot_fill_the_queue_against_one_in_another_worker(crew):  # noqa: F811
    one, two, _ = await crew.start(max_concurrent=1, admission={"max_queued": 3})
    running = await one.begin()
    waiting = {name: await one.begin() for name in ("a1", "a2", "a3")}
    assert "admission.max_queued" in await refusal_of(await two.begin())
    waiting["b1"] = await two.begin(two.call("b"))
    assert "admission.max_queued" in await refusal_of(waiting.pop("a3"))
    assert await order_of(crew, running, waiting) == ["a1", "b1", "a2"]


def test_a_long_queue_in_another_worker_keeps_at_most_a_quarter_of_an_engine_idle():
    assert [room_to_leave(ahead, 64) for ahead in (0, 3, 1000)] == [0, 3, 16]
    assert room_to_leave(1000, 2) >= 2


async def test_only_so_many_are_held_in_all(crew):  # noqa: F811
    one, two, three = await crew.start(hold={"max_requests": 2, "grace": 60})
    crew.fleet.backends[0].change_state(State.SLEEPING, "paused")
    await crew.settle()
    held = [await one.begin(), await two.begin()]
    assert "hold.max_requests" in await refusal_of(await three.begin())
    crew.fleet.backends[0].change_state(State.READY, "up")
    await asyncio.gather(*(each.task for each in held))


async def test_an_engine_out_of_descriptors_gets_one_limit_for_all(crew):  # noqa: F811
    members = one, two, _ = await crew.start()

    def limits():
        return [each.scheduler.limiter.limit(each.fleet.backends[0]) for each in members]

    found = Diagnosis("fd_exhaustion", "", Scope.REPLICA, "", "")
    for backend in (each.fleet.backends[0] for each in members):
        backend._snapshot = replace(backend.snapshot, diagnosis=found)
    sent_at = monotonic()
    for member, load in [(one, 8), (two, 3)]:  # The second was in the same crowd, and halves nothing.
        assert member.scheduler.limiter.lower_limit_if_crowded(member.fleet.backends[0], sent_at, load)
        await crew.settle()
        assert limits() == [4, 4, 4]


async def test_a_rescue_gets_the_permit_that_another_worker_gives_back():
    one, other = (Pacer(1, peers, column=4) for peers in unlinked_peers(2))
    first = await one.acquire(stream=True)
    second = asyncio.create_task(other.acquire(stream=True))
    await asyncio.sleep(0)
    assert not second.done()
    first.release()
    (await asyncio.wait_for(second, 10)).release()


def test_workers_earn_and_spend_one_retry_budget():
    tables = private_tables(2)
    one, other = (RetryBudget(0.2, 3, each.own_column(2), partial(each.columns, 2)) for each in tables)
    for _ in range(50):
        one.deposit(100)
    assert sum(other.withdraw(101) for _ in range(6)) == 6
    assert sum(each.withdraw(101) for _ in range(50) for each in (one, other)) == 4 + 3

    tables[0].clear(1)  # The other has spent what this one had earned, and owes nothing for that.
    assert sum(other.withdraw(102) for _ in range(50)) == 3


class Answers:
    def __init__(self):
        live = SimpleNamespace(settings=Settings(limits={"max_total_answers": "100MiB"}))
        self.peers, self.evicted = unlinked_peers(2), []
        self.buffers = [Buffers(live, each) for each in self.peers]

    def add(self, worker, name, size, *, is_behind=False):
        share = Share(self.buffers[worker], partial(self.evicted.append, name))
        share.set_behind(is_behind)
        share.set_kept(size * MIB)
        return share


async def test_the_answer_that_gives_way_may_be_in_another_worker():
    answers = Answers()
    answers.add(0, "stalled", 20, is_behind=True)
    slow = answers.add(1, "slow", 5, is_behind=True)
    answers.add(0, "large", 60)
    assert not answers.buffers[1].may_collect(MIB)
    assert [answers.buffers[1].may_record(size) for size in (MIB // 2, MIB)] == [True, False]
    reader = answers.add(1, "reader", 20)
    assert await eventually(lambda: answers.evicted) == ["stalled"]

    slow.close()
    reader.set_kept(45 * MIB)
    await eventually(lambda: len(answers.evicted) > 1)
    assert answers.evicted == ["stalled", "large"]


async def test_what_a_frozen_worker_keeps_costs_no_other_request_its_answer():
    answers = Answers()
    answers.add(0, "frozen", 45)
    answers.peers[0].table.own[HEARTBEAT] = monotonic() - 2
    reader = answers.add(1, "reader", 60)
    assert answers.evicted == []
    reader.set_kept(101 * MIB)
    assert answers.evicted == ["reader"]
