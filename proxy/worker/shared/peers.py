"""The other workers. What they count is read from the table, and the rest comes in messages."""

import asyncio
from collections.abc import Callable
from time import monotonic

from proxy.link.member import BEAT_EVERY
from proxy.link.table import HEARTBEAT, WORKER, Table
from proxy.worker.copies.connection import ControlConnection
from proxy.worker.shared.count import SharedCount

FROZEN_AFTER = 3 * BEAT_EVERY  # Nobody waits for such a worker. The top process is slower to end it.
# No message says that a count has fallen, since control may be away and a killed worker sends none.
LOOK_EVERY = 0.002
LOOK_ALONE_EVERY = 0.25  # An upgrade may bring others.


class Peers:
    def __init__(self, table: Table, control: ControlConnection) -> None:
        self.table = table
        self.tell, self.on = control.tell_peers, control.on
        self._control = control

    @property
    def exist(self) -> bool:
        return self._control.has_peers

    @property
    def number(self) -> int:
        """This worker's."""
        return int(self.table.own[WORKER])

    @property
    def rank(self) -> int:
        """How many of them are older than this worker."""
        own = self.table.own[WORKER]
        return len([each for each in self.table.each(WORKER) if 0 < each < own])

    def count(self, cell: int, column: int = 0) -> SharedCount:
        return SharedCount(self.table, cell, column)

    def awake(self, column: int = 0) -> "list[memoryview[float]]":
        """That column of this worker, and of each other that is not frozen."""
        table, own, since = self.table, self.table.own[WORKER], monotonic() - FROZEN_AFTER
        rows = zip(table.each(WORKER), table.each(HEARTBEAT), table.columns(column), strict=False)
        return [cells for worker, beat, cells in rows if worker == own or (worker and beat > since)]

    def frozen_part(self, cell: int) -> int:
        """Of a count of the processes."""
        own, since = self.table.own[WORKER], monotonic() - FROZEN_AFTER
        rows = self.table.columns(0)
        return int(sum(row[cell] for row in rows if row[WORKER] != own and row[HEARTBEAT] <= since))

    def pause(self, usual: float = LOOK_EVERY) -> float:
        """For how long one that waits for the others may sleep before it looks at the table again."""
        return usual if self.exist else LOOK_ALONE_EVERY


class Poll:
    """From `start`, it calls `look` after each pause, for as long as `is_needed`."""

    def __init__(
        self, look: Callable[[], None], is_needed: Callable[[], object], pause: Callable[[], float]
    ) -> None:
        self._look, self._is_needed, self._pause = look, is_needed, pause
        self._is_running = False

    def start(self) -> None:
        if not self._is_running and self._is_needed():
            self._is_running = True
            asyncio.get_running_loop().call_later(self._pause(), self._run)

    def _run(self) -> None:
        try:
            self._look()
        finally:
            self._is_running = False
            self.start()
