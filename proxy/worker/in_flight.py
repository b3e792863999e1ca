"""The requests that are in this worker now, and the drain that waits for them."""

from proxy.apis.errors import Code, ProxyError
from proxy.link.cells import IN_FLIGHT
from proxy.link.table import Table
from proxy.runtime.descriptors import Descriptors
from proxy.runtime.notifier import Notifier
from proxy.worker.call import Call

LAST_WORDS_TIMEOUT = 1.0


class InFlight:
    def __init__(self, descriptors: Descriptors, table: Table) -> None:
        self.draining = False
        self.calls: set[Call] = set()
        self._descriptors = descriptors
        self._cells = table.own
        self._ended = Notifier()

    def add(self, call: Call) -> None:
        self.calls.add(call)
        self._cells[IN_FLIGHT] = len(self.calls)

    def remove(self, call: Call) -> None:
        self.calls.remove(call)
        self._cells[IN_FLIGHT] = len(self.calls)
        if self.draining:
            self._ended.fire()

    def check_room(self) -> None:
        """For the request that was just added. Raises ProxyError."""
        if self.draining:
            raise ProxyError(Code.SHUTTING_DOWN, "Lifeline is shutting down.", 1)
        if len(self.calls) > self._descriptors.max_clients:
            message = "Lifeline has as many requests as its limit on open files allows."
            raise ProxyError(Code.OVERLOADED, message, 1)

    def locate(self, request_id: str) -> tuple[str, int] | None:
        """The name of the backend that has this request, and the number of the attempt."""
        for call in self.calls:
            if call.request.id == request_id and call.history.backend:
                return call.history.backend.name, call.history.attempts
        return None

    def set_draining(self, draining: bool) -> None:
        self.draining = draining

    async def drain(self, timeout: float) -> None:
        self.draining = True
        await self._ended.until(lambda: not self.calls, timeout)

    def interrupt_all(self) -> None:
        for call in self.calls:
            message = "Lifeline shut down before the answer was complete."
            call.response.interrupt(ProxyError(Code.SHUTTING_DOWN, message, 1, call.is_safe_to_repeat))

    async def end_all(self) -> None:
        self.interrupt_all()
        await self.drain(LAST_WORDS_TIMEOUT)
