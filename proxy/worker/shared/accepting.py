"""Evens out the workers' connections: one that has clearly more than another lets that one accept first."""

from proxy.link.cells import CONNECTIONS, LOOKED_AT
from proxy.link.table import Table
from proxy.runtime.descriptors import Descriptors

# Clearly more is this many, and this share. With no margin, workers would take a burst one at a time.
MARGIN, MARGIN_SHARE = 2, 1 / 32
PATIENCE = 0.01  # A worker that leaves a connection waiting for this long is frozen, or too busy.
PASS_OVER_FOR = 0.1  # Or until it looks again, which it need not while the others take every connection.
FEW = 8  # At once, past such a worker. It may be back in a moment, and its share of a burst should be left.


class AcceptTurns:
    def __init__(self, table: Table, descriptors: Descriptors) -> None:
        self._table = table
        self._descriptors = descriptors
        self._gave_up_at = 0.0

    def publish(self) -> None:
        connections = self._descriptors.connections
        is_accepting = connections.may_be_reused and self._descriptors.spare > 0
        self._table.own[CONNECTIONS] = len(connections.open) + 1 if is_accepting else 0

    def note_look(self, now: float) -> None:
        self._table.own[LOOKED_AT] = now

    def is_for_another(self, waited: float, now: float) -> bool:
        """Whether to leave the next connection to another worker. It has been left for `waited` already."""
        if waited >= PATIENCE:
            self._gave_up_at = now
        return self._is_ahead(self._gave_up_at - PATIENCE if now < self._gave_up_at + PASS_OVER_FOR else 0)

    def has_had_its_turn(self, taken: int, now: float) -> bool:
        return self.is_for_another(0, now) if taken < FEW else self._is_ahead(0)

    def _is_ahead(self, since: float) -> bool:
        """Of any worker that has looked since then."""
        table, own = self._table, self._table.own[CONNECTIONS]
        for load, looked_at in zip(table.each(CONNECTIONS), table.each(LOOKED_AT), strict=False):
            if load and looked_at >= since and (not own or own > load + MARGIN + load * MARGIN_SHARE):
                return True
        return False
