"""Runs blocking work on the state directory without holding up the event loop or Lifeline's exit."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_thread(job: Callable[[], T]) -> asyncio.Future[T]:
    """A daemon thread: Python waits at exit for an executor's, and a hung mount would never let it go."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result.set_result(job())
        except Exception as error:  # noqa: BLE001 - it is raised again in whoever waits.
            result.set_exception(error)

    try:
        threading.Thread(target=work, name="state", daemon=True).start()
    except RuntimeError as error:  # The machine is out of threads.
        result.set_exception(OSError(str(error)))
    return asyncio.wrap_future(result)
