"""What tells a saved, a lost and a refused request apart."""

from http import HTTPStatus

from proxy.apis.errors import Code
from proxy.apis.failures import FailureKind
from proxy.link.counters import REFUSED
from proxy.link.incidents import Encounter, Fate, Result
from proxy.worker.call import Call

_NO_DEATHS = (FailureKind.BUSY, FailureKind.DRAINED)
LOST = frozenset(
    code.label for code in (Code.ENGINE_DEAD, Code.ENGINE_STALLED, Code.ENGINE_ERROR, Code.INTERNAL_ERROR)
)


def result_of(call: Call, fate: Fate) -> Result:
    return Result(fate, call.id, call.key_name, "mid_answer" if _has_begun(call) else "before_output")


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
