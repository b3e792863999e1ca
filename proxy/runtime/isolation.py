"""Keeps a bug in one of Lifeline's jobs or listeners from ending the others, and with them the engines."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import ParamSpec

Arguments = ParamSpec("Arguments")

FIRST_DELAY, LONGEST_DELAY = 0.1, 5.0


@contextmanager
def contained() -> Iterator[None]:
    """An exception goes to the event loop's handler, which logs and counts it, and no further."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - serving matters more than whatever failed.
        asyncio.get_running_loop().call_exception_handler({"message": "internal error", "exception": error})


def notify(
    listeners: Iterable[Callable[Arguments, object]], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> None:
    for listener in listeners:
        with contained():
            listener(*args, **kwargs)


async def keep_running(job: Callable[[], Awaitable[None]]) -> None:
    """Until it returns or is cancelled. After an exception it starts again."""
    delay = FIRST_DELAY
    while True:
        began = monotonic()
        with contained():
            return await job()
        delay = FIRST_DELAY if monotonic() - began > LONGEST_DELAY else min(2 * delay, LONGEST_DELAY)
        await asyncio.sleep(delay)
