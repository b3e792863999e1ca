"""One bound on all that the workers keep of answers, and what gives way as it nears.

In this order: a large answer is passed on at its reader's pace, a stream lets go of its record, and the
client that has gone longest without reading is cut off.
"""

from collections.abc import Callable
from functools import partial
from time import monotonic

from proxy.config import Live
from proxy.link.cells import ANSWER_BYTES, BEHIND_BYTES, BEHIND_SINCE, WORKER
from proxy.link.table import MAX_ROWS
from proxy.worker.shared.peers import Peers, Poll

SMALL_ANSWER = 256 * 1024  # Passing it on would save nothing: one read from an engine can be as large.
_RECORD_WEIGHT = 16  # So that a large record gives way before a small one.
_LOOK_EVERY = 0.01


class Buffers:
    def __init__(self, live: Live, peers: Peers) -> None:
        self._live, self._peers = live, peers
        self._bytes, self._bytes_behind = peers.count(ANSWER_BYTES), peers.count(BEHIND_BYTES)
        self._shares: set[Share] = set()
        self._behind: dict[Share, float] = {}  # With the times of their last reads, in that order.
        # Another worker's growth may pass the bound, and leave it to this one to give way.
        self._poll = Poll(self._keep_bound, self._may_have_to_give_way, partial(peers.pause, _LOOK_EVERY))

    @property
    def total(self) -> int:
        """In this worker."""
        return self._bytes.own

    def may_collect(self, size: int) -> bool:
        """Whether an answer of this size may wait for its end. Half of the room is not for large ones."""
        return size <= SMALL_ANSWER or self._bytes.total <= self._live.settings.limits.max_total_answers // 2

    def may_record(self, size: int) -> bool:
        """Clients that are behind do not count, or they could cost the others their resumes."""
        total, limit = self._bytes.total, self._live.settings.limits.max_total_answers
        if total > limit // 2:
            total -= self._bytes_behind.total
        return total <= limit // 2 or total + _RECORD_WEIGHT * size <= limit * 3 // 4

    def resize(self, share: "Share", size: int) -> None:
        change, share.size = size - share.size, size
        self._bytes.add(change)
        self._shares.add(share)
        if share in self._behind:
            self._bytes_behind.add(change)
        if change > 0:
            self._keep_bound()
            self._poll.start()

    def set_behind(self, share: "Share", behind: bool) -> None:
        was_behind = self._behind.pop(share, None) is not None
        if behind:
            self._behind[share] = monotonic()
            self._poll.start()
        if behind or was_behind:
            self._bytes_behind.add((behind - was_behind) * share.size)
            self._peers.table.own[BEHIND_SINCE] = next(iter(self._behind.values()), 0)

    def remove(self, share: "Share") -> None:
        if share in self._behind:
            self.set_behind(share, False)
        if share in self._shares:
            self._shares.remove(share)
            self._bytes.add(-share.size)
            share.size = 0

    def _keep_bound(self) -> None:
        limit = self._live.settings.limits.max_total_answers
        while self._bytes.total > limit and self._must_give_way(limit):
            (next(iter(self._behind), None) or max(self._shares, key=lambda each: each.size)).evict()

    def _must_give_way(self, limit: int) -> bool:
        """The worker whose client has gone longest without reading does, or else the one that keeps most.

        What a frozen one keeps is about to be freed, and must cost no other request its answer.
        """
        rows = self._peers.awake()
        if sum(row[ANSWER_BYTES] for row in rows) <= limit or not self._may_have_to_give_way():
            return False
        first = min(rows, key=lambda row: (not row[BEHIND_SINCE], row[BEHIND_SINCE], -row[ANSWER_BYTES]))
        return first[WORKER] == self._peers.number

    def _may_have_to_give_way(self) -> bool:
        return bool(self._behind) or self._bytes.own * MAX_ROWS > self._live.settings.limits.max_total_answers


class Share:
    """One request's part. `on_evicted` must end the request, and free what it holds."""

    __slots__ = ("_kept", "_on_evicted", "_unsent", "buffers", "size")

    def __init__(self, buffers: Buffers, on_evicted: Callable[[], None]) -> None:
        self.buffers = buffers
        self.size = self._kept = self._unsent = 0
        self._on_evicted: Callable[[], None] | None = on_evicted  # None once it is closed.

    def may_record(self) -> bool:
        return self.buffers.may_record(self.size)

    def set_kept(self, size: int) -> None:
        """What is not on its way to the client: an answer or event in part, held events and the record."""
        if size != self._kept and self._on_evicted is not None:
            self._kept = size
            self.buffers.resize(self, size + self._unsent)

    def set_unsent(self, size: int) -> None:
        if size != self._unsent and self._on_evicted is not None:
            self._unsent = size
            self.buffers.resize(self, self._kept + size)

    def set_behind(self, behind: bool) -> None:
        """Say it again whenever the client reads."""
        if self._on_evicted is not None:
            self.buffers.set_behind(self, behind)

    def evict(self) -> None:
        on_evicted = self._on_evicted
        self.close()
        if on_evicted is not None:
            on_evicted()

    def close(self) -> None:
        self._on_evicted = None
        self.buffers.remove(self)
