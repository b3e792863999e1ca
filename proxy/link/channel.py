"""Typed messages between control and a worker, on a Unix socket.

All that one turn of the sender's event loop has to say is one frame, and the receiver handles a frame in one
turn of its own. So no request sees half of a change.
"""

import asyncio
import socket
from collections.abc import Callable
from typing import Any, TypeVar, cast

import msgspec

from proxy.runtime.isolation import contained

Message = TypeVar("Message")
Envelope = tuple[str, msgspec.Raw]  # The name of a message's class, and its fields.

MAX_UNSENT = 128 * 1024 * 1024  # A process that is this far behind is frozen, and about to be replaced.
_LENGTH = 4
_FRAME = msgspec.msgpack.Decoder(list[Envelope])


def seal(message: object) -> Envelope:
    return type(message).__name__, msgspec.Raw(msgspec.msgpack.encode(message))


class Handlers:
    def __init__(self) -> None:
        self._by_name: dict[str, tuple[msgspec.msgpack.Decoder[Any], Callable[[Any], object]]] = {}

    def on(self, kind: type[Message], handler: Callable[[Message], object]) -> None:
        self._by_name[kind.__name__] = msgspec.msgpack.Decoder(kind), handler

    def handle(self, envelope: Envelope) -> None:
        """A message of an unknown kind is a later release's, and is passed over."""
        name, fields = envelope
        if name in self._by_name:
            decoder, handler = self._by_name[name]
            with contained():
                handler(decoder.decode(fields))


class Channel(asyncio.Protocol):
    """It keeps what is sent before its socket is open."""

    def __init__(self, handlers: Handlers, on_end: Callable[["Channel"], None]) -> None:
        self._handlers = handlers
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._unsent: list[Envelope] = []
        self._unsent_bytes = 0
        self._received = bytearray()
        self._is_closed = False

    async def open(self, descriptor: int) -> None:
        await self._loop.create_unix_connection(lambda: self, sock=socket.socket(fileno=descriptor))

    def send(self, message: object) -> None:
        self.pass_on(seal(message))

    def pass_on(self, envelope: Envelope) -> None:
        waiting = self._transport.get_write_buffer_size() if self._transport else 0
        if self._unsent_bytes + waiting < MAX_UNSENT:
            if not self._unsent:
                self._loop.call_soon(self.flush)
            self._unsent.append(envelope)
            self._unsent_bytes += len(envelope[1])

    def flush(self) -> None:
        if self._unsent and self._transport and not self._transport.is_closing():
            frame, self._unsent, self._unsent_bytes = msgspec.msgpack.encode(self._unsent), [], 0
            self._transport.write(len(frame).to_bytes(_LENGTH) + frame)

    def close(self) -> None:
        self._is_closed = True
        self.flush()
        if self._transport:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.flush()
        if self._is_closed:
            transport.close()

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= (end := _LENGTH + int.from_bytes(received[:_LENGTH])):
            frame = bytes(received[_LENGTH:end])
            del received[:end]
            for envelope in _FRAME.decode(frame):
                self._handlers.handle(envelope)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_end(self)
