"""An engine dies while many requests are in their prefill, so that all of them are suspects."""

import asyncio

import pytest

from tests.harness.streams import CHAT, hear
from tests.harness.waiting import eventually
from tests.poison.cast import POISON, broken, deaths, fragile, refusal, spread
from tests.resume.asks import chat
from tests.sidecar.talk import HOP

pytestmark = pytest.mark.usefixtures("forked_engines")


async def front(stage, count, *flags):
    engines = await stage.simulators(count, *flags)
    proxy = await stage.serve(*engines)
    await proxy.await_features(count)
    return engines, proxy


async def begin(stage, proxy, bodies):
    asks = zip(bodies, await spread(proxy, len(bodies)), strict=True)
    streams = asyncio.gather(*(hear(stage.http, proxy, CHAT, body, headers=each) for body, each in asks))
    await proxy.await_metric("lifeline_backend_requests_in_flight", len(bodies))
    return streams


def questions(count):
    return [chat(f"Question {number}", max_tokens=5) for number in range(count)]


@pytest.mark.parametrize("bodies", [questions(12), questions(1) * 12], ids=["different", "copies"])
async def test_after_one_death_the_suspects_go_on_together(stage, bodies):
    (doomed, survivor), proxy = await front(stage, 2, "--prefill-delay", 3)
    streams = await begin(stage, proxy, bodies)
    await doomed.fault("crash")

    async def the_rescued_run_together():
        stats = await survivor.stats()
        return stats["requests"] == len(bodies) and stats["running"] >= len(bodies) / 2

    await eventually(the_rescued_run_together)
    assert [heard.error for heard in await streams] == [None] * len(bodies)


async def test_the_last_to_arrive_kills_two_although_the_others_join_it(stage):
    """It needs longer than its head start, so they are on the engine when it kills again."""
    flags = *fragile(after_tokens=1), "--prefill-delay", 0.7, "--token-delay", 0.2
    proxy = await stage.run(*flags)
    await proxy.await_features(1)
    streams = await begin(stage, proxy, questions(3))
    assert (await refusal(stage.openai(proxy), **POISON, stream=True)).code == "request_quarantined"
    assert [heard.error for heard in await streams] == [None] * 3
    assert await deaths(proxy) == 2


async def test_one_that_hides_among_later_arrivals_kills_three_at_most(stage):
    """The turns of the suspects take longer than `max_wait`, which must not bring them together."""
    flags = *fragile(after_tokens=1), "--prefill-delay", 0.7, "--token-delay", 0.2
    proxy = await stage.run(*flags, poison={"max_wait": 0.8})
    await proxy.await_features(1)
    poison = asyncio.ensure_future(refusal(stage.openai(proxy), **POISON, stream=True))
    await proxy.await_metric("lifeline_backend_requests_in_flight", 1)
    others = await asyncio.gather(*(hear(stage.http, proxy, CHAT, body) for body in questions(3)))
    assert (await poison).code == "request_quarantined"
    assert [heard.error for heard in others] == [None] * 3
    assert await deaths(proxy) <= 3
    assert await proxy.metric("lifeline_quarantined_requests") == 1


async def test_a_stream_that_kills_late_is_stopped_at_the_third_death(stage):
    engines, proxy = await front(stage, 4, *fragile(after_tokens=8), "--token-delay", 0.02)
    assert (await refusal(stage.openai(proxy), **POISON, stream=True)).code == "request_quarantined"
    assert await broken(engines) == 3


async def test_one_that_kills_late_does_not_escape_by_giving_up_its_retries(stage):
    engines, proxy = await front(stage, 4, *fragile(after_tokens=8), "--token-delay", 0.02)
    client = stage.openai(proxy)
    errors = [await refusal(client, **POISON, stream=True, extra_headers=HOP) for _ in range(4)]
    assert [error.code for error in errors] == ["engine_dead"] * 3 + ["request_quarantined"]
    assert await broken(engines) == 3


@pytest.mark.parametrize("faults", [("crash", "crash"), ("die", "crash")], ids="-".join)
async def test_two_deaths_that_something_else_explains_convict_nobody(stage, faults):
    engines, proxy = await front(stage, 3, "--prefill-delay", 2)
    stream = await begin(stage, proxy, questions(1))
    for fault in faults:

        async def holder():
            return [engine for engine in engines if await engine.stat("requests")]

        [victim] = await eventually(holder)
        await asyncio.sleep(0.6)  # A SIGKILL at the very moment of arrival would point to the request.
        engines.remove(victim)
        await victim.fault(fault)
    assert (await stream)[0].error is None
