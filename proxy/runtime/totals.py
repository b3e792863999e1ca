"""Adds up the metrics of several processes. No counter goes back when one of them ends."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

import prometheus_client as prometheus
from msgspec import Struct
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

Sample = tuple[str, dict[str, str], float]

_CUMULATIVE = ("counter", "histogram")
_STARTED = "process_start_time_seconds"  # It says when the counters began, so it lasts as they do.
# These are not added: each process has the whole, or its own opinion of it.
_LEAST = ("lifeline_build", "lifeline_backend_concurrency_limit", _STARTED)


class Family(Struct, array_like=True):
    name: str
    kind: str
    description: str
    samples: list[Sample]


class Totals(Struct):
    """Each process is known by its number."""

    latest: dict[int, list[Family]] = {}
    ended: list[Family] = []  # What the others had counted.

    def note(self, process: int, families: list[Family]) -> None:
        self.latest[process] = families

    def keep_only(self, processes: Container[int], backends: Container[str]) -> None:
        """The counts of any other process are final. Those of any other backend are forgotten."""
        gone = [self.latest.pop(each) for each in list(self.latest) if each not in processes]
        if gone:
            families = add([self.ended, *gone])
            self.ended = [each for each in families if each.kind in _CUMULATIVE or each.name == _STARTED]
        for family in self.ended:
            family.samples[:] = [
                each for each in family.samples if "backend" not in each[1] or each[1]["backend"] in backends
            ]

    def families(self) -> list[Family]:
        return add([*self.latest.values(), self.ended])

    def samples(self, name: str) -> list[Sample]:
        """Those of one family, not yet added."""
        sources = (*self.latest.values(), self.ended)
        return [each for source in sources for one in source if one.name == name for each in one.samples]

    def value(self, name: str) -> int:
        """The sum over all labels and processes."""
        return int(sum(value for _, _, value in self.samples(name)))


def add(sources: Iterable[list[Family]]) -> list[Family]:
    found: dict[str, tuple[Family, dict[tuple[object, ...], Sample]]] = {}
    for source in sources:
        for family in source:
            _, samples = found.setdefault(family.name, (family, {}))
            for name, labels, value in family.samples:
                if earlier := samples.get(key := (name, *labels.items())):
                    value = min(value, earlier[2]) if family.name in _LEAST else value + earlier[2]
                samples[key] = name, labels, value
    return [
        Family(one.name, one.kind, one.description, [*samples.values()]) for one, samples in found.values()
    ]


def render(families: list[Family]) -> bytes:
    return prometheus.generate_latest(_Collected(families))


@dataclass(frozen=True)
class _Collected(Collector):
    families: list[Family]

    def collect(self) -> Iterable[Metric]:
        for family in self.families:
            metric = Metric(family.name, family.description, family.kind)
            for sample in family.samples:
                metric.add_sample(*sample)
            yield metric
