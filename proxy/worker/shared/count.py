"""A number to which each worker adds its own part. That part goes when the worker does."""

import math
import threading

from proxy.link.table import COLUMN, Table

TRIES = 3


class SharedCount:
    __slots__ = ("_cells", "_index", "_table")

    def __init__(self, table: Table, cell: int, column: int = 0) -> None:
        self._table, self._cells, self._index = table, table.own, column * COLUMN + cell

    @property
    def own(self) -> int:
        return int(self._cells[self._index])

    @property
    def total(self) -> int:
        return int(sum(self._table.each(self._index)))

    def add(self, amount: int) -> None:
        self._cells[self._index] += amount

    def take(self, limit: float) -> bool:
        """Adds one, unless the total would pass the limit.

        There is no lock, since a frozen worker could keep it. Each adds first and counts after, so of two
        that want the last at once, at least one sees the other. If both do, they try again.
        """
        if limit == math.inf:
            self._cells[self._index] += 1
            return True
        for _ in range(TRIES):
            if self.total >= limit:
                break
            self.add(1)
            _fence()
            if self.total <= limit:
                return True
            self.add(-1)
        return False


def _fence() -> None:
    """A processor may let a read overtake a write, but not across the release and the taking of a lock."""
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()
