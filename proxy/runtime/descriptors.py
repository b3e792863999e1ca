"""Shares out the limit on open files, so that clients' connections cannot take what serving them needs."""

import asyncio
import resource
import socket
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from time import monotonic
from typing import Protocol

from proxy.runtime.sockets import has_input

PER_CLIENT = 2  # Its connection, and one to an engine. A resume asks its questions one at a time.
PER_BACKEND = 8  # Probes, a model list, a scrape, its log and its output.
FOR_CHORES = 16  # Starting an engine, saving an incident, a reload, a name lookup.
FOR_ADMIN = 16
FOR_OVERFLOW = 8  # Connections that can get a health check or a refusal, and no engine.
IDLE_GRACE = 1.0  # A connection that is newer, or has just had an answer, is about to be used.
CROWDED_FOR = 1.0
LONGEST_WAIT = 8.0  # In the listen backlog. Liveness probes wait there too, and the chart gives them 10 s.


class Closable(Protocol):
    def close(self) -> None: ...


class Descriptors:
    def __init__(
        self, open_already: int, count_backends: Callable[[], int], on_crowd: Callable[[], None]
    ) -> None:
        self.api, self.admin = Connections(), Connections()
        self.idle_engines: set[Closable] = set()  # Connections that are kept for reuse.
        self.max_clients = 0
        self._open_already = open_already
        self._count_backends = count_backends
        self._on_crowd = on_crowd
        self._crowded_since = self._crowded_until = 0.0
        self.read_limit()

    @property
    def is_crowded(self) -> bool:
        """Whether connections wait to be accepted."""
        return monotonic() < self._crowded_until

    @property
    def may_keep_idle_engine(self) -> bool:
        return self._spare > len(self.idle_engines)

    def read_limit(self) -> None:
        """It can be changed from outside, and backends and admin connections come and go."""
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        room = room_for_clients(limit - self._open_already, self._count_backends())
        self.max_clients = room // PER_CLIENT - max(len(self.admin.open) - FOR_ADMIN, 0)

    def note_crowd(self) -> None:
        if not self.is_crowded:
            self._crowded_since = monotonic()
            self._on_crowd()
        self._crowded_until = monotonic() + CROWDED_FOR

    def can_admit(self, port: "Connections") -> bool:
        """Whether there is room for one more connection, if need be in place of an idle one."""
        return self._has_room(port) or self._longest_idle(port) is not None

    def admit(self, port: "Connections", client: socket.socket) -> "ClientSocket":
        if not self._has_room(port) and (idle := self._longest_idle(port)):
            idle.hang_up()
        admitted = ClientSocket(port, client)
        self.read_limit()
        while len(self.idle_engines) > max(self._spare, 0):
            self.idle_engines.pop().close()
        return admitted

    @property
    def _spare(self) -> int:
        return PER_CLIENT * (self.max_clients - len(self.api.open))

    def _has_room(self, port: "Connections") -> bool:
        if self._spare > 0:
            return True
        if port is self.admin:
            return len(port.open) < FOR_ADMIN
        is_overdue = self.is_crowded and monotonic() - self._crowded_since >= LONGEST_WAIT
        return is_overdue and len(port.open) < self.max_clients + FOR_OVERFLOW

    def _longest_idle(self, port: "Connections") -> "ClientSocket | None":
        may_take_admins = port is self.admin or len(self.admin.open) > FOR_ADMIN
        return (self.admin.longest_idle() if may_take_admins else None) or self.api.longest_idle()


def room_for_clients(free: int, backends: int) -> int:
    """A large fleet is never probed all at once, and must not reserve everything."""
    reserve = FOR_CHORES + FOR_ADMIN + FOR_OVERFLOW + PER_BACKEND * backends
    return max(free - reserve, free // 2, PER_CLIENT)


class Connections:
    """Those of one port."""

    def __init__(self) -> None:
        self.open: dict[int, ClientSocket] = {}  # By descriptor.
        self.idle_since: OrderedDict[ClientSocket, float] = OrderedDict()
        self.may_be_reused = True

    def end_reuse(self) -> None:
        """Each answer from now on is the last on its connection."""
        self.may_be_reused = False

    def find(self, transport: asyncio.Transport | None) -> "ClientSocket | None":
        if transport is None or transport.is_closing():
            return None
        return self.open.get(transport.get_extra_info("socket").fileno())

    def hang_up_on_idle(self, timeout: float) -> None:
        cutoff = monotonic() - timeout
        for client in list(takewhile(lambda each: self.idle_since[each] <= cutoff, self.idle_since)):
            client.close_idle()

    def longest_idle(self) -> "ClientSocket | None":
        client, since = next(iter(self.idle_since.items()), (None, 0.0))
        if client is None or monotonic() - since < IDLE_GRACE:
            return None
        if has_input(client):  # A request that the event loop has yet to read.
            client.set_idle(True)
            return None
        return client


class ClientSocket(socket.socket):
    """It counts until the event loop lets go of it, from before its first byte."""

    __slots__ = ("_port", "_transport")

    def __init__(self, port: Connections, accepted: socket.socket) -> None:
        super().__init__(accepted.family, accepted.type, accepted.proto, accepted.detach())
        self._port = port
        self._transport: asyncio.Transport | None = None
        port.open[self.fileno()] = self
        self.set_idle(True)

    def set_idle(self, idle: bool) -> None:
        self._port.idle_since.pop(self, None)
        if idle and self.fileno() in self._port.open:
            self._port.idle_since[self] = monotonic()

    def note_transport(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def close_idle(self) -> None:
        """In good order the first time, which under TLS tells the client that nothing was lost."""
        if self._transport is None or self._transport.is_closing():
            self.hang_up()
        else:
            self._transport.close()

    def hang_up(self) -> None:
        """Its transport then finds the end of the connection, and closes it."""
        self._forget()
        with suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._forget()
        super().close()

    def detach(self) -> int:
        """uvloop's way to close it."""
        self._forget()
        return super().detach()

    def _forget(self) -> None:
        self._transport = None
        self._port.open.pop(self.fileno(), None)
        self._port.idle_since.pop(self, None)
