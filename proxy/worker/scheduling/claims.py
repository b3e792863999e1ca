"""What each worker's queue waits for, so that room on a backend goes to the request whose turn it is."""

import math
from collections.abc import Iterable

from proxy.link.backend import Backend
from proxy.worker.shared.cells import ARRIVED_AT, TURN_AT, WAITING
from proxy.worker.shared.peers import Peers

# When a request's line went to the back, and when the request joined it. The least goes first.
Turn = tuple[float, float]

RESCUES_TURN = -1.0
NEWCOMER: Turn = (math.inf, math.inf)
NEW_RESCUE: Turn = (RESCUES_TURN, math.inf)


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
            cells[TURN_AT], cells[ARRIVED_AT] = turn
            cells[WAITING] = size
        for backend in self.backends:
            if backend not in claims:
                self._table.own_column(backend.column)[WAITING] = 0
        self.backends = claims

    def ahead_of(self, turn: Turn, backend: Backend) -> int:
        """How many wait for this backend, in the workers whose first turn comes before this one."""
        if not self._table.total(WAITING, backend.column):
            return 0
        rows = self._peers.awake(backend.column)
        return int(sum(row[WAITING] for row in rows if (row[TURN_AT], row[ARRIVED_AT]) < turn))
