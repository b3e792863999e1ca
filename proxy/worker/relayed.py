"""What a request makes of an error from another Lifeline."""

import asyncio
from time import monotonic

from proxy.apis.errors import Code
from proxy.apis.failures import Failure, FailureKind
from proxy.apis.hop import Relayed
from proxy.config import Settings
from proxy.link.backend import Backend
from proxy.worker.call import Call
from proxy.worker.poison.detector import PoisonDetector


async def take_in(
    call: Call, backend: Backend, error: Relayed, poison: PoisonDetector, settings: Settings
) -> None:
    """Raises ProxyError."""
    backend.report_sidecar(error.engine)
    if error.code == Code.REQUEST_QUARANTINED.label:
        raise poison.adopt(call, error.cause, error.incident)
    if error.restarting:
        if error.engine.state == "ready" and backend in call.turned_away:
            # The sidecar serves other models, so only asking again shows when this one is back.
            await asyncio.sleep(settings.health.interval)
        call.saw_recovery_at = monotonic()


def reached_no_engine(failure: Failure) -> bool:
    is_turned_away = failure.kind in (FailureKind.UNREACHABLE, FailureKind.DRAINED)
    return is_turned_away and failure.relayed is not None and not failure.relayed.reached


def has_queued_enough(call: Call, settings: Settings) -> bool:
    """Each sidecar has a queue of its own, and the waits in them must not add up."""
    busy = [each for each in call.setbacks if each.failure.kind is FailureKind.BUSY and each.failure.relayed]
    return sum(each.visit.age for each in busy) >= settings.admission.queue_timeout > 0
