"""Tells the other workers where each conversation's cache is, since its next turn may come to any."""

import asyncio
from weakref import ref

from msgspec import Struct

from proxy.link.backend import Backend
from proxy.policy.routing import Balancer, Placement
from proxy.worker.copies.fleet import FleetCopy
from proxy.worker.shared.peers import Peers

BATCH_WINDOW = 0.05  # A message for each request would keep control busy.


class Placed(Struct):
    turns: list[tuple[int, int, int, float | None]]  # The mark, the backend, and the rest of `Placement`.


class Placements:
    def __init__(self, balancer: Balancer[Backend], fleet: FleetCopy, peers: Peers) -> None:
        self._balancer, self._fleet, self._peers = balancer, fleet, peers
        self._untold = Placed([])
        peers.on(Placed, self._learn)

    def remember(self, mark: int, place: Placement[Backend]) -> None:
        self._balancer.remember(mark, place)
        if self._peers.exist and (backend := place.backend()):
            turns = self._untold.turns
            turns.append((mark, backend.column, place.deaths, place.displaced_at))
            if place.displaced_at is not None:  # The hash finds any other meanwhile.
                self._tell()
            elif len(turns) == 1:
                asyncio.get_running_loop().call_later(BATCH_WINDOW, self._tell)

    def _tell(self) -> None:
        if self._untold.turns:
            self._peers.tell(self._untold)
            self._untold = Placed([])

    def _learn(self, placed: Placed) -> None:
        for mark, column, deaths, displaced_at in placed.turns:
            if backend := self._fleet.at(column):
                self._balancer.remember(mark, Placement(ref(backend), deaths, displaced_at))
