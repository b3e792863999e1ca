"""Nine things that look like a hang. Each lasts well beyond `hung_after`, and none may cause a restart."""

import asyncio
import os
import signal

import pytest

from tests.failures.clients import HELLO, await_first_probe, await_running, post, route_of
from tests.harness.waiting import eventually

pytestmark = pytest.mark.usefixtures("forked_engines")

HEALTH = {"stall_after": 1, "hung_after": 2}
ORDEAL = 3.5
TOKEN_DELAY = 0.05
LONG = HELLO | {"ignore_eos": True, "max_tokens": int(ORDEAL / TOKEN_DELAY)}
ENDLESS = LONG | {"stream": True, "max_tokens": 900_000}
ANSWERED = (200, "replica-0", "1")
CHAT = "/v1/chat/completions"


@pytest.fixture
async def start(stage):
    started = []

    async def start(*flags, warm=True, **health):
        proxy = await stage.run("--token-delay", TOKEN_DELAY, *flags, health=HEALTH | health)
        started.append(proxy)
        if warm:
            # From here on, the patience with an engine's first request no longer protects it.
            assert route_of(await post(proxy, HELLO | {"max_tokens": 1})) == ANSWERED
        return proxy, await proxy.simulator("replica-0")

    yield start
    [proxy] = started
    await proxy.await_state("ready")
    assert "dead" not in await proxy.history("replica-0")


async def test_a_saturated_queue(start):
    """No byte comes back and the canary queues, so only the token counters show progress."""
    proxy, _ = await start("--max-num-seqs", 1)
    answers = await asyncio.gather(
        post(proxy, LONG), *(post(proxy, LONG | {"max_tokens": 1}) for _ in range(8))
    )
    assert set(map(route_of, answers)) == {ANSWERED}


async def test_a_long_prefill(start):
    """Only the KV usage shows progress."""
    proxy, _ = await start("--prefill-delay", ORDEAL)
    assert route_of(await post(proxy, HELLO | {"max_tokens": 1, "stream": True})) == ANSWERED
    assert "suspect" not in await proxy.history("replica-0")


async def test_a_slow_health_check_while_tokens_flow(start):
    proxy, engine = await start("--disable-log-stats", "--max-num-seqs", 1, timeout=0.3)
    await engine.fault("slow-health")
    assert (await (await post(proxy, LONG | {"stream": True})).text()).endswith("[DONE]\n\n")
    await engine.fault("clear")


@pytest.mark.parametrize(
    "only_witness", [("--max-num-seqs", 1), ("--disable-log-stats",)], ids=["counters", "canary"]
)
async def test_a_parser_that_holds_back_output(start, only_witness):
    held = LONG["max_tokens"]
    proxy, _ = await start("--tokens-per-event", held, *only_witness)
    response = await post(proxy, LONG | {"stream": True, "max_tokens": 2 * held})
    assert route_of(response) == ANSWERED
    assert (await response.text()).endswith("[DONE]\n\n")


async def test_a_slow_reader(start):
    """The stream keeps the engine's only seat, so a canary would go unanswered."""
    proxy, engine = await start("--token-delay", 0, "--max-num-seqs", 1)
    async with proxy.http.post(proxy.url + CHAT, json=ENDLESS) as response:
        counts = []

        async def has_stood_still():
            counts.append(await engine.stat("tokens"))
            await asyncio.sleep(ORDEAL / 7)
            return counts[-8:] == counts[-1:] * 8

        await eventually(has_stood_still)

        while await engine.stat("tokens") == counts[-1]:
            assert b'"error"' not in await response.content.readexactly(2**16)


@pytest.mark.parametrize(
    ("flags", "fault"),
    [((), "sleep"), (("--era", "0.10"), "sleep"), ((), "paused")],
    ids=["asleep", "asleep with no gauge", "paused"],
)
async def test_a_sleeping_or_paused_engine(stage, flags, fault):
    proxy = await stage.run(*flags, health=HEALTH, hold={"grace": 60})
    engine = await proxy.simulator("replica-0")
    await post(proxy)
    await engine.fault(fault)
    task = asyncio.create_task(post(proxy))
    await proxy.await_state("sleeping")
    await asyncio.sleep(ORDEAL)

    await engine.fault("clear")

    assert route_of(await task) == ANSWERED
    await proxy.await_state("ready")
    assert "dead" not in await proxy.history("replica-0")


async def test_an_engine_with_no_metrics(start):
    """Nothing at all shows progress, and a warning says so."""
    proxy, _ = await start("--disable-log-stats", "--max-num-seqs", 1)
    assert route_of(await post(proxy, LONG)) == ANSWERED
    assert (await proxy.log_text()).count("without engine metrics") == 1


async def test_a_first_request_that_compiles(start):
    """Lifeline's own canary came first, and compiled nothing."""
    proxy, engine = await start(warm=False)
    await await_first_probe(engine)
    await engine.fault("hang", after_tokens=0)
    task = asyncio.create_task(post(proxy, HELLO | {"max_tokens": 1}))
    await proxy.await_state("suspect")
    await asyncio.sleep(ORDEAL - HEALTH["stall_after"])

    await engine.fault("clear")

    assert route_of(await task) == ANSWERED


async def test_a_pause_of_lifeline_itself(start):
    """The engine is frozen too, as in a paused machine, and has a canary waiting when Lifeline wakes."""
    proxy, engine = await start(hung_after=3, timeout=1)
    await engine.fault("hang")
    task = asyncio.create_task(post(proxy, HELLO | {"max_tokens": 1}))
    await await_running(1, engine)
    await proxy.await_state("suspect")

    os.killpg(proxy.pid, signal.SIGSTOP)
    await asyncio.sleep(ORDEAL)
    os.killpg(proxy.pid, signal.SIGCONT)
    await proxy.states()
    await engine.fault("clear")

    assert route_of(await task) == ANSWERED
