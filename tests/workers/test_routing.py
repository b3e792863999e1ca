"""Several workers route as one would."""

import json

from proxy.apis.conversation import named
from proxy.apis.failures import Failure, FailureKind
from proxy.worker.history import FailedAttempt
from proxy.worker.scheduling.scheduler import Slot
from tests.forwarding.raw_http import request
from tests.forwarding.scripted import JSON
from tests.harness.waiting import eventually
from tests.workers.crew import both_workers, connect_to, crew  # noqa: F401


async def place(member, conversation=None, *, stays=False):
    begun = await member.begin(member.call(conversation=conversation))
    if not stays:
        begun.end()
    return begun.task.result().backend.name


async def test_idle_workers_do_not_all_begin_with_the_same_backend(crew):  # noqa: F811
    members = await crew.start(backends=3, routing={"policy": "round_robin"})
    for _ in range(4):
        assert len({await place(each) for each in members}) == 3


async def test_the_least_load_is_that_of_all_workers(crew):  # noqa: F811
    one, two, _ = await crew.start(backends=2)
    taken = await place(one, stays=True)
    assert taken not in [await place(two) for _ in range(3)]


async def test_a_displaced_conversation_finds_its_cache_through_another_worker(crew):  # noqa: F811
    one, two, three = await crew.start(backends=2)
    talk = named(b"talk")
    crowd = [await one.begin(one.call(conversation=talk)) for _ in range(4)]
    [home] = {each.task.result().backend.name for each in crowd}
    exile = await two.begin(two.call(conversation=talk))
    assert exile.task.result().backend.name != home
    for each in crowd:
        one.scheduler.free_room(each.task.result().backend)
    exile.end()
    await crew.settle()
    assert await place(three, talk) != home


async def test_a_conversation_at_home_sits_out_a_swing_in_any_worker(crew):  # noqa: F811
    one, two, _ = await crew.start(backends=2)
    talk = named(b"talk")
    home = await place(one, talk)
    await eventually(lambda: two.scheduler._balancer._places)
    for _ in range(4):
        one.scheduler.limiter.enter(one.fleet.find(home), is_limited=False)
    assert [await place(two, talk, stays=True) == home for _ in range(2)] == [True, False]


async def test_failures_and_successes_in_all_workers_make_one_streak(crew, monkeypatch):  # noqa: F811
    monkeypatch.setattr("proxy.policy.outliers.SHORTEST", 600)
    members = one, two, three = await crew.start(backends=2)

    async def fail(member):
        failure = Failure(FailureKind.ERROR, "")
        member.scheduler.note_failure(FailedAttempt(member.fleet.find("gpu-0"), failure, 0))
        await crew.settle()

    async def used():
        return [{await place(each), await place(each)} for each in members]

    await fail(one)
    await fail(two)
    three.scheduler.note_success(Slot(three.fleet.find("gpu-0"), 1))
    await crew.settle()
    for member in members:
        assert await used() == [{"gpu-0", "gpu-1"}] * 3
        await fail(member)
    assert await used() == [{"gpu-1"}] * 3


async def test_a_worker_that_never_saw_a_stored_response_knows_that_it_is_gone(stage):
    engines = await stage.simulators(2)
    proxy = await stage.serve(*engines, workers=2)
    one, other = await both_workers(proxy)
    async with connect_to(proxy, one) as maker, connect_to(proxy, other) as asker:
        made = await maker.ask(request("/v1/responses", b'{"input": "Hi", "max_output_tokens": 2}', [JSON]))
        backend = made.header("x-lifeline-backend")
        engines[int(backend[-1])].child.kill()
        await proxy.await_state("dead", backend)
        gone = await asker.ask(request(f"/v1/responses/{json.loads(made.body)['id']}", b"", method="GET"))
    assert (gone.status, gone.error["code"]) == (410, "response_gone")
