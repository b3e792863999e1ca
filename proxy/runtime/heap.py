"""Gives freed memory back to the system. glibc keeps whatever lies below a block that is still in use."""

import asyncio
import ctypes
from collections.abc import Callable

LOOK_EVERY = 1.0


async def trim_while_idle(is_idle: Callable[[], bool]) -> None:
    """Until cancelled. Under load the pages are used again, and trimming would hold up every stream."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim is not None:
        await asyncio.sleep(LOOK_EVERY)
        if is_idle():
            trim(0)
