"""The official SDKs get through Lifeline what they get from the engine."""

import anthropic
import openai
import pytest

from tests.forwarding.log_checks import assert_never_doubted
from tests.forwarding.raw_http import ask, request
from tests.harness.waiting import eventually

GREEDY = {"model": "simulated", "extra_body": {"temperature": 0}}
HELLO = GREEDY | {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 40}
PROMPT = GREEDY | {"prompt": "Once", "max_tokens": 40}
AUDIO = {"model": "simulated", "file": ("a.wav", bytes(range(256)) * 40 + b"\r\n--\r\n")}


async def use_openai(client):
    chat, completions, responses = client.chat.completions, client.completions, client.responses
    response = await responses.create(**GREEDY, input="Hello")
    async with responses.stream(**GREEDY, input="Hello") as events:
        streamed_response = await events.get_final_response()
    chunks = [chunk async for chunk in await chat.create(**HELLO, stream=True)]
    pieces = [piece async for piece in await completions.create(**PROMPT, stream=True)]
    heard = [piece async for piece in await client.audio.transcriptions.create(**AUDIO, stream=True)]
    background = await responses.create(**GREEDY, input="Hello", background=True)
    pair = {"model": "simulated", "query": "a", "documents": ["a", "b"]}

    async def background_text():
        return (await responses.retrieve(background.id)).output_text

    with pytest.raises(openai.BadRequestError) as too_late:
        await responses.cancel(response.id)
    return {
        "background response": await eventually(background_text),
        "cancel": too_late.value.message,
        "rerank": (await client.post("/rerank", body=pair, cast_to=object))["results"],
        "models": [model.id async for model in client.models.list()],
        "chat": (await chat.create(**HELLO)).choices[0].message.content,
        "chat stream": [chunk.choices[0].to_dict() for chunk in chunks],
        "completion": (await completions.create(**PROMPT)).choices[0].text,
        "completion stream": [piece.choices[0].to_dict() for piece in pieces],
        "response": response.output_text,
        "stored response": (await responses.retrieve(response.id)).output_text,
        "response stream": streamed_response.output_text,
        "embedding": (await client.embeddings.create(model="simulated", input="Hello")).data[0].embedding,
        "transcription": (await client.audio.transcriptions.create(**AUDIO)).text,
        "transcription stream": [piece.choices for piece in heard],
        "translation": (await client.audio.translations.create(**AUDIO)).text,
    }


async def use_anthropic(client):
    async with client.messages.stream(**HELLO) as events:
        streamed = await events.get_final_message()
    counted = await client.messages.count_tokens(model="simulated", messages=HELLO["messages"])
    return {
        "message": (await client.messages.create(**HELLO)).content[0].text,
        "message stream": (streamed.content[0].text, streamed.stop_reason),
        "beta message": (await client.beta.messages.create(**HELLO)).content[0].text,
        "models": [model.id for model in (await client.models.list()).data],
        "count": counted.input_tokens,
    }


@pytest.mark.filterwarnings("ignore:deprecated")  # vLLM still serves what OpenAI is retiring.
async def test_lifeline_is_a_drop_in_base_url(stage):
    flags = ["--api-key", "client-key", "--token-delay", "0", "--crlf", "--split-bytes", "61"]
    proxy = await stage.run(*flags, limits={"max_body": "64KiB"})
    engine = await proxy.simulator("replica-0")

    for use, client in ((use_openai, stage.openai), (use_anthropic, stage.anthropic)):
        direct = await use(client(engine))
        assert all(direct.values())
        assert await use(client(proxy)) == direct

    with pytest.raises(openai.NotFoundError, match="does not exist") as raised:
        await stage.openai(proxy).chat.completions.create(**HELLO | {"model": "other"})
    assert raised.value.request_id
    with pytest.raises(openai.AuthenticationError):
        await stage.openai(proxy, api_key="wrong").chat.completions.create(**HELLO, stream=True)
    with pytest.raises(anthropic.APIStatusError, match=r"limits\.max_body") as raised:
        await stage.anthropic(proxy).messages.create(**HELLO, system="x" * 100_000)
    assert (raised.value.status_code, raised.value.body["error"]["type"]) == (413, "request_too_large")
    assert raised.value.request_id == raised.value.body["request_id"]

    headers = [("Content-Type", "application/json"), ("Authorization", "Bearer client-key")]
    unparsable = request(body=b'{"messages": [', headers=headers)
    direct, proxied = await ask(engine, unparsable), await ask(proxy, unparsable)
    assert (proxied.status, proxied.body) == (400, direct.body)
    assert (await ask(proxy, request("/v1/models", b"", method="GET"))).status == 401

    events = await stage.openai(proxy).completions.create(**PROMPT | {"max_tokens": 900_000}, stream=True)
    await anext(events)
    await events.close()

    async def generation_stopped():
        stats = await engine.stats()
        return stats["disconnects"] and not stats["running"]

    await eventually(generation_stopped)
    await assert_never_doubted(proxy, "replica-0")
