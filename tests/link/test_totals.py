"""The metrics of several processes as one."""

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from proxy.runtime.metrics import Metrics
from proxy.runtime.totals import Totals, render


def counted(number, backend="a"):
    """What a process reports that has that number of everything."""
    metrics = Metrics()
    metrics.counter("tries", "Tries.", "backend").labels(backend).inc(number)
    metrics.histogram("wait", "Waits.", (5,), "route").labels("chat").observe(number)
    metrics.gauge("held", "Held.", lambda: number)
    metrics.gauges("backend_concurrency_limit", "Limit.", ("backend",), lambda: [((backend,), number)])
    return metrics.collect()


def scrape(totals, *names):
    families = text_string_to_metric_families(render(totals.families()).decode())
    samples = [sample for family in families for sample in family.samples]
    return [[each.value for each in samples if each.name == f"lifeline_{name}"] for name in names]


async def test_counts_are_added_and_what_each_process_has_whole_is_not():
    totals = Totals()
    for process, number in (1, 1), (1, 3), (2, 10):
        totals.note(process, counted(number))
    assert scrape(totals, "tries_total", "wait_seconds_bucket", "held") == [[13], [1, 2], [13]]
    assert scrape(totals, "backend_concurrency_limit") == [[3]]
    assert totals.value("lifeline_tries") == 13


async def test_when_a_process_ends_its_counters_stay_and_its_gauges_go():
    totals = Totals({1: counted(3), 2: counted(10)})
    for _ in range(2):
        totals.keep_only({2}, {"a"})
        assert scrape(totals, "tries_total", "wait_seconds_bucket", "held") == [[13], [1, 2], [10]]
    totals = msgspec.msgpack.decode(msgspec.msgpack.encode(totals), type=Totals)  # Control is replaced.
    totals.note(3, counted(100))
    totals.keep_only({3}, {"a"})
    assert scrape(totals, "tries_total", "wait_seconds_sum", "held") == [[113], [113], [100]]
    assert totals.value("lifeline_tries") == 113


async def test_the_counts_of_a_forgotten_backend_do_not_outlast_it():
    totals = Totals({1: counted(3, "gone"), 2: counted(10, "a")})
    totals.keep_only((), {"a"})
    assert scrape(totals, "tries_total", "wait_seconds_sum") == [[10], [13]]
