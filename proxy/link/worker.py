"""What control may ask of the request path."""

from typing import Protocol

from proxy.apis.hop import Report
from proxy.link.backend import Backend


class Worker(Protocol):
    @property
    def in_flight(self) -> int: ...

    @property
    def held(self) -> int:
        """Requests that wait for an engine."""

    @property
    def queued(self) -> int:
        """Requests that wait for room on one."""

    @property
    def draining(self) -> bool: ...

    def report(self) -> Report:
        """For a Lifeline that stands in front of this one."""

    async def drain(self, timeout: float) -> None:
        """Refuses new requests, and waits for those in flight."""

    async def end_all(self) -> None:
        """Ends what is still in flight with `shutting_down`."""

    def apply_new_settings(self) -> None:
        """After a reload."""

    def reopen(self) -> None:
        """After a drain that no exit has followed."""

    def excuse_death(self, backend: Backend) -> None:
        """Its engine is about to be broken on purpose, so no request is to blame."""

    def locate(self, request_id: str) -> tuple[str, int] | None:
        """The name of the backend that has this request, and the number of the attempt."""
