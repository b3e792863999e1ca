"""What supervision reports for the record of a death. The implementation is passed in from above."""

from typing import Protocol

from proxy.link.backend import Backend


class Witness(Protocol):
    def saw_line(self, backend: Backend, line: str) -> None:
        """A line of the engine's log, from any source. It keeps `backend.diagnosis` current."""

    def saw_exit(self, backend: Backend, code: int) -> None:
        """`code` is negative for a signal. Only for an exit that Lifeline did not ask for."""

    def note(self, backend: Backend, event: str) -> None:
        """A sentence for the timeline of the backend's latest incident."""

    async def before_kill(self, backend: Backend, pid: int | None) -> None:
        """Returns within seconds, with the cause as settled as it will get and the incident saved."""
