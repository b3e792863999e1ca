"""Lifeline's own Prometheus series. Every label value is Lifeline's or the operator's, never a client's."""

import asyncio
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from proxy import __version__
from proxy.runtime.totals import Family

Samples = Iterable[tuple[Sequence[str], float]]  # Each with its labels' values.


class Metrics:
    def __init__(self) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        build = {"version": __version__, "python": platform.python_version()}
        prometheus.Info("lifeline_build", "The running release.", registry=self.registry).info(build)
        self.gauge("tasks", "Tasks now on the event loop.", lambda: len(asyncio.all_tasks()))

    def counter(self, name: str, description: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(f"lifeline_{name}_total", description, labels, registry=self.registry)

    def histogram(
        self, name: str, description: str, buckets: tuple[float, ...], *labels: str
    ) -> prometheus.Histogram:
        full_name = f"lifeline_{name}_seconds"
        return prometheus.Histogram(full_name, description, labels, buckets=buckets, registry=self.registry)

    def gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        self.gauges(name, description, (), lambda: [((), read())])

    def gauges(self, name: str, description: str, labels: Sequence[str], read: Callable[[], Samples]) -> None:
        self.registry.register(_Reading(GaugeMetricFamily, name, description, labels, read))

    def total(self, name: str, description: str, read: Callable[[], float]) -> None:
        self.registry.register(_Reading(CounterMetricFamily, name, description, (), lambda: [((), read())]))

    def totals(self, name: str, description: str, label: str, counts: Mapping[str, int]) -> None:
        def read() -> Samples:
            return [((value,), count) for value, count in counts.items()]

        self.registry.register(_Reading(CounterMetricFamily, name, description, (label,), read))

    def collect(self) -> list[Family]:
        return [
            Family(
                one.name, one.type, one.documentation, [(*each[:2], float(each[2])) for each in one.samples]
            )
            for one in self.registry.collect()
        ]


@dataclass(frozen=True, eq=False)
class _Reading(Collector):
    """A family that is read at each scrape."""

    kind: type[GaugeMetricFamily | CounterMetricFamily]
    name: str
    description: str
    labels: Sequence[str]
    read: Callable[[], Samples]

    def collect(self) -> list[Metric]:
        family = self.kind(f"lifeline_{self.name}", self.description, labels=self.labels)
        for values, value in self.read():
            family.add_metric(values, value)
        return [family]
