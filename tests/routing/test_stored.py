"""A stored response stays with the engine that made it."""

import openai
import pytest


async def create(client, **fields):
    raw = await client.responses.with_raw_response.create(**{"model": "simulated", "input": "Hi"} | fields)
    return raw.parse(), raw.headers["x-lifeline-backend"]


async def test_any_lifeline_finds_it_until_its_engine_dies(stage):
    engines = await stage.simulators(3)
    proxy, stranger = await stage.serve(*engines), await stage.serve(*engines)
    client = stage.openai(proxy)
    made = [await create(client, max_output_tokens=2, extra_headers=each) for each in await proxy.sessions()]
    assert len({backend for _, backend in made}) == 3

    for asker in client, stage.openai(stranger):
        for response, backend in made[::-1]:
            assert (await asker.responses.retrieve(response.id)).output_text == response.output_text
            assert (await create(asker, previous_response_id=response.id, max_output_tokens=2))[1] == backend
        with pytest.raises(openai.NotFoundError):
            await asker.responses.retrieve("resp_unknown")

    (response, backend), (survivor, _) = made[:2]
    engines[int(backend[-1])].child.kill()
    for request in (client.responses.retrieve(response.id), create(client, previous_response_id=response.id)):
        with pytest.raises(openai.APIStatusError, match=f"its engine, {backend}, died") as caught:
            await request
        assert (caught.value.status_code, caught.value.code) == (410, "response_gone")
    assert (await client.responses.retrieve(survivor.id)).id == survivor.id


async def test_a_background_response_is_cancelled_where_it_runs(stage):
    proxy = await stage.serve(*await stage.simulators(2, "--token-delay", 2))
    client, (first, second) = stage.openai(proxy), await proxy.sessions()
    for response, _ in [
        await create(client, background=True, extra_headers=each) for each in (first, second, first)
    ]:
        assert (await client.responses.cancel(response.id)).status == "cancelled"


async def test_a_resumed_response_is_stored_where_it_was_finished(stage):
    engines = await stage.simulators(2)
    proxy = await stage.serve(*engines)
    client, session = stage.openai(proxy), await proxy.session_on("backend-0")
    await engines[0].fault("die", after_tokens=5)
    events = [
        e
        async for e in await client.responses.create(
            model="simulated", input="Hi", temperature=0, stream=True, extra_headers=session
        )
    ]
    response = events[-1].response
    assert await proxy.metric("lifeline_resumes_total", outcome="ok") == 1

    fetched = await client.responses.retrieve(response.id)
    assert (fetched.id, fetched.output_text) == (response.id, response.output_text)
    assert (await create(client, previous_response_id=response.id))[1] == "backend-1"


async def test_it_is_gone_once_its_engine_has_restarted(stage, forked_engines):
    proxy = await stage.run()
    client = stage.openai(proxy)
    response, _ = await create(client, max_output_tokens=2)
    await proxy.fault("replica-0", "crash")
    await proxy.await_metric("lifeline_recovery_duration_seconds_count", 1)
    with pytest.raises(openai.APIStatusError) as caught:
        await create(client, previous_response_id=response.id)
    assert (caught.value.code, caught.value.body["incident"]) == (
        "response_gone",
        (await proxy.await_incident())["id"],
    )


async def test_it_outlasts_its_backends_removal_if_the_engine_is_listed_again(stage):
    engine, other = await stage.simulators(2)
    proxy = await stage.serve(engine)
    client = stage.openai(proxy)
    response, _ = await create(client, max_output_tokens=2)
    await proxy.reconfigure(backends=[other.url])
    with pytest.raises(openai.APIStatusError, match="was removed"):
        await client.responses.retrieve(response.id)
    preflight = {"origin": "https://app.example", "access-control-request-method": "GET"}
    async with stage.http.options(f"{proxy.url}/v1/responses/{response.id}", headers=preflight) as reply:
        assert reply.status != 410

    await proxy.reconfigure(backends=[other.url, {"name": "back", "url": engine.url}])
    assert (await create(client, previous_response_id=response.id, max_output_tokens=2))[1] == "back"
