"""What the request path tells control for the record of a death."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from proxy.link.backend import Backend


class Fate(Enum):
    SAVED = auto()
    LOST = auto()
    REFUSED = auto()


@dataclass(slots=True)
class Result:
    """What is counted of a request. It holds no body, so it may outlast the request."""

    fate: Fate
    request_id: str
    key: str | None
    phase: str
    is_in_an_incident: bool = False

    def claim(self) -> bool:
        """A request may be offered to several incidents. Only the first gets it."""
        was_free, self.is_in_an_incident = not self.is_in_an_incident, True
        return was_free


@dataclass(frozen=True, slots=True)
class Encounter:
    """A backend failed a request, or kept it waiting. A death may turn out to be behind that."""

    backend: Backend
    deaths_before: int
    at: float


class Incidents(Protocol):
    def count_request(self, result: Result, encounters: list[Encounter]) -> None: ...

    def count_wait(self, result: Result, backends: list[Backend], since: float) -> None: ...

    def note_suspect(
        self, backend: Backend, request_id: str, fingerprint: str, verdict: str, key: str | None
    ) -> None: ...
