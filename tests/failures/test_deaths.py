"""Each form of death is found out and hidden, and nothing else is taken for one."""

import asyncio

import pytest

from tests.failures.clients import (
    APIS,
    HELLO,
    Clients,
    await_first_probe,
    error_of,
    one_on_each,
    post,
    route_of,
)

pytestmark = pytest.mark.usefixtures("forked_engines")

DEAD = "EngineCore encountered an issue. See stack trace (above) for the root cause."
STAYS = "--keep-alive-on-death"
PATIENT = {"stall_after": 60}
NO_BUDGET = {"budget_ratio": 0, "budget_per_second": 0}


@pytest.mark.parametrize(
    ("era", "fault"),
    [
        *((era, "die") for era in APIS),
        ("0.5", "die-as-400"),
        ("0.6", "die-empty-detail"),
        ("0.10", "die-health-ok"),
        *(("current", fault) for fault in ("die-in-200", "die-masked", "abort", "crash", "exit")),
    ],
)
async def test_requests_in_every_api_outlive_a_death_unseen(stage, era, fault):
    """The dead engine stays up where it can, so that no exit gives it away. Rescues need no budget."""
    flags = ("--era", era, STAYS, "--exit-delay", 60, "--health-lag", 0.2)
    engines = doomed, survivor = await stage.simulators(2, *flags)
    # Behind a /health that stays 200, an empty 500 is a live engine's error until the canaries have failed.
    proxy = await stage.serve(*engines, health=PATIENT, retry={} if fault == "die-health-ok" else NO_BUDGET)
    clients, direct = Clients(stage, proxy), Clients(stage, survivor)
    expected = {api: await direct.ask(api) for api in APIS[era]}
    sessions = await proxy.sessions()
    for engine in engines:
        await engine.fault("hang")
    asked = [
        (api, task)
        for api in APIS[era]
        for stream in (False, True)
        for task in await one_on_each(
            engines, [clients.ask(api, stream, extra_headers=each) for each in sessions]
        )
    ]

    await doomed.fault(fault)
    await survivor.fault("clear")

    assert [await task for _, task in asked] == [expected[api] for api, _ in asked]
    await proxy.await_metric("lifeline_requests_saved_total", len(asked) / 2)
    await proxy.await_state("dead", "backend-0")
    assert await proxy.history("backend-1") == ["ready"]


@pytest.mark.parametrize(("era", "fault"), [("0.5", "die"), ("0.10", "die-health-ok"), ("current", "abort")])
async def test_the_only_engine_is_restarted_when_it_stays_up_dead(stage, era, fault):
    proxy = await stage.run("--era", era, "--exit-delay", 60)
    clients = Clients(stage, proxy)
    expected = await clients.ask("chat")
    await proxy.fault("replica-0", fault, after_tokens=0)

    assert await clients.ask("chat", stream=True) == expected
    assert await proxy.metric("lifeline_engine_restarts_total") == 1


async def test_a_prompt_400_is_a_death_although_health_has_not_noticed(stage):
    engine = await stage.simulator("--era", "0.6", STAYS, "--health-lag", 600)
    proxy = await stage.serve(engine, retry={"max_attempts": 1})
    await await_first_probe(engine)
    await engine.fault("die-as-400", after_tokens=0)

    assert (await error_of(await post(proxy)))["code"] == "engine_dead"


async def test_an_engine_that_dies_idle_is_found_and_its_successor_is_used(stage):
    engine = await stage.simulator(STAYS)
    proxy = await stage.serve(engine)
    await engine.fault("die")
    await proxy.await_state("dead")

    engine.child.kill()
    await stage.simulator(port=engine.url.rpartition(":")[2])
    await proxy.await_state("ready")
    assert route_of(await post(proxy)) == (200, "backend-0", "1")


@pytest.mark.parametrize("era", ["0.5", "0.10", "current"])
async def test_no_failure_of_a_live_engine_is_taken_for_a_death(stage, era):
    proxy = await stage.run("--era", era, retry={"budget_per_second": 1000})
    engine, clients = await proxy.simulator("replica-0"), Clients(stage, proxy)
    expected = await clients.ask("chat")

    for fault in ("error", "error-plain", "error-empty", "cut", "abort-request", "paused"):
        for stream in (False, True):
            # In 0.10 a stream's error is a 400 frame, which from a live engine is the client's own.
            if (era, fault, stream) != ("0.10", "error", True):
                await engine.fault(fault, count=1)
                before = await engine.stat("requests")
                assert await clients.ask("chat", stream) == expected, fault
                assert await engine.stat("requests") == before + 2, fault

    await proxy.await_state("ready")
    assert set(await proxy.history("replica-0")) == {"ready", "suspect"}


@pytest.mark.parametrize("era", ["0.5", "current"])
async def test_a_clients_mistakes_pass_unchanged_whatever_words_they_echo(stage, era):
    proxy = await stage.run("--era", era, routing={"forward_unknown": True})
    engine = await proxy.simulator("replica-0")
    words = (DEAD, "AsyncEngineDeadError: Background loop has errored already.", "MQEngineDeadError")
    mistakes = [HELLO | {field: text} for text in words for field in ("messages", "max_tokens")]
    mistakes += [HELLO | {"temperature": -1}, HELLO | {"max_tokens": 0, "stream": True}]

    async def compare(body, path="/v1/chat/completions"):
        proxied, direct = await asyncio.gather(post(proxy, body, path), post(engine, body, path))
        assert (proxied.status, await proxied.text()) == (direct.status, await direct.text())
        assert proxied.headers["x-lifeline-attempts"] == "1"
        return await proxied.text()

    await asyncio.gather(*map(compare, mistakes))
    assert DEAD in await (await post(engine, HELLO | {"model": DEAD})).text()
    for text in words:  # The engine's 404 echoes the name, and is replaced by one that lists the models.
        unknown = await post(proxy, HELLO | {"model": text})
        assert (*route_of(unknown), (await error_of(unknown))["code"]) == (
            404,
            "replica-0",
            "1",
            "model_not_found",
        )
    if era == "current":
        in_stream = await compare({"prompt": [10**9], "stream": True}, "/v1/completions")
        assert in_stream.startswith('data: {"error"')
    assert await proxy.history("replica-0") == ["ready"]


async def test_an_engine_that_fails_everything_is_not_called_dead(stage):
    engine = await stage.simulator()
    proxy = await stage.serve(engine)
    await post(proxy)
    await engine.fault("error")

    assert (await error_of(await post(proxy)))["code"] == "engine_error"
    await engine.fault("clear")
    await proxy.await_state("ready")
    assert "dead" not in await proxy.history("backend-0")
