"""One bound on all that is kept of answers, and what gives way as it nears. No I/O.

In this order: a large answer is passed on at its reader's pace, a stream lets go of its record, and the
client that has gone longest without reading is cut off.
"""

from collections.abc import Callable

from proxy.config import Live

SMALL_ANSWER = 256 * 1024  # Passing it on would save nothing: one read from an engine can be as large.
_RECORD_WEIGHT = 16  # So that a large record gives way before a small one.


class Buffers:
    def __init__(self, live: Live) -> None:
        self.total = 0
        self._live = live
        self._shares: set[Share] = set()
        self._behind: dict[Share, int] = {}  # With their sizes. The one that read last comes last.
        self._total_behind = 0

    def may_collect(self, size: int) -> bool:
        """Whether an answer of this size may wait for its end. Half of the room is not for large ones."""
        return size <= SMALL_ANSWER or self.total <= self._live.settings.limits.max_total_answers // 2

    def may_record(self, size: int) -> bool:
        """Clients that are behind do not count, or they could cost the others their resumes."""
        total, limit = self.total - self._total_behind, self._live.settings.limits.max_total_answers
        return total <= limit // 2 or total + _RECORD_WEIGHT * size <= limit * 3 // 4

    def resize(self, share: "Share", size: int) -> None:
        change, share.size = size - share.size, size
        self.total += change
        self._shares.add(share)
        if share in self._behind:
            self._behind[share] = size
            self._total_behind += change
        while change > 0 and self.total > self._live.settings.limits.max_total_answers:
            (next(iter(self._behind), None) or max(self._shares, key=lambda each: each.size)).evict()

    def set_behind(self, share: "Share", behind: bool) -> None:
        self._total_behind -= self._behind.pop(share, 0)
        if behind:
            self._behind[share] = share.size
            self._total_behind += share.size

    def remove(self, share: "Share") -> None:
        self._total_behind -= self._behind.pop(share, 0)
        self._shares.discard(share)
        self.total -= share.size
        share.size = 0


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
