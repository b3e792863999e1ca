"""What the kernel knows of a client that is behind, or silent."""

import asyncio
import errno
import fcntl
import select
import socket
import struct
from contextlib import suppress

# Lifeline's own machine is short of something, which says nothing of the other end.
LOCAL_ERRNOS = frozenset({errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM})
WRITE_BUFFER = 64 * 1024  # Of a client's transport. With more in it, the client is behind.
# Linux's SIOCOUTQ, SIOCOUTQNSD and SIOCINQ.
_UNACKNOWLEDGED, _UNSENT, _UNREAD = 0x5411, 0x894B, 0x541B
_LAST_DATA_RECEIVED = struct.Struct("52xI")  # In Linux's tcp_info, as milliseconds ago.
_RECEIVED = struct.Struct("128xQ4xI")  # There too: bytes and segments.
_LINGER = struct.Struct("ii")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.25


def unread_bytes(transport: asyncio.Transport) -> int:
    """The kernel's share counts too: it takes more only after much has been read."""
    return transport.get_write_buffer_size() + _ask_kernel(transport, _UNACKNOWLEDGED)


def has_unsent_bytes(transport: asyncio.Transport) -> bool:
    return bool(transport.get_write_buffer_size() or _ask_kernel(transport, _UNSENT))


async def await_sent(transport: asyncio.Transport) -> None:
    """The caller sets the deadline. It polls, since a TLS transport hides what waits in the one beneath."""
    pause = _FIRST_PAUSE
    while has_unsent_bytes(transport):
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def reset_on_close(transport: asyncio.Transport | None, reset: bool) -> None:
    """It holds even if this process is killed. To an HTTP/1.0 client, an orderly close ends the body."""
    if transport is not None and (client := transport.get_extra_info("socket")) is not None:
        with suppress(OSError):
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER.pack(reset, 0))


def is_readable(listening: socket.socket) -> bool:
    poll = select.poll()
    poll.register(listening, select.POLLIN)
    return bool(poll.poll(0))


def bytes_read(client: socket.socket) -> int | None:
    """By all processes that have had it. None if that is not known."""
    with suppress(OSError, struct.error):
        unread = _ioctl(client.fileno(), _UNREAD)
        for _ in range(3):  # Again if more has arrived between the questions.
            info = client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _RECEIVED.size)
            before, unread = unread, _ioctl(client.fileno(), _UNREAD)
            if unread == before:
                received, segments = _RECEIVED.unpack(info)
                return received - unread if segments else None  # A sandbox's kernel may count nothing.
    return None


def has_input(client: socket.socket) -> bool:
    try:
        return bool(client.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    except OSError:
        return False


def silent_for(client: socket.socket) -> float:
    """For a connection that has just been accepted. Zero if it has said anything, or that is not known."""
    if not has_input(client):
        with suppress(OSError, struct.error):
            info = client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_RECEIVED.size)
            return int(_LAST_DATA_RECEIVED.unpack(info)[0]) / 1000
    return 0.0


def _ask_kernel(transport: asyncio.Transport, question: int) -> int:
    count = 0
    if not transport.is_closing() and (client := transport.get_extra_info("socket")) is not None:
        with suppress(OSError, ValueError):
            count = _ioctl(client.fileno(), question)
    return count


def _ioctl(descriptor: int, question: int) -> int:
    return int(struct.unpack("i", fcntl.ioctl(descriptor, question, bytes(4)))[0])
