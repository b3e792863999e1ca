"""Where requests wait while every backend that could take them is full. Clients take turns."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from proxy.apis.errors import Code, ProxyError
from proxy.config import Live
from proxy.link.backend import Backend
from proxy.link.pool import Pool
from proxy.worker.call import Call

_RESCUED = ""  # The line of requests that were admitted once, and lost their engine. It goes first.


@dataclass(slots=True, eq=False)
class _Waiter:
    call: Call
    line: str
    woken: asyncio.Future[None]
    backend: Backend | None = None
    is_displaced: bool = False


_Line = OrderedDict[_Waiter, None]  # Any of them can leave at no cost.


class Queue:
    def __init__(
        self, live: Live, take_room: Callable[[Call], Backend | None], free_room: Callable[[Backend], None]
    ) -> None:
        self._live = live
        self._take_room = take_room
        self._free_room = free_room
        self._lines: dict[str, _Line] = {}  # The one whose turn is next comes first.

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    async def wait(self, call: Call, timeout: float) -> Backend | None:
        """A backend on which the request has room. None if it is to look again. Raises ProxyError."""
        line = (
            _RESCUED
            if call.history.lost_its_engine
            else call.request.key_name or call.request.http.remote or "?"
        )
        if line != _RESCUED:
            self._make_room(line)
        waiter = _Waiter(call, line, asyncio.get_running_loop().create_future())
        self._lines.setdefault(line, OrderedDict())[waiter] = None
        try:
            await asyncio.wait([waiter.woken], timeout=timeout)
        except asyncio.CancelledError:
            if waiter.backend is not None:
                self._free_room(waiter.backend)
            raise
        finally:
            if not waiter.woken.done():
                self._wake(waiter)
        if waiter.is_displaced:
            raise _full()
        return waiter.backend

    def admit(self, may_be_room: Callable[[], bool] = lambda: True) -> None:
        """Call it whenever there may be room. It is given out at once, so no newcomer can slip in."""
        while self._lines and may_be_room() and (waiter := self._admit_next()):
            self._wake(waiter)
            if waiter.line in self._lines:
                self._lines[waiter.line] = self._lines.pop(waiter.line)

    def review(self) -> None:
        """After a change in the fleet. Those whose backends are not full but gone must be held instead."""
        self.admit()
        available: dict[Pool, list[Backend]] = {}
        for waiter in list(self._in_turn()):
            if (pool := waiter.call.pool) not in available:
                available[pool] = pool.available()
            if waiter.call.history.unfit.issuperset(available[pool]):
                self._wake(waiter)

    def _in_turn(self) -> Iterator[_Waiter]:
        yield from self._lines.get(_RESCUED, ())
        for name, line in self._lines.items():
            if name != _RESCUED:
                yield from line

    def _admit_next(self) -> _Waiter | None:
        full = set()
        for waiter in self._in_turn():
            if (pool := waiter.call.pool) in full:
                continue
            if backend := self._take_room(waiter.call):
                waiter.backend = backend
                return waiter
            if not (
                waiter.call.history.unfit or waiter.call.history.failures or waiter.call.target.preferred
            ):
                full.add(pool)
        return None

    def _make_room(self, name: str) -> None:
        """One client cannot keep the others out: in a full queue, the longest line loses its last."""
        lines = [line for other, line in self._lines.items() if other != _RESCUED]
        if sum(map(len, lines)) < self._live.settings.admission.max_queued:
            return
        longest = max(lines, key=len, default=OrderedDict())
        if len(longest) <= len(self._lines.get(name, ())) + 1:
            raise _full()
        last = next(reversed(longest))
        last.is_displaced = True
        self._wake(last)

    def _wake(self, waiter: _Waiter) -> None:
        line = self._lines[waiter.line]
        del line[waiter]
        if not line:
            del self._lines[waiter.line]
        waiter.woken.set_result(None)


def _full() -> ProxyError:
    return ProxyError(Code.OVERLOADED, "The queue is full (admission.max_queued). Retry shortly.", 1)
