"""What happens to requests that find every engine full."""

import asyncio
import json

import pytest

from tests.failures.clients import HELLO, await_running, error_of, post, route_of
from tests.forwarding.conftest import start_engine  # noqa: F401
from tests.forwarding.scripted import answer
from tests.harness.processes import unused_port
from tests.harness.waiting import eventually


class Counter:
    """An engine that answers one request each time that it is told to."""

    def __init__(self, engine):
        self.engine, self.url, self._turns = engine, engine.url, asyncio.Semaphore(0)
        engine.script = self._answer

    @property
    def seen(self):
        return [json.loads(request.body)["user"] for request in self.engine.requests]

    def release(self, count):
        for _ in range(count):
            self._turns.release()

    async def _answer(self, peer, _request):
        await self._turns.acquire()
        await peer.send(answer())


@pytest.fixture
async def counter(start_engine):  # noqa: F811
    return Counter(await start_engine())


async def send(proxy, name):
    """Returns once Lifeline has it. The first letter of its name is its key."""
    before = await proxy.metric("lifeline_request_body_bytes")
    task = asyncio.create_task(post(proxy, {"user": name}, "/tokenize", headers={"x-api-key": name[0] * 8}))

    async def has_arrived():
        return task.done() or await proxy.metric("lifeline_request_body_bytes") != before

    await eventually(has_arrived)
    return task


async def assert_overloaded(task, setting):
    refusal = await task
    error = await error_of(refusal)
    assert (refusal.status, error["code"], error["retryable"]) == (429, "overloaded", True)
    assert setting in error["message"]
    assert int(refusal.headers["retry-after"]) >= 1


async def test_clients_take_turns_and_none_can_fill_the_queue_against_another(stage, counter):
    admission = {"max_concurrent": 1, "max_queued": 5}
    proxy = await stage.serve(counter, admission=admission, access={"keys": ["a" * 8, "b" * 8]})
    tasks = {name: await send(proxy, name) for name in ("a0", "a1", "a2", "a3", "a4", "a5", "a6")}
    await assert_overloaded(tasks.pop("a6"), "admission.max_queued")
    for newcomer, displaced in [("b-one", "a5"), ("b-two", "a4")]:
        tasks[newcomer] = await send(proxy, newcomer)
        await assert_overloaded(tasks.pop(displaced), "admission.max_queued")
    tasks.pop("a2").cancel()
    await proxy.await_metric("lifeline_requests_queued", 4)
    assert counter.seen == ["a0"]

    counter.release(5)
    assert {done.status for done in await asyncio.gather(*tasks.values())} == {200}
    assert counter.seen == ["a0", "a1", "b-one", "a3", "b-two"]
    for gauge in ("requests_queued", "requests_in_flight", "request_body_bytes"):
        await proxy.await_metric(f"lifeline_{gauge}", 0)


async def test_the_queue_has_a_deadline_and_a_reload_can_make_room(stage, counter):
    proxy = await stage.serve(counter, admission={"max_concurrent": 1, "queue_timeout": 0.2})
    first = await send(proxy, "first")
    await assert_overloaded(await send(proxy, "late"), "admission.queue_timeout")

    await proxy.reconfigure(admission={"max_concurrent": 1})
    second = await send(proxy, "second")
    await proxy.await_metric("lifeline_requests_queued", 1)
    await proxy.reconfigure(admission={"max_concurrent": 2})
    await eventually(lambda: counter.seen == ["first", "second"])
    counter.release(2)
    assert ((await first).status, (await second).status) == (200, 200)


async def test_a_key_has_its_own_limit(stage, counter):
    proxy = await stage.serve(counter, access={"keys": [{"key": "a" * 8, "max_concurrent": 1}, "b" * 8]})
    first = await send(proxy, "a0")
    await assert_overloaded(await send(proxy, "a1"), "access.keys.max_concurrent")
    counter.release(3)
    assert (await first).status == 200
    assert [(await (await send(proxy, name))).status for name in ("a2", "b0")] == [200, 200]


async def test_a_death_loses_neither_the_running_nor_the_queued(stage):
    engines = await stage.simulators(2)
    proxy = await stage.serve(*engines, admission={"max_concurrent": 2})
    await engines[0].fault("die", after_tokens=10)
    answers = await asyncio.gather(*(post(proxy, {"prompt": f"{n}"}, "/v1/completions") for n in range(16)))
    assert {route_of(answer)[:2] for answer in answers} == {(200, "backend-1")}
    assert await proxy.metric("lifeline_requests_saved_total") >= 1


async def test_only_so_many_are_held(stage):
    engine = await stage.simulator()
    proxy = await stage.serve(engine, hold={"max_requests": 2, "grace": 60})
    engine.child.kill()
    await proxy.await_state("dead")
    held = [await send(proxy, name) for name in ("one", "two")]
    await assert_overloaded(await send(proxy, "three"), "hold.max_requests")
    for task in held:
        assert task.cancel()
    await proxy.await_metric("lifeline_requests_held", 0)


ENDLESS = HELLO | {"max_tokens": 100_000, "ignore_eos": True}


async def occupy(proxy, engine, body=ENDLESS, session=None):
    task = asyncio.create_task(post(proxy, body, headers=session))
    await await_running(1, engine)
    return task


@pytest.mark.parametrize(("fault", "attempts"), [("busy", "2"), ("error", "3")])
async def test_a_full_replica_is_waited_for_rather_than_a_failing_one(stage, fault, attempts):
    sound, failing = await stage.simulators(2)
    proxy = await stage.serve(sound, failing, admission={"max_concurrent": 1, "max_queued": 1})
    occupant = await occupy(proxy, sound, session=await proxy.session_on("backend-0"))
    await failing.fault(fault, count=1000)
    waiting = asyncio.create_task(post(proxy))
    await eventually(lambda: failing.stat("requests"))

    async def has_settled():
        tries, queued = await failing.stat("requests"), await proxy.metric("lifeline_requests_queued")
        return (tries, queued) == (int(attempts) - 1, 1)

    await eventually(has_settled, 10)
    if fault == "busy":
        await assert_overloaded(post(proxy), "admission.max_queued")
    occupant.cancel()
    assert route_of(await waiting) == (200, "backend-0", attempts)


async def test_the_queue_moves_on_when_a_busy_replica_is_trusted_again(stage):
    full, busy = await stage.simulators(2)
    proxy = await stage.serve(full, busy, admission={"max_concurrent": 1})
    occupant = await occupy(proxy, full, session=await proxy.session_on("backend-0"))
    await busy.fault("busy", count=1)
    refused = asyncio.create_task(post(proxy))
    await proxy.await_metric("lifeline_requests_queued", 1)
    async with asyncio.timeout(30):
        assert route_of(await post(proxy)) == (200, "backend-1", "1")
    occupant.cancel()
    assert route_of(await refused) == (200, "backend-0", "2")


async def test_time_on_hold_does_not_count_as_time_in_the_queue(stage):
    port, patience = unused_port(), 3
    engine = await stage.simulator(port=port)
    admission = {"max_concurrent": 1, "queue_timeout": patience}
    proxy = await stage.serve(engine, admission=admission, hold={"grace": 60})
    occupant = await occupy(proxy, engine)
    queued = [asyncio.create_task(post(proxy, HELLO | {"max_tokens": 2})) for _ in range(4)]
    await proxy.await_metric("lifeline_requests_queued", 4)
    engine.child.kill()
    await proxy.await_metric("lifeline_requests_held", 5)
    occupant.cancel()
    await asyncio.sleep(patience)
    await stage.simulator(port=port)
    assert [done.status for done in await asyncio.gather(*queued)] == [200] * 4


async def test_a_fallback_has_its_own_time_in_the_queue(stage):
    big, small = [await stage.simulator("--served-model-name", name) for name in ("big", "small")]
    admission = {"max_concurrent": 1, "queue_timeout": 1.5}
    proxy = await stage.serve(big, small, admission=admission, routing={"fallbacks": {"big": "small"}})
    on_small = await occupy(proxy, small, ENDLESS | {"model": "small"})
    on_big = await occupy(proxy, big, ENDLESS | {"model": "big"})
    waiting = asyncio.create_task(post(proxy, HELLO | {"model": "big"}))
    await proxy.await_metric("lifeline_model_fallbacks_total", 1)
    on_small.cancel()
    assert route_of(await waiting) == (200, "backend-1", "1")
    on_big.cancel()


async def test_what_asks_nothing_of_the_model_does_not_queue(stage):
    engine = await stage.simulator("--allowed-origins", '["*"]')
    proxy = await stage.serve(engine, admission={"max_concurrent": 1, "max_queued": 0})
    stored = await (await post(proxy, {"input": "Hi", "max_output_tokens": 2}, "/v1/responses")).json()
    occupant = await occupy(proxy, engine)
    preflight = {"origin": "https://app.example", "access-control-request-method": "POST"}
    for method, path, status in [
        ("GET", "/ping", 200),
        ("GET", "/version", 200),
        ("GET", f"/v1/responses/{stored['id']}", 200),
        ("POST", "/v1/responses/resp_unknown/cancel", 404),
        ("OPTIONS", "/v1/completions", 200),
        ("POST", "/v1/completions", 429),
    ]:
        async with stage.http.request(method, proxy.url + path, headers=preflight) as reply:
            assert (reply.status, "x-lifeline-backend" in reply.headers) == (status, status != 429), path
    occupant.cancel()
