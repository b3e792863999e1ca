"""What the request path tells control for the record of a death."""

from dataclasses import dataclass
from enum import StrEnum, auto

from proxy.link.backend import Backend


class Fate(StrEnum):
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
