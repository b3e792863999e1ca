"""Clients that each ask one question after another."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import aiohttp

from proxy.drill.client import Answer, Json

_DELAY_AFTER_FAILURE = 0.2


class Load:
    def __init__(
        self, http: aiohttp.ClientSession, url: str, question: Callable[[int], Json], timeout: float
    ) -> None:
        """`question` makes a body for the client of that number."""
        self.answers: list[Answer] = []
        self._http, self._url, self._question, self._timeout = http, url, question, timeout
        self._is_over = False

    @asynccontextmanager
    async def running(self, clients: int, ramp: float) -> AsyncIterator[None]:
        """The clients join in over `ramp` seconds, so that a fault finds each at another point of its answer.

        The block begins when all have joined, and its end waits for their last answers.
        """
        tasks = []
        try:
            for client in range(clients):
                tasks.append(asyncio.create_task(self._keep_asking(client)))
                await asyncio.sleep(ramp / clients)
            yield
            self._is_over = True
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _keep_asking(self, client: int) -> None:
        while not self._is_over:
            self.answers.append(answer := Answer(self._question(client)))
            await answer.fetch(self._http, self._url, self._timeout)
            if answer.failure:
                await asyncio.sleep(_DELAY_AFTER_FAILURE)


def open_session(api_key: str | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None),
        headers={"authorization": f"Bearer {api_key}"} if api_key else None,
    )
