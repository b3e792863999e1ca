"""A worker's copy of the fleet. Without control, it stays as it last was."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from proxy.config import Live
from proxy.link.backend import Change
from proxy.link.fleet import Fleet, Notice
from proxy.link.messages import AskForKey, Evict, FleetChanged, KeyOffer, OfferMove, Roster, Update
from proxy.link.table import Table
from proxy.policy.state import State
from proxy.worker.copies.backend import BackendCopy
from proxy.worker.copies.connection import ControlConnection


class _AboutBackend(Protocol):
    @property
    def backend(self) -> int: ...


About = TypeVar("About", bound=_AboutBackend)


class FleetCopy(Fleet):
    def __init__(self, live: Live, table: Table, control: ControlConnection) -> None:
        super().__init__()
        self.is_known = False
        self._live, self._table, self._control = live, table, control
        self._by_column: dict[int, BackendCopy] = {}  # Departed ones too.
        self._unplaced: set[BackendCopy] = set()  # No roster has named these yet.
        control.on(Update, self._on_update)
        control.on(Roster, self._on_roster)
        control.on(FleetChanged, lambda _: self.changed.fire())
        control.on_new_control(self._meet_new_control)
        self.on(Evict, lambda backend, order: backend.evict_requests(order.failure))
        self.on(OfferMove, _offer_move)
        self.on(AskForKey, self._offer_key)

    def at(self, column: int) -> BackendCopy | None:
        return self._by_column.get(column)

    def on(self, kind: type[About], handler: Callable[[BackendCopy, About], object]) -> None:
        """For a message about one backend."""
        self._control.on(kind, lambda said: (backend := self.at(said.backend)) and handler(backend, said))

    def apply_new_settings(self) -> None:
        for backend in self._by_column.values():
            backend.use_tls(self._live.credentials.backend_tls)

    def _on_update(self, update: Update) -> None:
        if backend := self.at(update.backend):
            backend.apply(update)
            return
        backend = self._by_column[update.backend] = BackendCopy(update, self, self._table, self._control)
        backend.use_tls(self._live.credentials.backend_tls)
        self._unplaced.add(backend)

    def _on_roster(self, roster: Roster) -> None:
        before, new, self._unplaced = set(self._backends), self._unplaced, set()
        self._backends = [self._by_column[column] for column in roster.backends]
        self.is_known = True
        for backend in self._backends:
            if backend not in before:  # A new control may bring back one that has left.
                self.give_notice(backend, Notice.JOINED)
                if backend.state is not State.STARTING:
                    self.announce(Change(backend, State.STARTING, backend.state, "", backend.evidence))
        for backend in (before | new).difference(self._backends):
            self.give_notice(backend, Notice.LEFT)
        for column in self._by_column.keys() - {*roster.backends, *roster.departed}:
            self.give_notice(self._by_column.pop(column), Notice.FORGOTTEN)

    def _meet_new_control(self) -> None:
        for backend in self._by_column.values():
            backend.meet_new_control()

    def _offer_key(self, backend: BackendCopy, _: AskForKey) -> None:
        """A wrong key is refused at once, so the request that has waited longest has a good one."""
        leases = backend.traffic.leases
        waiting = [(each.began_at, each.authorization) for each in leases if each.is_waiting]
        if keys := [(since, key.encode(errors="surrogateescape")) for since, key in waiting if key]:
            self._control.send(KeyOffer(backend.column, *min(keys)))


def _offer_move(backend: BackendCopy, order: OfferMove) -> None:
    for lease in list(backend.traffic.leases):
        lease.request.offer_move(order.reason)
