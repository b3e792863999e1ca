"""Lifeline's own Prometheus series. Every label value is Lifeline's or the operator's, never a client's."""

import asyncio
import platform
from collections.abc import Callable, Iterator, Mapping
from urllib.parse import urlsplit

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from proxy import __version__
from proxy.fleet.backend import Backend, Change
from proxy.fleet.fleet import Fleet, Notice
from proxy.fleet.state import State
from proxy.gateway.resume.methods import Method
from proxy.observe.outcomes import REFUSED
from proxy.wire.failures import FailureKind

LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_RECOVERY_BUCKETS = (1, 2.5, 5, 10, 20, 40, 60, 120, 300, 600, 1800)


class Metrics:
    def __init__(self, fleet: Fleet) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        self.registry.register(_FleetCollector(fleet))
        build = {"version": __version__, "python": platform.python_version()}
        prometheus.Info("lifeline_build", "The running release.", registry=self.registry).info(build)

        self.requests = self._counter("requests", "Finished requests.", "route", "outcome", "caller")
        self.lost = self._counter("requests_lost", "Requests that a failure left unanswered.", "phase")
        self.refused = self._counter("requests_refused", "Requests that no backend took in time.", "outcome")
        self.saved = self._counter("requests_saved", "Requests answered in full after a failed attempt.")
        self.retries = self._counter("retries", "Failed attempts that were followed by another.", "reason")
        self.budget_spent = self._counter("retry_budget_exhausted", "Retries that the budget refused.")
        self.duration = self._histogram(
            "request_duration", "Time to a request's end.", LATENCY_BUCKETS, "route", "caller"
        )
        self.first_token = self._histogram(
            "time_to_first_token", "Time to a stream's first output.", LATENCY_BUCKETS, "route", "caller"
        )
        self.resumes = self._counter("resumes", "Tries to go on with a broken stream.", "method", "outcome")
        self.resume_gap = self._histogram(
            "resume_gap",
            "Time between a stream's last output and its first after a resume.",
            LATENCY_BUCKETS,
        )
        self.verdicts = self._counter("suspects", "Requests suspected of killing an engine.", "verdict")
        self.fallbacks = self._counter("model_fallbacks", "Requests given to a fallback model.", "model")
        self._deaths = self._counter("engine_deaths", "Deaths of engines that had served.", "backend")
        self._restarts = self._counter("engine_restarts", "Engine starts after the first.", "backend")
        self._failed_starts = self._counter(
            "engine_failed_starts", "Engine starts that never served.", "backend"
        )
        self._recovery = self._histogram(
            "recovery_duration", "Time from the last progress to being ready.", _RECOVERY_BUCKETS, "backend"
        )
        # A series that first appears at 1 has no increase for an alert to see.
        self.resumes.labels("none", "lost")
        for method in Method:
            self.resumes.labels(method, "ok")
        for kind in FailureKind:
            self.retries.labels(kind)
        self.lost.labels("before_output")
        self.lost.labels("mid_answer")
        for outcome in REFUSED:
            self.refused.labels(outcome)
        self.verdicts.labels("quarantined")
        self._fleet = fleet
        fleet.subscribe_to_notices(self._on_notice)
        self.gauge_by_backend(
            "backend_requests_in_flight", "Requests now on a backend.", lambda each: len(each.leases)
        )
        self.gauge_by_backend("backend_local", "1 for an engine on this machine or in this pod.", _is_local)
        self.gauge_by_backend(
            "backend_stalled", "1 for a suspect backend that makes no progress.", lambda each: each.is_stalled
        )
        self.gauge("tasks", "Tasks now on the event loop.", lambda: len(asyncio.all_tasks()))

    def gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        prometheus.Gauge(f"lifeline_{name}", description, registry=self.registry).set_function(read)

    def gauge_by_backend(self, name: str, description: str, read: Callable[[Backend], float]) -> None:
        self.registry.register(_BackendCollector(f"lifeline_{name}", description, self._fleet, read))

    def total(self, name: str, description: str, read: Callable[[], float]) -> None:
        self.registry.register(_TotalCollector(f"lifeline_{name}", description, read))

    def totals(self, name: str, description: str, label: str, counts: Mapping[str, int]) -> None:
        self.registry.register(_TotalsCollector(f"lifeline_{name}", description, label, counts))

    def record_change(self, change: Change) -> None:
        name = change.backend.name
        if change.is_death:
            # A rollout or an operator's restart ends each engine in this way, and must raise no alert.
            is_planned = change.is_expected or (change.backend.drains and not change.backend.leases)
            self._deaths.labels(name).inc(0 if is_planned else 1)
        elif change.new is State.DEAD:
            self._failed_starts.labels(name).inc()
        elif change.new is State.STARTING:
            self._restarts.labels(name).inc()
        if change.outage is not None:
            self._recovery.labels(name).observe(change.outage)

    def render(self) -> bytes:
        return prometheus.generate_latest(self.registry)

    def _on_notice(self, backend: Backend, notice: Notice) -> None:
        families = (self._deaths, self._restarts, self._failed_starts, self._recovery)
        if notice is Notice.JOINED:
            for family in families:
                family.labels(backend.name)
        elif notice is Notice.FORGOTTEN and self._fleet.find(backend.name) is None:
            for family in families:
                family.remove(backend.name)

    def _counter(self, name: str, description: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(f"lifeline_{name}_total", description, labels, registry=self.registry)

    def _histogram(
        self, name: str, description: str, buckets: tuple[float, ...], *labels: str
    ) -> prometheus.Histogram:
        full_name = f"lifeline_{name}_seconds"
        return prometheus.Histogram(full_name, description, labels, buckets=buckets, registry=self.registry)


def _is_local(backend: Backend) -> bool:
    return backend.supervised or urlsplit(backend.url).hostname in ("localhost", "127.0.0.1", "::1")


class _FleetCollector(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        states = GaugeMetricFamily(
            "lifeline_backend_state", "1 for the state that a backend is in.", labels=["backend", "state"]
        )
        for backend in self._fleet.backends:
            for state in State:
                states.add_metric([backend.name, state.value], backend.shown_state is state)
        yield states


class _BackendCollector(Collector):
    def __init__(self, name: str, description: str, fleet: Fleet, read: Callable[[Backend], float]) -> None:
        self._name, self._description, self._fleet, self._read = name, description, fleet, read

    def collect(self) -> Iterator[Metric]:
        family = GaugeMetricFamily(self._name, self._description, labels=["backend"])
        for backend in self._fleet.backends:
            family.add_metric([backend.name], self._read(backend))
        yield family


class _TotalCollector(Collector):
    def __init__(self, name: str, description: str, read: Callable[[], float]) -> None:
        self._name, self._description, self._read = name, description, read

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily(self._name, self._description, value=self._read())


class _TotalsCollector(Collector):
    def __init__(self, name: str, description: str, label: str, counts: Mapping[str, int]) -> None:
        self._name, self._description, self._label, self._counts = name, description, label, counts

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(self._name, self._description, labels=[self._label])
        for value, count in self._counts.items():
            family.add_metric([value], count)
        yield family
