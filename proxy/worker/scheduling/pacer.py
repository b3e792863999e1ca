"""Paces rescued requests, so that one engine's whole load does not hit another as cold prefills at once."""

import asyncio

# A permit comes back at the request's first output. A whole answer shows none, so it gets a short turn.
STREAM_TURN, ANSWER_TURN = 10.0, 0.1


class RescuePermit:
    def __init__(self, permits: asyncio.Semaphore, turn: float) -> None:
        self._permits: asyncio.Semaphore | None = permits
        self._timer = asyncio.get_running_loop().call_later(turn, self.release)

    def release(self) -> None:
        if self._permits is not None:
            self._timer.cancel()
            self._permits.release()
            self._permits = None


class Pacer:
    """For one backend."""

    def __init__(self, concurrent: int) -> None:
        self._permits = asyncio.Semaphore(concurrent)

    async def acquire(self, *, stream: bool) -> RescuePermit:
        await self._permits.acquire()
        return RescuePermit(self._permits, STREAM_TURN if stream else ANSWER_TURN)
