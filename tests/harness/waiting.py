import asyncio
import inspect
import time

DEADLINE = 30
_PAUSE = 0.02


async def eventually(condition, timeout=DEADLINE, longest_pause=_PAUSE):
    """Polls a plain or async function until it returns something true, and returns that.

    A costly condition may be given a `longest_pause`, which the pauses reach as the wait goes on.
    """
    began = time.monotonic()
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        waited = time.monotonic() - began
        assert waited < timeout, f"still false after {timeout} s: {inspect.getsource(condition)}"
        await asyncio.sleep(min(max(waited / 10, _PAUSE), longest_pause))
