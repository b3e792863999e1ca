"""Clients' keys, and the keys of the engines behind them."""

import asyncio
import json

import anthropic
import openai
import pytest

from tests.failures.clients import HELLO, error_of, post
from tests.forwarding.conftest import start_engine  # noqa: F401
from tests.forwarding.raw_http import ask, request
from tests.forwarding.scripted import answer, sends
from tests.forwarding.vllm_routes import INFERENCE, INFORMATION
from tests.harness.processes import LIFELINE
from tests.harness.streams import CHAT, hear


def bearer(key):
    return {"authorization": f"Bearer {key}"}


async def test_every_route_wants_a_key_before_its_body(stage, start_engine):  # noqa: F811
    engine = await start_engine()
    proxy = await stage.serve(engine, access={"keys": ["the-key"]}, routes={"allow": ["/sleep"]})
    unsent = [("Content-Length", 1000), ("Expect", "100-continue")]
    paths = {*INFERENCE.split(), *INFORMATION.split(), "/sleep", "/v1/realtime"} - {"/ping"}
    assert "/invocations" in paths
    for path in paths:
        refusal = await ask(proxy, request(path, b"", unsent))
        assert (refusal.status, refusal.error["code"]) == (401, "unauthorized"), path
    for wrong in ("Bearer the-ke", "Bearer the-keys", "Basic the-key", "the-key", "Bearer ", "Bearer th\xe9"):
        assert (await ask(proxy, request(headers=[("Authorization", wrong)]))).status == 401
    assert not engine.requests

    for header in ("Authorization", "bearer  the-key"), ("X-Api-Key", "the-key"):
        assert (await ask(proxy, request(headers=[header]))).status == 200
    assert "the-key" not in str(engine.requests)
    for path in ("/livez", "/readyz", "/health", "/metrics", "/ping"):
        assert (await ask(proxy, request(path, b"", method="GET"))).status == 200


async def test_keys_come_from_files_and_variables_and_each_engine_gets_its_own(stage, tmp_path):
    (tmp_path / "team").write_bytes(b"\xef\xbb\xbf# Search\r\nold-team-key\r\n\r\n  new-team-key \r\n")
    (tmp_path / "second").write_text("second-engine-key\n")
    engines = [await stage.simulator("--api-key", f"{name}-engine-key") for name in ("first", "second")]
    keys = [
        {"name": "José <j@example.com>", "file": str(tmp_path / "team")},
        {"name": "batch", "env": "BATCH_KEY"},
    ]
    backends = [
        {"url": engines[0].url, "api_key": "first-engine-key"},
        {"url": engines[1].url, "api_key_file": str(tmp_path / "second")},
    ]
    env = {"BATCH_KEY": "client-key"}
    proxy = await stage.lifeline(
        "serve", backends=backends, access={"keys": keys}, env=env, hold={"grace": 0}
    )

    for key in ("old-team-key", "new-team-key"):
        assert (await stage.openai(proxy, api_key=key).chat.completions.create(**HELLO)).choices
    message = {"model": "simulated", "max_tokens": 2, "messages": HELLO["messages"]}
    sdk = stage.anthropic(proxy, api_key="new-team-key", auth_token=None)
    assert (await sdk.messages.create(**message)).content
    with pytest.raises(openai.AuthenticationError):
        await stage.openai(proxy, api_key="first-engine-key").chat.completions.create(**HELLO)
    with pytest.raises(anthropic.AuthenticationError):
        await stage.anthropic(proxy, auth_token="wrong").messages.create(**message)

    await proxy.await_features(2)
    sessions = await proxy.sessions(bearer("client-key"))
    await engines[0].fault("die", after_tokens=5)
    for session in sessions:
        assert (await hear(stage.http, proxy, CHAT, HELLO, headers=session)).error is None
    assert await proxy.metric("lifeline_resumes_total", outcome="ok") == 1

    await engines[1].fault("die", after_tokens=1)
    lost = await error_of(await post(proxy, headers=bearer("old-team-key")))
    incident = await proxy.await_incident(lambda found: found["requests"]["lost"])
    assert incident["requests"]["lost_by_key"] == {"José <j@example.com>": 1}
    assert {line.get("key") for line in await proxy.logs("request")} == {
        "José <j@example.com>",
        "batch",
        None,
    }

    check = stage.spawn([*LIFELINE, "check", "-c", str(proxy.settings_path), "--show"], env=env, fork=True)
    assert await check.await_exit() == 0
    async with stage.http.get(f"{proxy.admin_url}/metrics") as scrape:
        shown = [
            await proxy.log_text(),
            check.output,
            json.dumps([lost, incident, proxy.saved_incidents()]),
            await scrape.text(),
        ]
    for secret in ("team-key", "client-key", "engine-key"):
        assert secret not in "".join(shown)


@pytest.mark.parametrize(("lends", "status"), [(False, 401), (True, 200)])
async def test_without_client_keys_an_engines_key_is_lent_only_on_request(stage, lends, status):
    backends = [{"url": (await stage.simulator("--api-key", "engine-key")).url, "api_key": "engine-key"}]
    proxy = await stage.lifeline("serve", backends=backends, access={"lend_backend_keys": lends})
    assert (await post(proxy)).status == status
    assert (await post(proxy, headers=bearer("engine-key"))).status == 200


@pytest.mark.parametrize("known_key", [{"api_key": "first"}, {}])
async def test_each_key_of_an_engine_guards_the_routes_that_it_leaves_open(stage, start_engine, known_key):  # noqa: F811
    async def models(peer, asked):
        is_valid = asked.header("authorization") in ("Bearer first", "bearer second")
        await peer.send(answer(b'{"data": [{"id": "m"}]}') if is_valid else answer(status=401))

    engine = await start_engine()
    engine.own |= {"/v1/models": models, "/llm/version": sends(answer(b'{"version": "0.32.0"}'))}
    proxy = await stage.serve(engine, health=known_key, routes={"allow": ["/plugin/*"]})
    await ask(proxy, request("/v1/models", b"", method="GET"))
    engine.requests.clear()
    paths = [path for path in INFERENCE.split() if not path.startswith("/v1/")]
    paths += ["/plugin/a", "/llm/tokenize", f"{engine.url}/invocations"]
    for path in paths:
        for headers in [], [("Authorization", "Bearer third")]:
            refusal = await ask(proxy, request(path, headers=headers))
            assert (refusal.status, refusal.error["code"]) == (401, "unauthorized"), path
    assert engine.requests == []

    for path in paths:
        for key in "Bearer first", "bearer second":
            assert (await ask(proxy, request(path, headers=[("Authorization", key)]))).status == 200
            assert engine.requests[-1].header("authorization") == key
    for path in "/version", "/ping", "/load", "/docs":
        assert (await ask(proxy, request(path, b"", method="GET"))).status == 200


async def test_a_request_that_was_held_needs_the_key_of_the_command_too(stage, forked_engines):
    proxy = await stage.run("--api-key", "engine-key", ready=False)
    asked = (post(proxy, HELLO, "/invocations", headers=each) for each in ({}, bearer("engine-key")))
    assert [each.status for each in await asyncio.gather(*asked)] == [401, 200]


async def test_an_engine_that_refuses_lifelines_key_is_not_the_clients_mistake(stage):
    right, wrong = await asyncio.gather(
        *(stage.simulator("--api-key", key) for key in ("engine-key", "new-key"))
    )
    settings = {"access": {"keys": ["client-key"]}, "health": {"api_key": "engine-key"}}
    both, alone = await asyncio.gather(stage.serve(right, wrong, **settings), stage.serve(wrong, **settings))
    for session in await both.sessions(bearer("client-key")) * 2:
        assert (await post(both, headers=session)).status == 200
    refusal = await post(alone, headers=bearer("client-key"))
    error = (await refusal.json())["error"]
    assert (refusal.status, error["code"], "backends.api_key" in error["message"]) == (
        502,
        "engine_error",
        True,
    )
