"""Control's fleet and the workers' copies of it, in the test's own process and on a table of their own."""

import os
import socket
from unittest.mock import Mock

from proxy.config import Live, Settings
from proxy.control.fleet.fleet import ManagedFleet
from proxy.control.published import Published
from proxy.control.publisher import Publisher
from proxy.control.reports import hear_reports
from proxy.control.workers import Workers
from proxy.link.cells import WORKER
from proxy.link.table import Table
from proxy.worker.copies.connection import ControlConnection
from proxy.worker.copies.fleet import FleetCopy


def private_tables(count):
    """One table, as each of so many processes has it. Their rows are 1 to `count`."""
    descriptor = Table.create()
    try:
        tables = [Table(descriptor, row + 1) for row in range(count)]
    finally:
        os.close(descriptor)
    tables[0].use_rows_up_to(count)
    return tables


def managed_fleet():
    return ManagedFleet(*private_tables(1))


def count_traffic(backend):
    """Lets leases on control's own backend count, as a worker's do. It holds for the engine's present run."""
    backend.traffic.begin_counting(is_new_backend=False)
    return backend


class WorkerSide:
    def __init__(self, number, table, live):
        table.own[WORKER] = self.number = number
        self.control = ControlConnection(table)
        self.fleet = FleetCopy(live, table, self.control)

    def copy_of(self, backend):
        return self.fleet.at(backend.column)


class LinkedFleets:
    """The real messages over real sockets. It plays the top process, and needs a running event loop."""

    def __init__(self, workers=1):
        self.live = Live(Settings())
        self.table, *tables = private_tables(1 + workers)
        self.workers = [WorkerSide(number, table, self.live) for number, table in enumerate(tables, 1)]
        self._sockets = []
        self.begin_control()

    def begin_control(self):
        """With an empty fleet, and no worker connected yet."""
        self.fleet, self.channels = ManagedFleet(self.table), Workers(self.table)
        self.published = Published(self.fleet, None)
        Publisher(self.live, self.fleet, self.published, self.channels, generation=1)
        hear_reports(self.channels, self.fleet, self.published, Mock())

    def connect(self):
        for worker in self.workers:
            ours, theirs = socket.socketpair()
            self._sockets.append(ours.dup())
            self.channels.connect(worker.number, 1, ours.detach())
            worker.control.on_packet({"control": True}, [theirs.detach()])

    def cut(self):
        """As the end of control does. Both sides then close their sockets, if the event loop goes on."""
        while self._sockets:
            with self._sockets.pop() as each:
                each.shutdown(socket.SHUT_RDWR)
