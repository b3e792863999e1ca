"""Messages that want an answer. A channel keeps its order, so one also shows that all before it is done."""

import asyncio
from collections.abc import Callable
from itertools import count

from proxy.link.messages import Answer, Question, Topic


class Questions:
    def __init__(self, send: Callable[[Question], None]) -> None:
        self._send = send
        self._numbers = count(1)
        self._open: dict[int, asyncio.Future[bytes | None]] = {}

    async def ask(self, topic: Topic, timeout: float, about: bytes = b"") -> bytes | None:
        """None if no answer came in time."""
        number = next(self._numbers)
        answer = self._open[number] = asyncio.get_running_loop().create_future()
        try:
            self._send(Question(number, topic, about))
            await asyncio.wait([answer], timeout=timeout)
        finally:
            self._open.pop(number, None)
        return answer.result() if answer.done() else None

    def take(self, answer: Answer) -> None:
        if waiting := self._open.pop(answer.number, None):
            waiting.set_result(answer.content)

    def give_up(self) -> None:
        """The other end is gone."""
        while self._open:
            self._open.popitem()[1].set_result(None)
