"""A log line for each thing that happens to a backend."""

import logging
from typing import Any

from structlog.typing import FilteringBoundLogger

from proxy.link.backend import Backend, Change
from proxy.link.fleet import Notice
from proxy.policy.sidecar import describe
from proxy.policy.state import State

_LEVEL_OF_STATE = {State.SUSPECT: logging.WARNING, State.DEAD: logging.ERROR, State.FAILED: logging.ERROR}


def log_change(log: FilteringBoundLogger, change: Change) -> None:
    backend = change.backend
    extra: dict[str, Any] = {} if change.outage is None else {"outage_seconds": round(change.outage, 3)}
    if change.new in (State.DEAD, State.FAILED):
        cause = backend.diagnosis.cause if backend.diagnosis else "unknown"
        extra |= {"cause": cause, "incident": backend.incident}
    log.log(
        _LEVEL_OF_STATE.get(change.new, logging.INFO),
        f"backend {change.new}",
        backend=backend.name,
        state=change.new.value,
        previous=change.old.value,
        reason=change.reason,
        **extra,
    )


def log_notice(log: FilteringBoundLogger, backend: Backend, notice: Notice) -> None:
    if notice is Notice.REPORTED:
        if (report := backend.sidecar) and report.is_down:
            log.info(describe(report), backend=backend.name, restarting=report.restarting)
    elif notice is not Notice.FORGOTTEN:
        log.info(f"backend {notice}", backend=backend.name, requests=backend.in_flight)
