"""Clients that keep asking while something happens to Lifeline's own processes."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import aiohttp

from tests.harness.streams import CHAT, hear
from tests.harness.waiting import eventually
from tests.resume.asks import chat

QUESTION = chat(max_tokens=20)


@dataclass
class Load:
    answers: list = field(default_factory=list)
    errors: list = field(default_factory=list)

    async def await_more(self, count=8):
        wanted = len(self.answers) + count
        await eventually(lambda: len(self.answers) >= wanted)


@asynccontextmanager
async def under_load(proxy, clients=3):
    """Every answer must be whole and right. The caller judges the errors."""
    load, is_over = Load(), False

    async def keep_asking(http):
        while not is_over:
            try:
                load.answers.append(await hear(http, proxy, CHAT, QUESTION))
            except aiohttp.ClientError as error:
                load.errors.append(error)

    async with aiohttp.ClientSession() as http, asyncio.TaskGroup() as group:
        expected = await hear(http, proxy, CHAT, QUESTION)
        for _ in range(clients):
            group.create_task(keep_asking(http))
        await load.await_more(clients)
        yield load
        await load.await_more()
        is_over = True
    assert expected.text
    assert [answer for answer in load.answers if answer != expected] == []
