"""What a client gets when nothing could save its request."""

import json

import anthropic
import openai
import pytest

from proxy.apis.choices import CHOICES
from proxy.apis.errors import Code, ProxyError
from proxy.apis.messages import MESSAGES
from tests.failures.clients import APIS, HELLO, NO_RESUME, Clients, error_of, post

KEYS = {"message", "type", "param", "code", "cause", "retryable", "request_id", "incident", "attempts"}


async def raised_by(request):
    """The SDK's exception, and the error object in it."""
    with pytest.raises((openai.APIError, anthropic.APIError)) as caught:
        await request
    error = caught.value
    fields = error.body["error"] if isinstance(error, anthropic.APIError) else error.body
    assert fields.keys() == KEYS
    return error, fields


@pytest.mark.parametrize(
    ("label", "status", "retryable", "openai_type", "anthropic_type"),
    [
        ("engine_dead", 503, True, "server_error", "api_error"),
        ("engine_stalled", 504, True, "server_error", "timeout_error"),
        ("engine_error", 502, False, "server_error", "api_error"),
        ("engine_restarting", 503, True, "server_error", "api_error"),
        ("no_healthy_backend", 503, True, "server_error", "api_error"),
        ("shutting_down", 503, True, "server_error", "api_error"),
        ("engine_failed", 503, False, "server_error", "api_error"),
        ("overloaded", 429, True, "rate_limit_error", "rate_limit_error"),
        ("request_too_large", 413, False, "invalid_request_error", "request_too_large"),
        ("route_not_allowed", 403, False, "permission_error", "permission_error"),
        ("route_not_found", 404, False, "invalid_request_error", "not_found_error"),
    ],
)
def test_the_contract_of_each_code(label, status, retryable, openai_type, anthropic_type):
    error = ProxyError(Code[label.upper()], "Why.", retry_after=900)
    fields = error.fields("id", [])
    plain, wrapped = (json.loads(codec.error_body(status, fields)) for codec in (CHOICES, MESSAGES))

    assert (error.code.status, fields["code"], fields["retryable"]) == (status, label, retryable)
    assert plain == {"error": fields | {"type": openai_type}}
    assert wrapped == {"type": "error", "error": fields | {"type": anthropic_type}, "request_id": "id"}
    waits = {"x-should-retry": "true", "Retry-After": "59"}
    assert error.headers() == (waits if retryable else {"x-should-retry": "false"})


async def test_a_live_engines_error_is_a_502_that_the_sdks_do_not_repeat(stage):
    engine = await stage.simulator()
    proxy = await stage.serve(engine, retry={"max_attempts": 2, "budget_per_second": 1000})
    clients = Clients(stage, proxy, max_retries=2)
    await engine.fault("error-plain", count=1000)

    for api in APIS["current"]:
        for stream in (False, True):
            error, fields = await raised_by(clients.ask(api, stream))
            assert (error.status_code, fields["code"], fields["retryable"]) == (502, "engine_error", False)
            assert fields["attempts"] == [{"backend": "backend-0", "failure": "engine_error"}] * 2
            assert error.request_id == fields["request_id"]
    assert await engine.stat("requests") == 16


@pytest.mark.parametrize("key", [None, "a-key-that-lifeline-lacks"])
async def test_a_stream_broken_by_a_live_engine_makes_each_sdk_raise(stage, key):
    engine = await stage.simulator(*(["--api-key", key] if key else []))
    proxy = await stage.serve(engine)
    clients = Clients(stage, proxy, default_headers=NO_RESUME | {"Authorization": f"Bearer {key}"})
    cases = [(api, fault) for api in APIS["current"] for fault in ("error", "cut", "abort-request")]
    # vLLM marks an aborted Responses stream as completed.
    cases.remove(("responses", "abort-request"))

    for api, fault in [("chat", "cut")] if key else cases:
        await engine.fault(fault, count=1, after_tokens=5)
        _, fields = await raised_by(clients.ask(api, stream=True))
        assert fields["code"] == "engine_error", (api, fault)
        assert "incomplete" in fields["message"]


async def test_a_death_is_reported_in_streams_and_then_nothing_is_healthy(stage):
    engine = await stage.simulator("--keep-alive-on-death", "--token-delay", 0.05)
    proxy = await stage.serve(engine, hold={"grace": 0.3}, stream={"keepalive": 0.05})
    clients = Clients(stage, proxy, default_headers=NO_RESUME)
    endless = {"temperature": 0, "ignore_eos": True, "max_tokens": 10**5, "max_output_tokens": 10**5}
    streams = [await clients.send(api, True, extra_body=endless) for api in APIS["current"]]
    for stream in streams:
        await anext(stream)

    async def read(stream):
        async for _ in stream:
            pass

    await engine.fault("die")

    for stream in streams:
        _, fields = await raised_by(read(stream))
        assert (fields["code"], fields["retryable"]) == ("engine_dead", True)
        assert fields["attempts"] == [{"backend": "backend-0", "failure": "engine_dead"}]
    await proxy.await_state("dead")
    # Keep-alives have spent these streams' status.
    for api in APIS["current"]:
        assert (await raised_by(clients.ask(api, stream=True)))[1]["code"] == "no_healthy_backend"
    error, fields = await raised_by(clients.ask("messages"))
    assert (error.status_code, fields["code"], fields["attempts"]) == (503, "no_healthy_backend", [])
    assert error.response.headers["retry-after"] == "10"


async def test_a_death_before_any_output_keeps_a_true_status_and_leaks_nothing(stage):
    engine = await stage.simulator("--era", "0.10", "--keep-alive-on-death")
    proxy = await stage.serve(engine, hold={"grace": 0})
    await engine.fault("die", after_tokens=0)

    response = await post(proxy, HELLO | {"stream": True}, headers={"x-request-id": "mine"})

    error = await error_of(response)
    assert (response.status, error["code"], error["request_id"]) == (503, "engine_dead", "mine")
    assert (response.headers["x-should-retry"], response.headers["x-request-id"]) == ("true", "mine")
    assert 1 <= int(response.headers["retry-after"]) <= 120
    assert not any(secret in str(error) for secret in ("127.0.0.1", "EngineCore", "CUDA"))


async def test_a_request_lost_to_sleep_is_not_blamed_on_a_death(stage):
    engine = await stage.simulator()
    proxy = await stage.serve(engine, hold={"grace": 0})
    await engine.fault("sleep", after_tokens=3)

    _, lost = await raised_by(Clients(stage, proxy, default_headers=NO_RESUME).ask("chat", stream=True))
    await proxy.await_state("sleeping")
    refused = await error_of(await post(proxy))

    for error in (lost, refused):
        assert (error["code"], "sleep" in error["message"]) == ("no_healthy_backend", True)
