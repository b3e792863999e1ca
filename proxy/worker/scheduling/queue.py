"""Where requests wait while every backend that could take them is full. Clients take turns.

Each worker keeps its own waiters. Their turns are times, so those of all workers fall into one order.
"""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from time import monotonic
from typing import Protocol
from zlib import crc32

from msgspec import Struct

from proxy.apis.errors import Code, ProxyError
from proxy.config import Live
from proxy.link.backend import Backend
from proxy.link.cells import LONGEST_LINE, LONGEST_LINES_CLIENT, QUEUED, WORKER
from proxy.link.pool import Pool
from proxy.worker.call import Call
from proxy.worker.scheduling.claims import RESCUES_TURN, Claims, Turn
from proxy.worker.shared.peers import Peers, Poll

_RESCUED = ""  # The line of requests that were admitted once, and lost their engine. It goes first.


class TookTurn(Struct):
    """This client's line goes to the back in every worker."""

    client: str
    at: float


class Displace(Struct):
    """That worker's longest line is to lose its last request, whose place has been given away."""

    worker: int


class Rooms(Protocol):
    def wanted_by(self, call: Call) -> frozenset[Backend]:
        """The backends on which it would take room."""

    def has_room(self, backend: Backend) -> bool: ...
    def take_room(self, call: Call, turn: Turn) -> Backend | None: ...
    def free_room(self, backend: Backend) -> None: ...


@dataclass(slots=True, eq=False)
class _Line:
    client: str
    turn_at: float
    waiters: "OrderedDict[_Waiter, None]" = field(default_factory=OrderedDict)  # Any can leave at no cost.


@dataclass(slots=True, eq=False)
class _Waiter:
    call: Call
    line: _Line
    arrived_at: float
    wants: frozenset[Backend]
    woken: asyncio.Future[None]
    backend: Backend | None = None
    is_displaced: bool = False

    @property
    def turn(self) -> Turn:
        return Turn(self.line.turn_at, self.arrived_at, _checksum(self.line.client))


class Queue:
    def __init__(self, live: Live, rooms: Rooms, claims: Claims, peers: Peers) -> None:
        self._live, self._rooms, self._claims, self._peers = live, rooms, claims, peers
        self._lines: dict[str, _Line] = {}  # The one whose turn is next comes first.
        self._groups: Counter[frozenset[Backend]] = Counter()  # The waiters, by what they want.
        self._queued = peers.count(QUEUED)
        self._poll = Poll(self._look_for_room, lambda: self._lines, peers.pause)
        peers.on(TookTurn, lambda said: self._send_to_back(said.client, said.at))
        peers.on(Displace, self._on_displace)

    def __len__(self) -> int:
        """In this worker."""
        return self._groups.total()

    async def wait(self, call: Call, timeout: float) -> Backend | None:
        """A backend on which the request has room. None if it is to look again. Raises ProxyError."""
        waiter = self._join(call)
        try:
            await asyncio.wait([waiter.woken], timeout=timeout)
        except asyncio.CancelledError:
            if waiter.backend is not None:
                self._rooms.free_room(waiter.backend)
            raise
        finally:
            if not waiter.woken.done():
                self._wake(waiter)
                self._publish()
        if waiter.is_displaced:
            raise _full()
        return waiter.backend

    def admit(self, may_be_room: Callable[[], bool] = lambda: True) -> None:
        """Call it whenever this worker may have made room."""
        while self._lines and may_be_room() and (waiter := self._admit_next()):
            self._wake(waiter)
            client, now = waiter.line.client, monotonic()
            if client == _RESCUED or not self._send_to_back(client, now):
                self._publish()
            if client != _RESCUED and self._queued.total > self._queued.own:
                self._peers.tell(TookTurn(client, now))

    def review(self) -> None:
        """After a change in the fleet. Those whose backends are not full but gone must be held instead."""
        by_pool: dict[Pool, frozenset[Backend]] = {}
        for waiter in list(self._in_turn()):
            call = waiter.call
            if call.history.unfit or call.history.failures or call.target.preferred:
                wants = self._rooms.wanted_by(call)
            else:
                pool = call.pool
                wants = by_pool[pool] = by_pool.get(pool) or self._rooms.wanted_by(call)
            self._regroup(waiter, wants)
            if not wants:
                self._wake(waiter)
        self._publish()
        self.admit()

    def _look_for_room(self) -> None:
        """Another worker may have made some."""
        if any(map(self._rooms.has_room, self._claims.backends)):
            self.admit()

    def _in_turn(self) -> Iterator[_Waiter]:
        if rescued := self._lines.get(_RESCUED):
            yield from rescued.waiters
        for line in self._lines.values():
            if line is not rescued:
                yield from line.waiters

    def _first_of_each_group(self) -> Iterator[_Waiter]:
        seen = set()
        for waiter in self._in_turn():
            if waiter.wants not in seen:
                yield waiter
                seen.add(waiter.wants)
                if len(seen) == len(self._groups):
                    return

    def _admit_next(self) -> _Waiter | None:
        for waiter in self._first_of_each_group():
            if backend := self._rooms.take_room(waiter.call, waiter.turn):
                waiter.backend = backend
                return waiter
            # A claim to room that it would not take must not keep the others from it.
            if (wants := self._rooms.wanted_by(waiter.call)) != waiter.wants:
                self._regroup(waiter, wants)
                self._publish()
        return None

    def _join(self, call: Call) -> _Waiter:
        request, now, wants = call.request, monotonic(), self._rooms.wanted_by(call)
        if call.history.lost_its_engine:
            line = _Line(_RESCUED, RESCUES_TURN)
        else:
            line = _Line(request.key_name or request.http.remote or "?", now)
            self._take_place(line.client)
        line = self._lines.setdefault(line.client, line)
        waiter = _Waiter(call, line, now, wants, asyncio.get_running_loop().create_future())
        line.waiters[waiter] = None
        self._groups[wants] += 1
        self._publish()
        self._poll.start()
        return waiter

    def _take_place(self, client: str) -> None:
        """One client cannot keep the others out: in a full queue, the longest line loses its last."""
        peers, limit = self._peers, self._limit()
        if self._queued.take(limit):
            return
        others = [row for row in peers.awake() if row[WORKER] != peers.number]
        name, here = _checksum(client), self._lines.get(client)
        own = len(here.waiters) if here else 0
        own += int(sum(row[LONGEST_LINE] for row in others if row[LONGEST_LINES_CLIENT] == name))
        owed = max(self._queued.total - limit, 0)  # Places that were given away, and have yet to be left.
        lengths = [(peers.table.own[LONGEST_LINE], peers.number)]
        lengths += [(row[LONGEST_LINE] - owed, int(row[WORKER])) for row in others]
        length, worker = max(lengths, key=itemgetter(0))
        if length <= own + 1:
            raise _full()
        self._queued.add(1)
        if worker == peers.number:
            self._displace()
        else:
            peers.tell(Displace(worker))

    def _limit(self) -> int:
        return self._live.settings.admission.max_queued + self._peers.frozen_part(QUEUED)

    def _on_displace(self, order: Displace) -> None:
        if order.worker == self._peers.number and self._queued.total > self._limit():
            self._displace()

    def _displace(self) -> None:
        if longest := self._longest_line():
            last = next(reversed(longest.waiters))
            last.is_displaced = True
            self._wake(last)
            self._publish()

    def _longest_line(self) -> _Line | None:
        lines = (line for line in self._lines.values() if line.client != _RESCUED)
        return max(lines, key=lambda line: len(line.waiters), default=None)

    def _send_to_back(self, client: str, at: float) -> bool:
        """False if the client has no line here."""
        if (line := self._lines.pop(client, None)) is None:
            return False
        self._lines[client], line.turn_at = line, max(line.turn_at, at)
        self._publish()
        return True

    def _regroup(self, waiter: _Waiter, wants: frozenset[Backend]) -> None:
        self._leave_group(waiter)
        waiter.wants = wants
        self._groups[wants] += 1

    def _leave_group(self, waiter: _Waiter) -> None:
        self._groups[waiter.wants] -= 1
        if not self._groups[waiter.wants]:
            del self._groups[waiter.wants]

    def _wake(self, waiter: _Waiter) -> None:
        line = waiter.line
        del line.waiters[waiter]
        if not line.waiters:
            del self._lines[line.client]
        if line.client != _RESCUED:
            self._queued.add(-1)
        self._leave_group(waiter)
        waiter.woken.set_result(None)

    def _publish(self) -> None:
        """After each change in the lines."""
        firsts, cells, longest = self._first_of_each_group(), self._peers.table.own, self._longest_line()
        self._claims.publish((each.wants, self._groups[each.wants], each.turn) for each in firsts)
        cells[LONGEST_LINE] = len(longest.waiters) if longest else 0
        cells[LONGEST_LINES_CLIENT] = _checksum(longest.client) if longest else 0


def _checksum(client: str) -> int:
    return crc32(client.encode())


def _full() -> ProxyError:
    return ProxyError(Code.OVERLOADED, "The queue is full (admission.max_queued). Retry shortly.", 1)
