"""Follows a container's log, across restarts of the container and of Docker."""

import asyncio
import re
from collections import defaultdict
from contextlib import aclosing
from datetime import UTC, datetime
from time import monotonic

from proxy.control.supervise.docker_api import Container, DockerApi, DockerError
from proxy.control.supervise.output import LONGEST_READ, REST, LineSplitter, OnLine
from proxy.control.supervise.sources.base import SourceError

POLL_INTERVAL = 0.25
_FIRST_TAIL = 10_000  # Without a tail, Docker reads the whole of a long log to find a time.
# Docker pads its times, so they compare as text.
_TIME = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9})Z(?: |$)")


class DockerSource:
    def __init__(self, api: DockerApi, container: str, on_line: OnLine) -> None:
        self._api = api
        self._container = container
        self._on_line = on_line
        self._latest = self._known_until = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%f}000"
        self._tail: int | None = _FIRST_TAIL
        self._repeats = False  # Whether the entry being read was passed on before.

    async def follow(self) -> None:
        finished = None
        try:
            while True:
                container = await self._api.inspect(self._container)
                if container.run != finished:
                    await self._read(container)
                    finished = None if container.is_running else container.run
                await asyncio.sleep(POLL_INTERVAL)
        except DockerError as error:
            raise SourceError(str(error)) from None

    async def _read(self, container: Container) -> None:
        self._known_until = self._latest
        since = int(datetime.fromisoformat(f"{self._latest[:19]}Z").timestamp())
        streams: defaultdict[int, LineSplitter] = defaultdict(lambda: LineSplitter(self._take))
        rested_at = monotonic()
        async with aclosing(self._api.logs(container, since, self._tail)) as pieces:
            async for stream, piece in pieces:
                streams[stream].feed(piece)
                if monotonic() - rested_at > 5 * LONGEST_READ:
                    await asyncio.sleep(REST)
                    rested_at = monotonic()
        for lines in streams.values():
            lines.end()

    def _take(self, line: str) -> None:
        # The parts of a progress bar have no time of their own.
        if stamp := _TIME.match(line):
            self._repeats, line = stamp[1] <= self._known_until, line[stamp.end() :]
            if not self._repeats:
                self._latest, self._tail = max(self._latest, stamp[1]), None
        if line and not self._repeats:
            self._on_line(line)
