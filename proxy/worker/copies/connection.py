"""A worker's connection to control, and through control to the other workers. It outlasts each control."""

import asyncio
from collections.abc import Callable

from proxy.link.cells import WORKER
from proxy.link.channel import Channel, Handlers, Message, seal
from proxy.link.messages import Answer, ToPeers, Topic
from proxy.link.packets import Packet
from proxy.link.questions import Questions
from proxy.link.table import Table
from proxy.runtime.isolation import notify
from proxy.runtime.notifier import Notifier


class ControlConnection:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._handlers = Handlers()
        self._channel = Channel(self._handlers, self._on_end)  # Until it opens, it keeps what is sent.
        self._opening: asyncio.Task[None] | None = None  # None while there is no control.
        self._opened = Notifier()
        self._questions = Questions(self.send)
        self._listeners: list[Callable[[], None]] = []
        self.on(Answer, self._questions.take)

    @property
    def has_peers(self) -> bool:
        """Whether there are other workers."""
        return self._table.total(WORKER) > self._table.own[WORKER]

    def on(self, kind: type[Message], handler: Callable[[Message], object]) -> None:
        """For a message from control, or from another worker."""
        self._handlers.on(kind, handler)

    def on_new_control(self, listener: Callable[[], None]) -> None:
        """What the last one was told just before its end may be lost."""
        self._listeners.append(listener)

    def send(self, message: object) -> None:
        self._channel.send(message)

    def tell_peers(self, message: object) -> None:
        """They hear it in a millisecond or so, or once there is a control again."""
        if self.has_peers:
            self.send(ToPeers(*seal(message)))

    async def ask(
        self, topic: Topic, timeout: float, about: bytes = b"", *, wait_for_control: float = 0
    ) -> bytes | None:
        """None if no answer came in time."""
        if self._opening is None and wait_for_control:
            await self._opened.wait(wait_for_control)
        return await self._questions.ask(topic, timeout, about) if self._opening else None

    def on_packet(self, packet: Packet, descriptors: list[int]) -> None:
        """The top process connects each worker to each new control."""
        if "control" in packet:
            if self._opening is not None:
                self._channel.close()
                self._on_end(self._channel)
            self._opening = asyncio.create_task(self._channel.open(descriptors[0]))
            notify(self._listeners)
            self._opened.fire()

    def flush(self) -> None:
        self._channel.flush()

    def _on_end(self, channel: Channel) -> None:
        if channel is self._channel:
            self._channel, self._opening = Channel(self._handlers, self._on_end), None
            self._questions.give_up()
