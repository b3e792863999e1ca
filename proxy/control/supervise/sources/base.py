"""Keeps a log source going. An engine is served and restarted without its log, so nothing here is fatal."""

import asyncio
from time import monotonic
from typing import Protocol

from structlog.typing import FilteringBoundLogger

_FIRST_DELAY, _LONGEST_DELAY = 0.25, 5.0
_STEADY_AFTER = 60.0


class SourceError(Exception):
    """The message is for the log, so it holds no secret."""


class Source(Protocol):
    async def follow(self) -> None:
        """Passes on lines until it raises SourceError. The next call goes on from there if it can."""


async def keep_following(source: Source, log: FilteringBoundLogger) -> None:
    delay, complaint = _FIRST_DELAY, None
    while True:
        started = monotonic()
        try:
            await source.follow()
        except SourceError as error:
            if monotonic() - started > _STEADY_AFTER:
                delay, complaint = _FIRST_DELAY, None
            if str(error) != complaint:
                log.warning("cannot follow the engine's log; still trying", reason=str(error))
            complaint = str(error)
        await asyncio.sleep(delay)
        delay = min(2 * delay, _LONGEST_DELAY)
