"""Turns what the request path reports into metrics and log lines."""

import logging
from functools import cache
from time import monotonic
from typing import Any

from prometheus_client import Counter, Histogram

from proxy.apis.errors import Code
from proxy.apis.failures import FailureKind
from proxy.apis.routes import MODELS
from proxy.link.backend import Backend
from proxy.link.counters import LATENCY_BUCKETS, RequestCounters
from proxy.link.incidents import Encounter, Fate, Incidents, Result
from proxy.runtime.logs import Logs
from proxy.runtime.metrics import Metrics
from proxy.worker.call import Call, FailedAttempt
from proxy.worker.poison.strikes import Suspect, Verdict
from proxy.worker.record.hang_ups import SilentHangUps, encounters_on_leaving, left_an_outage
from proxy.worker.record.outcomes import failures_of, fate_of, result_of
from proxy.worker.stream import Method

_ROUTINE_OUTCOMES = ("ok", "client_error", "client_closed")
_FOUND_NO_ENGINE = {
    code.label for code in (Code.ENGINE_RESTARTING, Code.ENGINE_FAILED, Code.NO_HEALTHY_BACKEND)
}


class RequestRecorder:
    def __init__(self, metrics: Metrics, counters: RequestCounters, incidents: Incidents, logs: Logs) -> None:
        self._incidents = incidents
        self._counters = counters
        self._duration = metrics.histogram(
            "request_duration", "Time to a request's end.", LATENCY_BUCKETS, "route", "caller"
        )
        self._retries = metrics.counter("retries", "Failed attempts that were followed by another.", "reason")
        self._budget_spent = metrics.counter("retry_budget_exhausted", "Retries that the budget refused.")
        self._resumes = metrics.counter(
            "resumes", "Tries to go on with a broken stream.", "method", "outcome"
        )
        self._resume_gap = metrics.histogram(
            "resume_gap", "Time between a stream's last output and its first after a resume.", LATENCY_BUCKETS
        )
        self._verdicts = metrics.counter("suspects", "Requests suspected of killing an engine.", "verdict")
        self._fallbacks = metrics.counter("model_fallbacks", "Requests given to a fallback model.", "model")
        # A series that first appears at 1 has no increase for an alert to see.
        self._resumes.labels("none", "lost")
        self._verdicts.labels("quarantined")
        for method in Method:
            self._resumes.labels(method, "ok")
        for kind in FailureKind:
            self._retries.labels(kind)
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
            self._counters.first_token.labels(route, caller).observe(call.first_output_at - call.started)
            line["first_token_seconds"] = _rounded(call.first_output_at - call.started)
        if outcome == "client_closed":
            self._count_hang_up(call)
        elif call.setbacks or outcome != "ok":
            self._count_trouble(call)
        if call.is_hop and call.route is MODELS and outcome == "ok":  # Each gateway asks every few seconds.
            self._log.debug("request", **line)
        else:
            self._logs.show_request(line, is_routine=outcome in _ROUTINE_OUTCOMES)

    def retried(self, call: Call, setback: FailedAttempt) -> None:
        reason = setback.kind().value
        self._retries.labels(reason).inc()
        self._log.warning(
            "retrying",
            request_id=call.id,
            backend=setback.backend.name,
            failure=reason,
            detail=setback.failure.detail,
        )

    def resumed(self, call: Call, method: str, outcome: str, detail: str, gap: float | None) -> None:
        self._resumes.labels(method, outcome).inc()
        extra: dict[str, Any] = {"detail": detail} if detail else {}
        if gap is not None:
            self._resume_gap.observe(gap)
            extra["gap_seconds"] = round(gap, 3)
        level = logging.INFO if outcome == "ok" else logging.WARNING
        self._log.log(level, "resume", request_id=call.id, method=str(method), outcome=outcome, **extra)

    def suspected(self, backend: Backend, suspect: Suspect) -> None:
        self._incidents.note_suspect(
            backend, suspect.request_id, suspect.fingerprint, str(suspect.verdict), suspect.key_name
        )

    def judged(self, suspect: Suspect) -> None:
        self._verdicts.labels(suspect.verdict).inc()
        level = logging.ERROR if suspect.verdict is Verdict.QUARANTINED else logging.INFO
        named = {"request_id": suspect.request_id, "fingerprint": suspect.fingerprint}
        self._log.log(
            level,
            f"suspect {suspect.verdict}",
            **named,
            **{"key": suspect.key_name} if suspect.key_name else {},
        )

    def fell_back(self, call: Call, reason: str) -> None:
        self._fallbacks.labels(call.model).inc()
        self._log.warning("falling back", request_id=call.id, model=call.model, reason=reason)

    def limited(self, backend: Backend, limit: int | None) -> None:
        self._log.warning("concurrency limit", backend=backend.name, limit=limit)

    def budget_spent(self) -> None:
        self._budget_spent.inc()

    def crashed(self, call: Call, error: Exception) -> None:
        self._logs.show_internal_error(error, request_id=call.id)

    def _find_series(self, route: str, outcome: str, caller: str) -> tuple[Counter, Histogram]:
        return self._counters.finished.labels(route, outcome, caller), self._duration.labels(route, caller)

    def _count_trouble(self, call: Call) -> None:
        if (fate := fate_of(call)) is None:
            return
        result = result_of(call, fate)
        if fate is Fate.SAVED:
            self._counters.saved.inc()
        elif fate is Fate.LOST:
            self._counters.lost.labels(result.phase).inc()
        else:
            self._counters.refused.labels(call.outcome).inc()
        if call.is_hop:
            return  # Only its sender knows whether it was saved.
        self._incidents.count_request(result, failures_of(call))
        if call.outcome in _FOUND_NO_ENGINE:
            self._incidents.count_wait(result, call.pool.backends, call.started)

    def _count_hang_up(self, call: Call) -> None:
        if not call.may_wait:
            return
        if not left_an_outage(call):
            self._silent_hang_ups.note(call)
            return
        result = result_of(call, Fate.LOST)
        self._count_giving_up(result, failures_of(call) + encounters_on_leaving(call))
        if call.was_held or call.turned_away:
            self._incidents.count_wait(result, call.pool.backends, call.started)

    def _count_giving_up(self, result: Result, encounters: list[Encounter]) -> None:
        self._counters.lost.labels(result.phase).inc()
        self._log.warning("client gave up", request_id=result.request_id, phase=result.phase)
        self._incidents.count_request(result, encounters)


def _rounded(seconds: float) -> float:
    return round(seconds * 1000) / 1000
