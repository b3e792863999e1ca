"""A real engine in a fleet, beside a simulated one that serves another model."""

from types import SimpleNamespace

import openai
import pytest
import pytest_asyncio

from tests.access.test_cors import PAGE, STRANGER, allowed, preflight
from tests.failures.clients import post
from tests.real.engines import deploy
from tests.routing.test_stored import create

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def vllm(stage):
    return await deploy(
        stage,
        flags=("--allowed-origins", f'["{PAGE}"]', "--api-key", "engine-key"),
        env={"VLLM_ENABLE_RESPONSES_API_STORE": "1"},
        access={"lend_backend_keys": True},
    )


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def gateway(stage, vllm):
    real = {"name": "real", "url": (await vllm.proxy.simulator("replica-0")).url, "api_key": "engine-key"}
    other = await stage.simulator("--allowed-origins", f'["{PAGE}"]')
    return await stage.lifeline(
        "serve",
        backends=[other.url, real],
        access={"keys": ["client-key"]},
        routing={"aliases": {"gpt": vllm.model}},
        health={"interval": 1, "stall_after": 60},
    )


async def test_its_model_is_found_by_name_and_by_alias(stage, vllm, gateway):
    client = stage.openai(gateway)
    assert [card.id for card in (await client.models.list()).data] == ["simulated", vllm.model, "gpt"]
    for name in vllm.model, "gpt":
        answer = await client.chat.completions.create(**vllm.chat("Hello", model=name, max_tokens=2))
        assert answer.model == vllm.model
    with pytest.raises(openai.NotFoundError, match=f"These do: simulated, {vllm.model}, gpt"):
        await client.chat.completions.create(**vllm.chat("Hello", model="huge"))


async def test_its_own_404_is_understood(stage, vllm):
    backend = {"url": (await vllm.proxy.simulator("replica-0")).url, "api_key": "engine-key"}
    proxy = await stage.lifeline("serve", backends=[backend], routing={"forward_unknown": True})
    with pytest.raises(openai.NotFoundError, match="These do") as caught:
        await stage.openai(proxy, api_key="engine-key").chat.completions.create(
            **vllm.chat("Hi", model="huge")
        )
    assert caught.value.response.headers["x-lifeline-attempts"] == "1"


async def test_cors_is_the_engines_and_the_route_that_it_leaves_open_is_guarded(stage, vllm, gateway):
    engine = SimpleNamespace(url=(await vllm.proxy.simulator("replica-0")).url, http=stage.http)
    body = vllm.chat("Hello", max_tokens=1)
    for origin, expected in (PAGE, [PAGE]), (STRANGER, []):
        assert allowed(await preflight(engine, origin)) == expected
        assert allowed(await preflight(vllm.proxy, origin)) == expected
        own_error = await post(vllm.proxy, path="/sleep", headers={"origin": origin})
        assert (own_error.status, allowed(own_error)) == (403, expected)
    assert (await post(gateway, body, "/invocations")).status == 401


async def test_a_stored_response_is_found_for_its_maker_alone_and_is_gone_after_a_death(stage, vllm, gateway):
    if not vllm.is_current:
        pytest.skip("this release has no Responses API")
    fields = {"model": vllm.model, "max_output_tokens": 4}
    real = {"url": (await vllm.proxy.simulator("replica-0")).url, "api_key": "engine-key"}
    second = await stage.lifeline("serve", backends=[real], access={"keys": ["client-key", "other-key"]})
    response, _ = await create(stage.openai(second), **fields)
    with pytest.raises(openai.NotFoundError):
        await stage.openai(second, api_key="other-key").responses.retrieve(response.id)
    client = stage.openai(gateway)
    assert (await client.responses.retrieve(response.id)).output_text == response.output_text
    assert (await create(client, previous_response_id=response.id, **fields))[1] == "real"

    await vllm.hit("replica-0", "kill-api")
    with pytest.raises(openai.APIStatusError) as caught:
        await client.responses.retrieve(response.id)
    assert caught.value.code == "response_gone"
