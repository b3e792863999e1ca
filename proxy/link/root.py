"""The top process as its children know it. `proxy.root.top` is the other end."""

import os
import select
import socket
from enum import StrEnum

from proxy.link import packets
from proxy.link.packets import Packet

LONGEST_FAILURE = 4000
SEND_TIMEOUT = 1.0


class ProcessOrder(StrEnum):
    RUN = "run"
    GIVE_WAY = "give way"  # To a process of another release. No request and no engine may suffer.
    DRAIN = "drain"  # Lifeline is stopping.
    FINISH = "finish"  # For control, once the workers have drained.


class Root:
    """It is also the store of descriptors: see `proxy.runtime.descriptor_store`."""

    def __init__(self, channel: socket.socket) -> None:
        """Blocks until the top process has given all that this one begins with."""
        self.channel = channel
        self._given: dict[str, int] = {}
        packet: Packet = {}
        while "begin" not in packet:
            packet, descriptors = self.receive()
            self._given |= zip(packet.get("descriptors", ()), descriptors, strict=True)
        begin = packet["begin"]
        self.row: int = begin["row"]
        self.number: int = begin["number"]  # No other process of this Lifeline has had it.
        self.generation: int = begin["generation"]  # Processes of one generation run the same code.
        self.is_first: bool = begin["is_first"]  # Lifeline is starting, so this one takes nobody's place.
        self.instance: str = begin["instance"]  # New at each start of Lifeline.
        self.started_at: float = begin["started_at"]
        self.table_version: int = begin["table_version"]
        self.ports: Packet = begin["ports"]  # As the first launcher has described them.

    def receive(self) -> tuple[Packet, list[int]]:
        """When the top process ends, everything ends. Raises BlockingIOError."""
        return packets.receive(self.channel) or os._exit(1)

    def tell(self, **packet: object) -> None:
        self._send(packet)

    def explain_failure(self, reason: str) -> None:
        self.tell(failure=reason[:LONGEST_FAILURE])

    def keep(self, name: str, descriptor: int) -> None:
        self._send({"keep": name}, descriptor)

    def take(self, name: str) -> int | None:
        return self._given.pop(name, None)

    def take_all(self, prefix: str) -> list[int]:
        return [self._given.pop(name) for name in sorted(self._given) if name.startswith(prefix)]

    def forget(self, name: str) -> None:
        self.tell(forget=name)

    def forget_the_rest(self) -> None:
        """Those that were given and not taken. A keeper that nobody has adopted then ends its engine."""
        while self._given:
            name, descriptor = self._given.popitem()
            os.close(descriptor)
            self.forget(name)

    def _send(self, packet: Packet, *descriptors: int) -> None:
        """The channel holds under 300 packets, and a large fleet sends more than that in one go."""
        if not packets.send(self.channel, packet, descriptors):
            room = select.poll()
            room.register(self.channel, select.POLLOUT)
            room.poll(1000 * SEND_TIMEOUT)
            packets.send(self.channel, packet, descriptors)
