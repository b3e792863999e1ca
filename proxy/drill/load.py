"""Clients that each ask one question after another."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import aiohttp

from proxy.drill.client import Answer
from proxy.drill.readers import Json

_DELAY_AFTER_FAILURE = 0.2


class Load:
    def __init__(
        self,
        url: str,
        question: Callable[[int], Json],
        timeout: float,
        api_key: str | None = None,
        *,
        path: Callable[[int], str] = lambda _: "",
    ) -> None:
        """`question` makes a body for the client of that number, and `path` is added to the URL for it."""
        self._path = path
        self.answers: list[Answer] = []
        self._url, self._question, self._timeout, self._api_key = url, question, timeout, api_key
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
        """It has one connection at a time, so its port shows which worker has its request."""
        answer = Answer({})

        def open_socket(address: aiohttp.AddrInfoType) -> socket.socket:
            opened = socket.socket(*address[:3])
            opened.bind(("", 0))
            answer.port = opened.getsockname()[1]
            return opened

        async with open_session(self._api_key, open_socket) as http:
            while not self._is_over:
                self.answers.append(answer := Answer(self._question(client), client, port=answer.port))
                await answer.fetch(http, self._url + self._path(client), self._timeout)
                if answer.failure:
                    await asyncio.sleep(_DELAY_AFTER_FAILURE)


def open_session(
    api_key: str | None = None, open_socket: aiohttp.SocketFactoryType | None = None
) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, socket_factory=open_socket),
        timeout=aiohttp.ClientTimeout(total=None),
        headers={"authorization": f"Bearer {api_key}"} if api_key else None,
    )
