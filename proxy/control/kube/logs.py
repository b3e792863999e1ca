"""Reads the end of a container's log after a death. No log is followed, so a quiet fleet costs nothing."""

import asyncio
import math
import re
from collections import deque
from datetime import datetime, timedelta
from time import monotonic

from proxy.control.kube.api import Api, ApiError, Resource
from proxy.control.kube.objects import Ending
from proxy.control.kube.pods import EnginePod
from proxy.control.supervise.output import LONGEST_READ, REST, LineSplitter, OnLine

TAIL_LINES = 3000
MAX_KEPT = 4 * 1024 * 1024
READ_TIMEOUT = 3.0
_STAMP = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d))(?: |$)")

_Line = tuple[datetime, str]


class LastLines:
    """Of one run. It may be read several times, and each line is passed on once."""

    def __init__(self, api: Api, since: float | None, on_line: OnLine) -> None:
        self._api = api
        self._since = since  # Monotonic. What the engine wrote before then, it has outlived.
        self._on_line = on_line
        self._passed: set[_Line] = set()

    async def read_current(self, pod: EnginePod) -> None:
        """Raises ApiError."""
        await self._pass_on(await self._fetch(pod, previous=False))

    async def read_ended(self, pod: EnginePod, ending: Ending) -> None:
        """The kubelet may be a step ahead of the pod's status, so the run is known by its times."""
        is_previous = pod.container.state.terminated is None
        failure = None
        for previous in (is_previous, not is_previous):
            try:
                lines = [line for line in await self._fetch(pod, previous) if _is_within(line[0], ending)]
            except ApiError as error:
                if error.status != 400:  # It has no such run.
                    raise
                failure = error if previous == is_previous else failure
                continue
            if lines:
                await self._pass_on(lines)
                return
        if failure:
            raise failure

    async def _fetch(self, pod: EnginePod, previous: bool) -> list[_Line]:
        query: dict[str, str | int] = {
            "container": pod.container.name,
            "previous": str(previous).lower(),
            "timestamps": "true",
            "tailLines": TAIL_LINES,
        }
        if self._since is not None:
            query["sinceSeconds"] = math.ceil(monotonic() - self._since)
        tail = _Tail()
        splitter = LineSplitter(tail.take)
        async with self._api.exchange("GET", Resource.LOG, pod.name, query, timeout=READ_TIMEOUT) as response:
            async for piece in response.content.iter_chunked(64 * 1024):
                splitter.feed(piece)
                await asyncio.sleep(0)
        splitter.end()
        return list(tail.lines)

    async def _pass_on(self, lines: list[_Line]) -> None:
        rested_at = monotonic()
        for line in lines:
            if line not in self._passed:
                self._on_line(line[1])
            if monotonic() - rested_at > LONGEST_READ:
                await asyncio.sleep(REST)
                rested_at = monotonic()
        self._passed.update(lines)


class _Tail:
    """The server's own limit on bytes would cut off the end, where the cause is."""

    def __init__(self) -> None:
        self.lines: deque[_Line] = deque()
        self._size = 0
        self._time: datetime | None = None

    def take(self, text: str) -> None:
        # The parts of a progress bar have no time of their own.
        if stamp := _STAMP.match(text):
            try:
                self._time, text = datetime.fromisoformat(stamp[1]), text[stamp.end() :]
            except ValueError:
                return
        if self._time is None or not text:
            return
        self.lines.append((self._time, text))
        self._size += len(text)
        while self._size > MAX_KEPT or len(self.lines) > 2 * TAIL_LINES:
            self._size -= len(self.lines.popleft()[1])


def _is_within(time: datetime, ending: Ending) -> bool:
    """A status has whole seconds only."""
    began, finished = ending.started_at, ending.finished_at
    return (began is None or began <= time) and (finished is None or time < finished + timedelta(seconds=1))
