"""The poison, its bystanders, and engines that it can kill."""

import asyncio
import itertools
import json

import aiohttp
import openai
import pytest

from tests.harness.streams import CHAT, hear
from tests.resume.asks import USAGE, chat

POISON = chat("Say DEADLY.")
ASSERT = "RuntimeError: CUDA error: device-side assert triggered"


def fragile(fault="die", **options):
    return "--fault", json.dumps({"fault": fault, "on_prompt": "DEADLY"} | options), "--exit-delay", 0.1


async def refusal(client, **body):
    async def ask():
        async for _ in await client.chat.completions.create(**body):
            pass

    with pytest.raises(openai.APIError) as caught:
        await ask()
    return caught.value


async def deaths(proxy):
    return await proxy.metric("lifeline_engine_deaths_total")


class Bystanders:
    """Clients without retries, half of them streaming, that ask until told to stop."""

    def __init__(self, stage, proxy, count=8):
        self.answered, self._stops, self._numbers = 0, False, itertools.count()
        self._all = asyncio.gather(*(self._ask(stage, proxy, number % 2) for number in range(count)))

    async def _ask(self, stage, proxy, streams):
        client = stage.openai(proxy)
        while not self._stops:
            body = chat(f"Question {next(self._numbers)}", max_tokens=20)
            if streams:
                assert (await hear(stage.http, proxy, CHAT, body | USAGE)).tokens == 20
            else:
                assert (await client.chat.completions.create(**body)).usage.completion_tokens == 20
            self.answered += 1

    async def stop(self):
        self._stops = True
        await self._all


async def broken(engines):
    async def is_broken(engine):
        try:
            return await engine.stat("state") != "serving"
        except aiohttp.ClientError:
            return True

    return sum([await is_broken(engine) for engine in engines])


async def spread(proxy, count):
    """That many conversations, on the backends in turn."""
    backends = itertools.cycle(await proxy.states())
    return [await proxy.session_on(next(backends)) for _ in range(count)]


async def post(stage, proxy, body, headers=None):
    async with stage.http.post(proxy.url + CHAT, json=body, headers=headers) as response:
        return response.status, await response.text()
