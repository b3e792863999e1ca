"""The workers as control has them: a channel to each, the questions to them, and their drain."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from proxy.link.backend import Backend
from proxy.link.cells import IN_FLIGHT
from proxy.link.channel import Channel, Envelope, Handlers, Message, seal
from proxy.link.messages import Answer, EndAll, ExcuseDeath, Question, SetDraining, ToPeers, Topic
from proxy.link.questions import Questions
from proxy.link.table import Table
from proxy.runtime.isolation import contained
from proxy.runtime.notifier import Notifier

ANSWER_TIMEOUT = 2.0
LAST_WORDS_TIMEOUT = 1.5
_LOOK_EVERY = 0.02


class WorkerChannel:
    def __init__(self, number: int, generation: int, on_end: Callable[["WorkerChannel"], None]) -> None:
        self.number, self.generation = number, generation
        self.handlers = Handlers()
        self.channel = Channel(self.handlers, lambda _: on_end(self))
        self.questions = Questions(self.channel.send)
        self.handlers.on(Answer, self._on_answer)
        self._is_silent = False

    async def ask(self, topic: Topic, about: bytes) -> bytes | None:
        """One that has missed a deadline is not waited for again, until it has answered."""
        answer = await self.questions.ask(topic, 0 if self._is_silent else ANSWER_TIMEOUT, about)
        self._is_silent = answer is None
        return answer

    def _on_answer(self, answer: Answer) -> None:
        self._is_silent = False
        self.questions.take(answer)


class Workers:
    def __init__(self, table: Table) -> None:
        self._table = table
        self.is_drained = False  # By a sidecar, while Lifeline itself goes on.
        self.changed = Notifier()
        self._is_stopping = False
        self._workers: dict[int, WorkerChannel] = {}
        self._handlers: dict[type[Any], Callable[[WorkerChannel, Any], object]] = {}
        self._answers: dict[Topic, Callable[[bytes], Awaitable[bytes]]] = {}
        self._greetings: list[Callable[[WorkerChannel], Iterable[object]]] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self.on(ToPeers, self._pass_on)
        self.on(Question, lambda worker, question: self._start(self._answer(worker, question)))
        self.greet_with(lambda _: [SetDraining(self.is_drained)])

    @property
    def numbers(self) -> set[int]:
        return set(self._workers)

    @property
    def in_flight(self) -> int:
        return int(self._table.total(IN_FLIGHT))

    @property
    def draining(self) -> bool:
        return self._is_stopping or self.is_drained

    # What control's parts set up.

    def on(self, kind: type[Message], handler: Callable[[WorkerChannel, Message], object]) -> None:
        self._handlers[kind] = handler

    def answer(self, topic: Topic, answer: Callable[[bytes], Awaitable[bytes]]) -> None:
        self._answers[topic] = answer

    def greet_with(self, greeting: Callable[[WorkerChannel], Iterable[object]]) -> None:
        """It gives the messages that bring a worker up to date as it connects."""
        self._greetings.append(greeting)

    def connect(self, number: int, generation: int, descriptor: int) -> None:
        worker = WorkerChannel(number, generation, self._on_end)
        for kind, handler in self._handlers.items():
            worker.handlers.on(kind, partial(handler, worker))
        for message in [message for greeting in self._greetings for message in greeting(worker)]:
            with contained():
                worker.channel.send(message)
        self._workers[number] = worker
        self._start(worker.channel.open(descriptor))

    # Telling and asking.

    def send(self, message: object, *, generation: int | None = None) -> None:
        """To all, or to those of one generation."""
        self._send(seal(message), lambda worker: generation in (None, worker.generation))

    def flush(self) -> None:
        for worker in self._workers.values():
            worker.channel.flush()

    async def ask(self, topic: Topic, about: bytes = b"") -> dict[int, bytes]:
        """The answers that come in time. Those workers have then heard all that control said before."""
        await asyncio.sleep(0)  # What has changed in this turn of the event loop goes first.
        workers = list(self._workers.values())
        answers = await asyncio.gather(*(worker.ask(topic, about) for worker in workers))
        return {worker.number: answer for worker, answer in zip(workers, answers, strict=True) if answer}

    async def catch_up(self) -> None:
        """Returns once control and the workers have heard each other's news."""
        await self.ask(Topic.NOTHING)

    async def locate(self, request_id: str) -> tuple[str, int] | None:
        """The name of the backend that has this request, and the number of the attempt."""
        for answer in (await self.ask(Topic.REQUEST, request_id.encode())).values():
            if found := msgspec.msgpack.decode(answer):
                return found[0], found[1]
        return None

    def excuse_death(self, backend: Backend) -> None:
        self.send(ExcuseDeath(backend.column))

    # Draining.

    def note_stop(self) -> None:
        """The top process tells the workers itself."""
        self._is_stopping = True

    async def drain(self, timeout: float) -> None:
        """They refuse new requests, and this waits for those in flight."""
        self.set_drained(True)
        await self.catch_up()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self.in_flight:  # noqa: ASYNC110 - it is in shared memory.
                    await asyncio.sleep(_LOOK_EVERY)

    async def end_all(self) -> None:
        self.send(EndAll())
        await self.drain(LAST_WORDS_TIMEOUT)

    def set_drained(self, is_drained: bool) -> None:
        self.is_drained = is_drained
        self.send(SetDraining(is_drained))
        self.changed.fire()

    def _send(self, envelope: Envelope, is_meant: Callable[[WorkerChannel], bool]) -> None:
        for worker in filter(is_meant, self._workers.values()):
            worker.channel.pass_on(envelope)

    def _pass_on(self, sender: WorkerChannel, message: ToPeers) -> None:
        self._send((message.kind, message.fields), lambda worker: worker is not sender)

    async def _answer(self, worker: WorkerChannel, question: Question) -> None:
        answer = self._answers.get(question.topic)
        worker.channel.send(Answer(question.number, await answer(question.about) if answer else b""))

    def _start(self, job: Awaitable[None]) -> None:
        async def run() -> None:
            with contained():
                await job

        task = asyncio.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _on_end(self, worker: WorkerChannel) -> None:
        worker.questions.give_up()
        self._workers.pop(worker.number, None)
