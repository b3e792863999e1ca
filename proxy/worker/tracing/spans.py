"""A span for each request, and one under it for each attempt. They hold no prompt, key, path or query."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from http import HTTPMethod
from time import monotonic, time_ns
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, get_current_span, set_span_in_context

from proxy.apis.errors import Code
from proxy.apis.failures import Failure, FailureKind
from proxy.apis.http import Request
from proxy.link.backend import Backend
from proxy.link.incidents import Fate
from proxy.worker.call import Call
from proxy.worker.history import FailedAttempt
from proxy.worker.record.outcomes import fate_of
from proxy.worker.tracing.export import TraceExport

_Attributes = dict[str, str | int | bool]
_SERVER_ERRORS = frozenset(code.label for code in Code if code.status >= 500)


@dataclass(slots=True)
class _Open:
    request: Span
    attempt: Span | None = None


class Traces:
    def __init__(self, export: TraceExport) -> None:
        self.close = export.close
        self._tracer = export.tracer
        self._propagator = export.propagator
        self._open: dict[int, _Open] = {}  # By the id of the Call.

    def begin_request(self, call: Call, headers: Mapping[str, str]) -> None:
        if call.request.is_hop and headers.get("user-agent", "").startswith("lifeline/"):
            return  # A gateway's probe.
        carrier: dict[str, str] = {}
        for name, value in headers.items():
            name = name.lower()
            carrier[name] = f"{carrier[name]},{value}" if name in carrier else value
        caller = get_current_span(self._propagator.extract(carrier, Context()))
        name = f"{_method(call, unknown='HTTP')} {call.request.route.label}"
        span = self._tracer.start_span(name, set_span_in_context(caller, Context()), SpanKind.SERVER)
        self._open[id(call)] = _Open(span)

    def begin_attempt(self, call: Call, request: Request, resume_method: str | None) -> Request:
        if (spans := self._open.get(id(call))) is None:
            return request
        if spans.attempt is None:  # Otherwise it is being sent again, after an idle connection had closed.
            spans.attempt = self._tracer.start_span(
                "attempt", set_span_in_context(spans.request, Context()), SpanKind.CLIENT
            )
            spans.attempt.set_attribute("lifeline.attempt", call.history.attempts)
            if resume_method is not None:
                spans.attempt.set_attribute("lifeline.resume_method", str(resume_method))
        own: dict[str, str] = {}
        self._propagator.inject(own, set_span_in_context(spans.attempt, Context()))
        return replace(request, headers=_with_headers(request.headers, own))

    def end_attempt(self, call: Call, backend: Backend, status: int, failure: Failure | None) -> None:
        if (spans := self._open.get(id(call))) is None:
            return
        span, spans.attempt = spans.attempt, None
        if span is None:
            if failure is not None:
                spans.request.add_event("not sent", {"lifeline.backend": backend.name, **_why(failure.kind)})
            return
        address = urlsplit(backend.url)
        _set(
            span,
            {
                "http.request.method": _method(call),
                "http.response.status_code": status or None,
                "server.address": address.hostname,
                "server.port": address.port,
                "lifeline.backend": backend.name,
            },
        )
        # A refusal is the client's own doing, unless the request's span says otherwise in hindsight.
        if failure is not None and failure.kind is not FailureKind.REJECTED:
            span.set_attributes(_why(failure.kind))
            span.set_status(StatusCode.ERROR, failure.detail)
        span.end()

    def end_request(self, call: Call) -> None:
        spans = self._open.pop(id(call), None)
        if spans is None or not (span := spans.request).is_recording():
            return
        _set(
            span,
            {
                "http.request.method": _method(call),
                "http.route": call.request.route.label,
                "http.response.status_code": call.response.status or None,
                # Until an engine has served it, a model's name is only the client's text.
                "gen_ai.request.model": call.target.model
                if call.response.outcome == "ok" and call.request.route.task
                else None,
                "lifeline.request_id": call.request.id,
                "lifeline.outcome": call.response.outcome,
                "lifeline.attempts": call.history.attempts,
                "lifeline.backend": call.history.backend.name if call.history.backend else None,
                "lifeline.stream": call.request.intent.stream,
                "lifeline.held": call.clock.was_held,
                "lifeline.key": call.request.key_name,
            },
        )
        if call.response.first_output_at is not None:
            span.add_event("first output", timestamp=_wall_time(call.response.first_output_at))
        for failed in call.history.failures:
            span.add_event("attempt failed", _in_hindsight(failed), _wall_time(failed.at))
        if call.response.outcome in _SERVER_ERRORS or fate_of(call) is Fate.LOST:
            span.set_attribute("error.type", call.response.outcome)
            span.set_status(StatusCode.ERROR)
        span.end()


def _with_headers(lines: bytes, own: dict[str, str]) -> bytes:
    """A `tracestate` belongs to its `traceparent`, and goes with it."""
    names = [*own, "tracestate"] if "traceparent" in own else own
    replaced = tuple(f"{name.lower()}:".encode() for name in names)
    kept = [line for line in lines.split(b"\r\n") if line and not line.lower().startswith(replaced)]
    return b"\r\n".join([*kept, *(f"{name}: {value}".encode() for name, value in own.items()), b""])


def _in_hindsight(failed: FailedAttempt) -> _Attributes:
    backend, kind = failed.backend, failed.kind()
    found: _Attributes = {"lifeline.backend": backend.name, **_why(kind)}
    is_latest_death = backend.deaths == failed.deaths_before + 1
    if is_latest_death and backend.incident and kind in (FailureKind.DEAD, FailureKind.STALLED):
        found["lifeline.incident"] = backend.incident
    return found


def _why(kind: FailureKind) -> _Attributes:
    return {"error.type": kind.value}


def _set(span: Span, attributes: Mapping[str, str | int | bool | None]) -> None:
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})


def _method(call: Call, unknown: str = "_OTHER") -> str:
    method = call.request.message.method
    return method if method in HTTPMethod.__members__ else unknown


def _wall_time(moment: float) -> int:
    return time_ns() - int((monotonic() - moment) * 1e9)
