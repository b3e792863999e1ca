"""Shares out a process's limit on open files, so that connections cannot take what serving them needs."""

import resource
import socket
from collections.abc import Callable
from time import monotonic
from typing import Protocol

import psutil

from proxy.runtime.connections import ClientSocket, Connections

PER_CLIENT = 2  # Its connection, and one to an engine. A resume asks its questions one at a time.
FOR_CHORES = 16  # A name lookup, a channel to another process, a file.
FOR_OVERFLOW = 8  # Connections that can get a health check or a refusal, and no engine.
CROWDED_FOR = 1.0
LONGEST_WAIT = 8.0  # In the listen backlog. Liveness probes wait there too, and the chart gives them 10 s.


class Closable(Protocol):
    def close(self) -> None: ...


class Descriptors:
    def __init__(self, for_backends: Callable[[], int], warn: Callable[[str], object]) -> None:
        """`for_backends` is how many the process needs for its own business with them."""
        self.connections = Connections()
        self.idle_engines: set[Closable] = set()  # Connections that are kept for reuse.
        self.max_clients = 0
        self._reserved = psutil.Process().num_fds() + FOR_CHORES + FOR_OVERFLOW
        self._for_backends = for_backends
        self._warn = warn
        self._crowded_since = self._crowded_until = 0.0
        self.read_limit()

    @property
    def is_crowded(self) -> bool:
        """Whether connections wait to be accepted."""
        return monotonic() < self._crowded_until

    @property
    def spare(self) -> int:
        return PER_CLIENT * (self.max_clients - len(self.connections.open))

    @property
    def may_keep_idle_engine(self) -> bool:
        return self.spare > len(self.idle_engines)

    def read_limit(self) -> None:
        """It can be changed from outside, and backends come and go."""
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        free = limit - self._reserved
        # A large fleet is never asked all at once, and must not reserve everything.
        self.max_clients = max(free - self._for_backends(), free // 2, PER_CLIENT) // PER_CLIENT

    def note_crowd(self) -> None:
        if not self.is_crowded:
            self._crowded_since = monotonic()
            self._warn("connections wait to be accepted: raise the limit on open files")
        self._crowded_until = monotonic() + CROWDED_FOR

    def can_admit(self) -> bool:
        """Whether there is room for one more connection, if need be in place of an idle one."""
        return self._has_room() or self.connections.longest_idle() is not None

    def admit(self, client: socket.socket, served_bytes: int) -> ClientSocket:
        if not self._has_room() and (idle := self.connections.longest_idle()):
            idle.hang_up()
        admitted = ClientSocket(self.connections, client, served_bytes)
        while len(self.idle_engines) > max(self.spare, 0):
            self.idle_engines.pop().close()
        return admitted

    def _has_room(self) -> bool:
        if self.spare > 0:
            return True
        is_overdue = self.is_crowded and monotonic() - self._crowded_since >= LONGEST_WAIT
        return is_overdue and len(self.connections.open) < self.max_clients + FOR_OVERFLOW
