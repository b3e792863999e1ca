"""The requests that are in Lifeline now, and the drain that waits for them."""

from proxy.apis.errors import Code, ProxyError
from proxy.runtime.descriptors import Descriptors
from proxy.runtime.notifier import Notifier
from proxy.worker.call import Call

LAST_WORDS_TIMEOUT = 1.0


class InFlight:
    def __init__(self, descriptors: Descriptors) -> None:
        self.draining = False
        self.calls: set[Call] = set()
        self._descriptors = descriptors
        self._ended = Notifier()

    def add(self, call: Call) -> None:
        self.calls.add(call)

    def remove(self, call: Call) -> None:
        self.calls.remove(call)
        if self.draining:
            self._ended.fire()

    def check_room(self) -> None:
        """For the request that was just added. Raises ProxyError."""
        if self.draining:
            raise ProxyError(Code.SHUTTING_DOWN, "Lifeline is shutting down.", 1)
        if len(self.calls) > self._descriptors.max_clients:
            message = "Lifeline has as many requests as its limit on open files allows."
            raise ProxyError(Code.OVERLOADED, message, 1)

    async def drain(self, timeout: float) -> None:
        self.draining = True
        await self._ended.until(lambda: not self.calls, timeout)

    async def end_all(self) -> None:
        for call in self.calls:
            message = "Lifeline shut down before the answer was complete."
            call.response.interrupt(ProxyError(Code.SHUTTING_DOWN, message, 1, call.is_safe_to_repeat))
        await self.drain(LAST_WORDS_TIMEOUT)

    def reopen(self) -> None:
        self.draining = False
