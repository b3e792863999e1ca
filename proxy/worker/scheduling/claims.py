"""What each worker's queue waits for, so that room on a backend goes to the request whose turn it is."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from proxy.link.backend import Backend
from proxy.link.cells import ARRIVED_AT, CLIENT, TURN_AT, WAITING
from proxy.worker.shared.peers import Peers

RESCUES_TURN = -1.0


class Turn(NamedTuple):
    """The earliest goes first."""

    at: float  # When the request's line last went to the back.
    arrived_at: float
    client: int = 0  # A checksum of its name.


NEWCOMER, NEW_RESCUE = Turn(math.inf, math.inf), Turn(RESCUES_TURN, math.inf)


class Claims:
    def __init__(self, peers: Peers) -> None:
        self.backends: Iterable[Backend] = ()  # Those that this worker waits for.
        self._peers, self._table = peers, peers.table

    def publish(self, groups: Iterable[tuple[frozenset[Backend], int, Turn]]) -> None:
        """Each has the backends that some requests want, their number and their first turn. In turn."""
        claims: dict[Backend, tuple[int, Turn]] = {}
        for backends, size, turn in groups:
            for backend in backends:
                ahead, first = claims.get(backend, (0, turn))
                claims[backend] = ahead + size, first
        for backend, (size, turn) in claims.items():
            cells = self._table.own_column(backend.column)
            cells[TURN_AT], cells[ARRIVED_AT], cells[CLIENT] = turn
            cells[WAITING] = size
        for backend in self.backends:
            if backend not in claims:
                self._table.own_column(backend.column)[WAITING] = 0
        self.backends = claims

    def ahead_of(self, turn: Turn, backend: Backend) -> int:
        """How many wait for this backend, in the workers whose first turn comes before this one."""
        if not self._table.total(WAITING, backend.column):
            return 0
        claims = [
            (row[CLIENT], row[TURN_AT], row[ARRIVED_AT], row[WAITING])
            for row in self._peers.awake(backend.column)
            if row[WAITING]
        ]
        # A worker hears late of a turn that its client took in another, so the latest that any knows counts.
        latest = {client: at for client, at, _, _ in sorted(claims)}
        own = max(turn.at, latest.get(turn.client, turn.at)), turn.arrived_at
        return int(sum(size for client, _, arrived_at, size in claims if (latest[client], arrived_at) < own))
