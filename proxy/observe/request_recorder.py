"""Turns what the request path reports into metrics and log lines."""

import logging
from functools import cache
from time import monotonic
from typing import Any

from prometheus_client import Counter, Histogram

from proxy.fleet.backend import Backend
from proxy.gateway.call import Call, Setback
from proxy.gateway.poison.strikes import Suspect, Verdict
from proxy.observe.coroner import Coroner
from proxy.observe.hang_ups import SilentHangUps, encounters_on_leaving, left_an_outage
from proxy.observe.logs import Logs
from proxy.observe.metrics import Metrics
from proxy.observe.outcomes import Encounter, Fate, Result, failures_of, fate_of
from proxy.wire.errors import Code
from proxy.wire.routes import MODELS

_ROUTINE_OUTCOMES = ("ok", "client_error", "client_closed")
_FOUND_NO_ENGINE = {
    code.label for code in (Code.ENGINE_RESTARTING, Code.ENGINE_FAILED, Code.NO_HEALTHY_BACKEND)
}


class RequestRecorder:
    def __init__(self, metrics: Metrics, coroner: Coroner, logs: Logs) -> None:
        self._coroner = coroner
        self._metrics = metrics
        self._logs = logs
        self._log = logs.log
        self._series = cache(self._find_series)  # Finding one costs more than using it.
        self._silent_hang_ups = SilentHangUps(self._count_giving_up)

    def finished(self, call: Call) -> None:
        route, outcome, seconds = call.route.label, call.outcome, monotonic() - call.started
        caller = "lifeline" if call.is_hop else "client"
        requests, duration = self._series(route, outcome, caller)
        requests.inc()
        duration.observe(seconds)
        line = {
            "request_id": call.id,
            "route": route,
            "status": call.status,
            "outcome": outcome,
            "backend": call.backend and call.backend.name,
            "attempts": call.attempts,
            "seconds": _rounded(seconds),
        }
        if call.client:
            line["key"] = call.client.name
        if call.first_output_at is not None and call.intent.stream and outcome != "client_error":
            self._metrics.first_token.labels(route, caller).observe(call.first_output_at - call.started)
            line["first_token_seconds"] = _rounded(call.first_output_at - call.started)
        if outcome == "client_closed":
            self._count_hang_up(call)
        elif call.setbacks or outcome != "ok":
            self._count_trouble(call)
        if call.is_hop and call.route is MODELS and outcome == "ok":  # Each gateway asks every few seconds.
            self._log.debug("request", **line)
        else:
            self._logs.show_request(line, is_routine=outcome in _ROUTINE_OUTCOMES)

    def retried(self, call: Call, setback: Setback) -> None:
        reason = setback.kind().value
        self._metrics.retries.labels(reason).inc()
        self._log.warning(
            "retrying",
            request_id=call.id,
            backend=setback.backend.name,
            failure=reason,
            detail=setback.failure.detail,
        )

    def resumed(self, call: Call, method: str, outcome: str, detail: str, gap: float | None) -> None:
        self._metrics.resumes.labels(method, outcome).inc()
        extra: dict[str, Any] = {"detail": detail} if detail else {}
        if gap is not None:
            self._metrics.resume_gap.observe(gap)
            extra["gap_seconds"] = round(gap, 3)
        level = logging.INFO if outcome == "ok" else logging.WARNING
        self._log.log(level, "resume", request_id=call.id, method=str(method), outcome=outcome, **extra)

    def suspected(self, backend: Backend, suspect: Suspect) -> None:
        self._coroner.note_suspect(
            backend, suspect.request_id, suspect.fingerprint, str(suspect.verdict), suspect.key_name
        )

    def judged(self, suspect: Suspect) -> None:
        self._metrics.verdicts.labels(suspect.verdict).inc()
        level = logging.ERROR if suspect.verdict is Verdict.QUARANTINED else logging.INFO
        named = {"request_id": suspect.request_id, "fingerprint": suspect.fingerprint}
        self._log.log(
            level,
            f"suspect {suspect.verdict}",
            **named,
            **{"key": suspect.key_name} if suspect.key_name else {},
        )

    def fell_back(self, call: Call, reason: str) -> None:
        self._metrics.fallbacks.labels(call.model).inc()
        self._log.warning("falling back", request_id=call.id, model=call.model, reason=reason)

    def limited(self, backend: Backend, limit: int | None) -> None:
        self._log.warning("concurrency limit", backend=backend.name, limit=limit)

    def budget_spent(self) -> None:
        self._metrics.budget_spent.inc()

    def crashed(self, call: Call, error: Exception) -> None:
        self._logs.show_internal_error(error, request_id=call.id)

    def _find_series(self, route: str, outcome: str, caller: str) -> tuple[Counter, Histogram]:
        metrics = self._metrics
        return metrics.requests.labels(route, outcome, caller), metrics.duration.labels(route, caller)

    def _count_trouble(self, call: Call) -> None:
        if (fate := fate_of(call)) is None:
            return
        result = Result.of(call, fate)
        if fate is Fate.SAVED:
            self._metrics.saved.inc()
        elif fate is Fate.LOST:
            self._metrics.lost.labels(result.phase).inc()
        else:
            self._metrics.refused.labels(call.outcome).inc()
        if call.is_hop:
            return  # Only its sender knows whether it was saved.
        self._coroner.count_request(result, failures_of(call))
        if call.outcome in _FOUND_NO_ENGINE:
            self._coroner.count_wait(result, call.pool.backends, call.started)

    def _count_hang_up(self, call: Call) -> None:
        if not call.may_wait:
            return
        if not left_an_outage(call):
            self._silent_hang_ups.note(call)
            return
        result = Result.of(call, Fate.LOST)
        self._count_giving_up(result, failures_of(call) + encounters_on_leaving(call))
        if call.was_held or call.turned_away:
            self._coroner.count_wait(result, call.pool.backends, call.started)

    def _count_giving_up(self, result: Result, encounters: list[Encounter]) -> None:
        self._metrics.lost.labels(result.phase).inc()
        self._log.warning("client gave up", request_id=result.request_id, phase=result.phase)
        self._coroner.count_request(result, encounters)


def _rounded(seconds: float) -> float:
    return round(seconds * 1000) / 1000
