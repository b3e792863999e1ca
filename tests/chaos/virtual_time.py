"""An event loop whose clock jumps to the next timer, so that minutes take milliseconds."""

import asyncio
import selectors
import sys
import time


class _Selector(selectors.DefaultSelector):
    now, last_jump = 1000.0, 0.0

    def select(self, timeout=None):
        if ready := super().select(0):
            timeout = 0
        assert timeout is not None, "every task waits for ever"
        self.now += timeout + 1e-6  # A real clock never stands still.
        self.last_jump = timeout or self.last_jump
        return ready


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Selector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    @property
    def last_jump(self):
        return self._clock.last_jump

    def lend_clock(self, patch):
        """To every module of Lifeline that reads the time."""
        for name, module in list(sys.modules.items()):
            if name.startswith("proxy.") and vars(module).get("monotonic") is time.monotonic:
                patch.setattr(module, "monotonic", self.time)


async def settle():
    """Until no message is on its way: the clock jumps only when nothing else is left to do."""
    while True:
        await asyncio.sleep(0.001)
        if asyncio.get_running_loop().last_jump > 0.0009:
            return
