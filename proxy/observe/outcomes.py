"""What tells a saved, a lost and a refused request apart."""

from dataclasses import dataclass
from enum import Enum, auto
from http import HTTPStatus
from typing import Self

from proxy.fleet.backend import Backend
from proxy.gateway.call import Call
from proxy.wire.errors import Code
from proxy.wire.failures import FailureKind

_NO_DEATHS = (FailureKind.BUSY, FailureKind.DRAINED)
LOST = frozenset(
    code.label for code in (Code.ENGINE_DEAD, Code.ENGINE_STALLED, Code.ENGINE_ERROR, Code.INTERNAL_ERROR)
)
REFUSED = frozenset(
    code.label
    for code in (Code.ENGINE_RESTARTING, Code.NO_HEALTHY_BACKEND, Code.ENGINE_FAILED, Code.OVERLOADED)
)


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

    @classmethod
    def of(cls, call: Call, fate: Fate) -> Self:
        return cls(fate, call.id, call.key_name, "mid_answer" if _has_begun(call) else "before_output")


@dataclass(frozen=True, slots=True)
class Encounter:
    """A backend failed a request, or kept it waiting. A death may turn out to be behind that."""

    backend: Backend
    deaths_before: int
    at: float


def fate_of(call: Call) -> Fate | None:
    """Of a request whose client stayed. Another Lifeline may yet save what this one could not."""
    if call.outcome == "ok":
        return Fate.SAVED if call.setbacks else None
    if call.outcome.startswith("client_") or not call.may_wait:
        return None
    was_dropped = call.outcome == Code.SHUTTING_DOWN.label and (call.attempts or call.was_held)
    if _has_begun(call) or failures_of(call) or was_dropped or call.outcome in LOST:
        return Fate.LOST
    return Fate.REFUSED if call.outcome in REFUSED else None


def failures_of(call: Call) -> list[Encounter]:
    failed = (setback for setback in call.setbacks if setback.failure.kind not in _NO_DEATHS)
    return [Encounter(setback.backend, setback.deaths_before, setback.at) for setback in failed]


def _has_begun(call: Call) -> bool:
    return call.first_output_at is not None or call.status == HTTPStatus.SWITCHING_PROTOCOLS
