"""What Lifeline's own paths need to know, on the API's port."""

from dataclasses import dataclass

from proxy.link.messages import Topic
from proxy.worker.copies.connection import ControlConnection
from proxy.worker.in_flight import InFlight

SCRAPE_TIMEOUT, TAKEOVER_TIMEOUT, PROBE_TIMEOUT = 5.0, 3.0, 0.5


@dataclass(frozen=True, slots=True)
class FromControl:
    _control: ControlConnection
    _in_flight: InFlight

    @property
    def draining(self) -> bool:
        return self._in_flight.draining

    async def scrape(self, authorization: str | None) -> bytes | None:
        about = (authorization or "").encode()
        return await self._control.ask(Topic.SCRAPE, SCRAPE_TIMEOUT, about, wait_for_control=TAKEOVER_TIMEOUT)

    async def engine_may_live(self) -> bool:
        """The kubelet must not kill an engine for want of a control process."""
        return await self._control.ask(Topic.ENGINE_MAY_LIVE, PROBE_TIMEOUT) != b"no"
