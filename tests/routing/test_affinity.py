"""Where the turns of a conversation go, seen from outside."""

import asyncio
from collections import Counter

from tests.failures.clients import await_running, post

SYSTEM = "You are a careful assistant. " * 400


def turn(topic, number):
    messages = [{"role": "user", "content": f"Tell me about {topic}."}]
    for earlier in range(number):
        messages += [
            {"role": "assistant", "content": f"Fact {earlier}."},
            {"role": "user", "content": "More."},
        ]
    return messages


def chat(topic, number=0, **fields):
    return {
        "messages": [{"role": "system", "content": SYSTEM}, *turn(topic, number)],
        "max_tokens": 1,
        **fields,
    }


async def backend_of(proxy, body, path="/v1/chat/completions", **options):
    answer = await post(proxy, {"model": "simulated"} | body, path, **options)
    assert answer.status == 200, await answer.text()
    return answer.headers["x-lifeline-backend"]


async def places(proxy, number):
    return [await backend_of(proxy, chat(topic, number)) for topic in range(40)]


async def test_lifelines_agree_on_each_conversation_and_a_death_moves_only_its_share(stage):
    engines = await stage.simulators(3)
    backends = [{"name": name, "url": engine.url} for name, engine in zip("abc", engines, strict=True)]
    first, second = [await stage.lifeline("serve", backends=order) for order in (backends, backends[::-1])]
    homes = await places(first, 0)
    assert set(homes) == set("abc")
    assert await places(second, 1) == await places(first, 2) == homes

    engines[0].child.kill()
    await first.await_state("dead", "a")
    moves = {(old, new) for old, new in zip(homes, await places(first, 3), strict=True) if old != new}
    assert {old for old, _ in moves} == {"a"}


async def test_each_way_of_naming_a_conversation_holds_it_together(stage):
    proxy = await stage.serve(*await stage.simulators(3))

    def cached(messages):  # As Anthropic's clients mark the latest turn.
        part = {"type": "text", "text": messages[-1]["content"], "cache_control": {"type": "ephemeral"}}
        return [*messages[:-1], {"role": "user", "content": [part]}]

    ways = [
        lambda name, n: backend_of(proxy, chat(n), headers={"x-session-id": f"session {name}"}),
        lambda name, n: backend_of(proxy, chat(n, prompt_cache_key=f"key {name}")),
        lambda name, n: backend_of(
            proxy, {"system": SYSTEM, "messages": cached(turn(name, n)), "max_tokens": 1}, "/v1/messages"
        ),
        lambda name, n: backend_of(
            proxy, {"instructions": SYSTEM, "input": turn(name, n), "max_output_tokens": 1}, "/v1/responses"
        ),
    ]
    for send in ways:
        visited = [{await send(name, number) for number in range(3)} for name in range(16)]
        assert {len(backends) for backends in visited} == {1}
        assert len(set.union(*visited)) > 1


async def test_one_hot_session_cannot_overload_its_replica(stage):
    engines = await stage.simulators(3, "--prefill-delay", 60)
    proxy = await stage.serve(*engines, health={"stall_after": 60})
    headers = {"x-session-id": "hot"}
    async with asyncio.TaskGroup() as group:
        requests = [group.create_task(post(proxy, headers=headers)) for _ in range(36)]
        await proxy.await_metric("lifeline_backend_requests_in_flight", 36)
        loads = [
            await proxy.metric("lifeline_backend_requests_in_flight", backend=f"backend-{n}")
            for n in range(3)
        ]
        for request in requests:
            request.cancel()
    assert max(loads) == 1.25 * 36 / 3
    await await_running(0, *engines)


async def test_round_robin_follows_the_weights(stage):
    heavy, light = await stage.simulators(2)
    backends = [{"url": heavy.url, "weight": 3}, light.url]
    proxy = await stage.lifeline("serve", backends=backends, routing={"policy": "round-robin"})
    assert Counter([await backend_of(proxy, chat(0)) for _ in range(12)]) == {"backend-0": 9, "backend-1": 3}
