"""How the top process and its children talk: one JSON object in each packet, with any descriptors."""

import json
import os
import socket
from collections.abc import Sequence
from typing import Any

MAX_PACKET = 64 * 1024
MAX_DESCRIPTORS = 200  # The kernel takes 253.

Packet = dict[str, Any]


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(channel: socket.socket, packet: Packet, descriptors: Sequence[int] = ()) -> bool:
    """False if the other end is gone, or has stopped reading."""
    try:
        socket.send_fds(channel, [json.dumps(packet).encode()], descriptors)
    except OSError:
        return False
    return True


def receive(channel: socket.socket) -> tuple[Packet, list[int]] | None:
    """None once the other end is gone. Raises BlockingIOError."""
    try:
        data, descriptors, _, _ = socket.recv_fds(channel, MAX_PACKET, MAX_DESCRIPTORS)
    except ConnectionResetError:  # It comes ahead of the packets that the other end sent last.
        return {}, []
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return (json.loads(data), descriptors) if data else None
