"""Ports for engines."""

import asyncio
import errno
import random
import socket
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from time import monotonic

from proxy.config.values import LOOPBACK
from proxy.control.supervise.stored import StoredCopy
from proxy.runtime.descriptor_store import DescriptorStore

_RECHECK = 0.1
_KERNEL_RANGE = Path("/proc/sys/net/ipv4/ip_local_port_range")
_TRIES = 100


class PortClaim:
    """One replica's reserved port."""

    def __init__(self, store: DescriptorStore) -> None:
        self.stored = StoredCopy(store, "port")
        self._claim: socket.socket | None = None

    def renew(self, besides: Container[int]) -> int:
        """Raises OSError."""
        self.release()
        port, self._claim = reserve_port(besides)
        self.stored.keep(self._claim.fileno())
        return port

    def adopt(self, name: str | None) -> None:
        if (descriptor := self.stored.take(name)) is not None:
            self._claim = socket.socket(fileno=descriptor)

    def release(self) -> None:
        if self._claim is not None:
            self._claim.close()
            self._claim = None
        self.stored.forget()


def reserve_port(besides: Container[int]) -> tuple[int, socket.socket]:
    """While the socket is open, no other Lifeline here picks this port. Binding the port would block vLLM.

    A loading engine does not hold its port yet, so the caller names those that are spoken for.
    """
    for port in _candidates():
        if port in besides:
            continue
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0lifeline-port-{port}")
            _bind_briefly(port)
        except OSError as error:
            claim.close()
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return port, claim
    raise OSError(errno.EADDRINUSE, "every port that was tried is in use")


def _candidates() -> Iterator[int]:
    yield from _quiet_ports()
    for _ in range(_TRIES):
        yield _bind_briefly(0)


def _quiet_ports() -> list[int]:
    """Some above the kernel's own range, where no outgoing connection or listener on port 0 can land."""
    with suppress(OSError, ValueError):
        _, highest = map(int, _KERNEL_RANGE.read_bytes().split())
        above = range(highest + 1, 1 << 16)
        return random.sample(above, min(len(above), _TRIES))
    return []


def _bind_briefly(port: int) -> int:
    """Without SO_REUSEADDR, as vLLM 0.6 binds."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, port))
        return int(probe.getsockname()[1])


async def wait_until_free(host: str, port: int, timeout: float) -> bool:
    deadline = monotonic() + timeout
    while is_taken(host, port):
        if monotonic() >= deadline:
            return False
        await asyncio.sleep(_RECHECK)
    return True


def is_taken(host: str, port: int) -> bool:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        # Any other error means an address on another machine, which cannot be checked from here.
        return error.errno == errno.EADDRINUSE
    return False
