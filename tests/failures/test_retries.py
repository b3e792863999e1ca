"""Where a failed request goes next, how often, and when it must not."""

import asyncio

from tests.failures.clients import HELLO, TOOLS, await_running, error_of, one_on_each, post, route_of

RESPONSE = {"model": "simulated", "input": "Hello"}
MCP = {"type": "mcp", "server_label": "shop", "server_url": "http://shop.invalid"}


async def test_under_least_loaded_a_retry_goes_to_the_least_loaded_replica(stage):
    engines = await stage.simulators(3)
    proxy = await stage.serve(*engines, health={"stall_after": 60}, routing={"policy": "least_loaded"})
    for engine in engines:
        await engine.fault("hang")
    tasks = await one_on_each(engines, [post(proxy) for _ in engines])
    await engines[2].fault("clear")
    _, waiting = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)

    await engines[0].fault("crash")

    [retried], [stuck] = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
    assert route_of(await retried) == (200, "backend-2", "2")
    await engines[1].fault("clear")
    assert route_of(await stuck) == (200, "backend-1", "1")


async def test_attempts_are_limited_and_other_replicas_come_first(stage):
    engines = await stage.simulators(3)
    proxy = await stage.serve(*engines)
    for engine in engines:
        await engine.fault("error", count=100)

    response = await post(proxy)

    tried = [attempt["backend"] for attempt in (await error_of(response))["attempts"]]
    assert (response.status, len(tried), len(set(tried[:3]))) == (502, 4, 3)
    assert sum([await engine.stat("requests") for engine in engines]) == 4


async def test_the_budget_limits_retries_of_errors_but_not_rescues(stage):
    engine = await stage.simulator()
    proxy = await stage.serve(engine, retry={"budget_ratio": 0, "budget_per_second": 0.001})
    statuses = []
    for fault in ("error", "error", "cut", "abort-request"):
        await engine.fault(fault, count=1)
        response = await post(proxy)
        statuses.append((response.status, await engine.stat("requests")))

    assert statuses == [(200, 2), (502, 3), (200, 5), (200, 7)]
    assert await proxy.metric("lifeline_retry_budget_exhausted_total") == 1


async def test_a_busy_replica_is_passed_over_and_not_suspected(stage):
    engines = await stage.simulators(2)
    proxy = await stage.serve(*engines)
    sessions = [await proxy.session_on("backend-0") for _ in range(3)]
    await engines[0].fault("busy")
    assert {route_of(await post(proxy, headers=each))[:2] for each in sessions} == {(200, "backend-1")}
    assert await engines[0].stat("requests") > 0

    await engines[1].fault("busy")
    response = await post(proxy, HELLO | {"stream": True})

    error = await error_of(response)
    assert (response.status, error["code"], len(error["attempts"])) == (429, "overloaded", 2)
    assert (response.headers["x-should-retry"], response.headers["retry-after"]) == ("true", "1")
    assert await proxy.history("backend-0") == await proxy.history("backend-1") == ["ready"]


async def test_a_refused_connection_costs_no_attempt_even_with_side_effects(stage):
    engines = await stage.simulators(2)
    # So slow a poll that a request finds the closed port first.
    proxy = await stage.serve(*engines, retry={"max_attempts": 1}, health={"interval": 60})
    sessions = await proxy.sessions()
    engines[0].child.kill()
    for session in sessions:
        response = await post(proxy, RESPONSE | {"background": True}, "/v1/responses", headers=session)
        assert route_of(response) == (200, "backend-1", "1")
    await proxy.await_state("dead", "backend-0")


async def test_a_request_with_side_effects_is_sent_once(stage):
    engine = await stage.simulator(*TOOLS)
    proxy = await stage.serve(engine)
    function = {"type": "function", "name": "f", "parameters": {}}

    for fields, sent in [
        ({"tools": [MCP]}, 1),
        ({"background": True, "stream": True}, 1),
        ({"tools": [function]}, 2),
    ]:
        await engine.fault("error-plain", count=1)
        before = await engine.stat("requests")
        response = await post(proxy, RESPONSE | fields, "/v1/responses")
        assert (response.status, await engine.stat("requests") - before) == ({1: 502, 2: 200}[sent], sent)


async def test_a_death_under_side_effects_is_not_retried_by_anyone(stage):
    engines = await stage.simulators(2, *TOOLS)
    proxy = await stage.serve(*engines, health={"stall_after": 60})
    for engine in engines:
        await engine.fault("hang")
    task = asyncio.create_task(post(proxy, RESPONSE | {"tools": [MCP]}, "/v1/responses"))
    await await_running(1, *engines)
    doomed, other = engines if await engines[0].stat("running") else engines[::-1]

    await other.fault("clear")
    await doomed.fault("die")

    response = await task
    error = await error_of(response)
    assert (response.status, error["code"], error["retryable"]) == (503, "engine_dead", False)
    assert (response.headers["x-should-retry"], response.headers.get("retry-after")) == ("false", None)
    assert "may have taken effect" in error["message"]
    assert await other.stat("requests") == 0


async def test_an_engine_that_fails_every_answer_midway_is_passed_over(stage):
    """Its tokens show it alive, and half the conversations are its own."""
    broken, sound = await stage.simulators(2)
    proxy = await stage.serve(broken, sound)
    sessions = [await proxy.session_on(f"backend-{number % 2}") for number in range(30)]
    await broken.fault("error", after_tokens=5)
    client = stage.openai(proxy)
    for number, session in enumerate(sessions):
        await client.chat.completions.create(
            model="simulated",
            messages=[{"role": "user", "content": f"{number}"}],
            max_tokens=8,
            extra_headers=session,
        )
    assert 3 <= await broken.stat("requests") < 12
