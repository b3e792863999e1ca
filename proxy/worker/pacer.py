"""Paces rescued requests, so that one engine's whole load does not hit another as cold prefills at once."""

import asyncio

# A slot comes back at the request's first output. A whole answer shows none, so it gets a short turn.
STREAM_TURN, ANSWER_TURN = 10.0, 0.1


class Slot:
    def __init__(self, slots: asyncio.Semaphore, turn: float) -> None:
        self._slots: asyncio.Semaphore | None = slots
        self._timer = asyncio.get_running_loop().call_later(turn, self.release)

    def release(self) -> None:
        if self._slots is not None:
            self._timer.cancel()
            self._slots.release()
            self._slots = None


class Pacer:
    """For one backend."""

    def __init__(self, concurrent: int) -> None:
        self._slots = asyncio.Semaphore(concurrent)

    async def take_slot(self, *, stream: bool) -> Slot:
        await self._slots.acquire()
        return Slot(self._slots, STREAM_TURN if stream else ANSWER_TURN)
