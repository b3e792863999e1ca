"""The fleet as control has it. It gives each backend a column, and tells the publisher of each edit."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from time import monotonic
from typing import Any

from proxy.control.fleet.backend import ManagedBackend, new_run
from proxy.control.fleet.columns import Columns
from proxy.link.backend import Backend
from proxy.link.fleet import Fleet, Notice
from proxy.link.table import Table
from proxy.policy.evidence import Observations
from proxy.policy.snapshot import Drain, Snapshot
from proxy.runtime.isolation import notify

# Prometheus has yet to scrape a departed backend's last death, and its requests have yet to end.
REMEMBERED_FOR = 300.0


class ManagedFleet(Fleet):
    def __init__(self, table: Table) -> None:
        super().__init__()
        self.table = table
        self.columns = Columns()
        self.known: dict[int, ManagedBackend] = {}  # By column, with those that have left lately.
        self._edit_listeners: list[Callable[[ManagedBackend], None]] = []
        self._order_listeners: list[Callable[[object], None]] = []

    def subscribe_to_edits(self, listener: Callable[[ManagedBackend], None]) -> None:
        """It is told that a backend's snapshot or evidence may have changed."""
        self._edit_listeners.append(listener)

    def subscribe_to_orders(self, listener: Callable[[object], None]) -> None:
        """It is given the messages for the requests on a backend."""
        self._order_listeners.append(listener)

    def note_edit(self, backend: ManagedBackend) -> None:
        notify(self._edit_listeners, backend)

    def give_order(self, message: object) -> None:
        notify(self._order_listeners, message)

    def use_columns(self, columns: Columns) -> None:
        self.columns = columns

    def add(self, name: str, url: str, *, identity: str = "", **facts: Any) -> ManagedBackend:
        """`facts` are further fields of its first snapshot."""
        identity = identity or (name if facts.get("supervised") else url or name)
        snapshot = Snapshot(name, url, identity, **facts)
        observed = Observations(monotonic(), is_new=snapshot.supervised)
        return self._join(ManagedBackend(self.columns.take(), new_run(), snapshot, observed, self))

    def restore(self, column: int, run: int, snapshot: Snapshot, observed: Observations) -> ManagedBackend:
        """As an earlier control had it, less what ended with that one: probes and planned restarts."""
        drains = dict(snapshot.drains)
        drains.pop(Drain.RESTART, None)
        snapshot = replace(snapshot, drains=drains, is_awaited=False)
        observed = replace(
            observed, watching_since=monotonic(), canary_pending_since=None, canary_owed_since=None
        )
        return self._join(ManagedBackend(column, run, snapshot, observed, self))

    def remove(self, backend: Backend) -> None:
        self._backends = [other for other in self._backends if other is not backend]
        self.give_notice(backend, Notice.LEFT)
        asyncio.get_running_loop().call_later(REMEMBERED_FOR, self._forget, backend)

    def _join(self, backend: ManagedBackend) -> ManagedBackend:
        self._backends = [*self._backends, backend]
        self.known[backend.column] = backend
        self.give_notice(backend, Notice.JOINED)
        return backend

    def _forget(self, backend: Backend) -> None:
        del self.known[backend.column]
        self.columns.free(backend.column)
        self.give_notice(backend, Notice.FORGOTTEN)
