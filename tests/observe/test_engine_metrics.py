"""The engines' `vllm:` series on Lifeline's /metrics."""

import asyncio
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from proxy.engine.metrics import merge
from tests.forwarding.scripted import answer, sends
from tests.harness.waiting import eventually

SERIES = """\
# HELP vllm:num_requests_running Number of requests in model execution batches.
# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{engine="0",model_name="org/model"} 2.0
# HELP vllm:e2e_request_latency_seconds Histogram of e2e request latency in seconds.
# TYPE vllm:e2e_request_latency_seconds histogram
vllm:e2e_request_latency_seconds_bucket{le="+Inf"} 1.0
vllm:e2e_request_latency_seconds_count 1.0
vllm:e2e_request_latency_seconds_sum 2.5e-05
"""
OTHERS = "# TYPE process_open_fds gauge\nprocess_open_fds 12345.0\n"
AWKWARD = st.lists(st.sampled_from(['"', "\\", ",", "}", "\n", " ", "灯", "backend=", '",backend="'])).map(
    "".join
)


async def scrape(proxy, url=None):
    async with proxy.http.get(f"{url or proxy.url}/metrics") as response:
        assert response.status == 200
        return await response.text()


def samples_in(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


async def test_one_engines_series_pass_unchanged_and_its_trouble_spoils_no_scrape(stage, engine):
    engine.own["/metrics"] = sends(answer((OTHERS + SERIES).encode()))
    proxy = await stage.serve(engine)
    for url in (proxy.url, proxy.admin_url):

        async def carried(url=url):
            text = await scrape(proxy, url)
            assert "process_open_fds 12345" not in text
            return text.endswith(f"\n{SERIES}")

        await eventually(carried)

    async def says_nothing(_peer, _request):
        await asyncio.Event().wait()

    cut = sends(answer(SERIES.encode())[:-9], close=True)
    for engine.own["/metrics"] in (sends(answer(SERIES.encode(), 500)), cut, says_nothing):
        text = await scrape(proxy)
        assert ("vllm:" in text, "lifeline_build_info" in text) == (False, True)


async def test_several_engines_that_others_start_are_left_to_be_scraped_directly(stage, start_engine):
    engines = [await start_engine() for _ in range(2)]
    for engine in engines:
        engine.own["/metrics"] = sends(answer(SERIES.encode()))
    assert "vllm:" not in await scrape(await stage.serve(*engines))


async def test_supervised_replicas_are_told_apart_by_a_label(stage):
    proxy = await stage.run(replicas=2)

    async def both_carried():
        # An engine gains series as Lifeline's first probes finish.
        direct = samples_in(await scrape(proxy, (await proxy.simulator("replica-0")).url))
        names = {sample.name for sample in direct if sample.name.startswith("vllm:")}
        assert names
        text = await scrape(proxy)
        families = re.findall(r"^# TYPE (\S+)", text, re.MULTILINE)
        assert len(families) == len(set(families))
        found = {(s.name, s.labels["backend"]) for s in samples_in(text) if s.name.startswith("vllm:")}
        return found == {(name, replica) for name in names for replica in ("replica-0", "replica-1")}

    await eventually(both_carried)


def test_each_family_stays_in_one_piece():
    families = list(text_string_to_metric_families(merge([("a", SERIES), ("b", SERIES)]).decode()))
    assert [(family.type, len(family.samples)) for family in families] == [("gauge", 2), ("histogram", 6)]


@given(
    st.dictionaries(st.sampled_from(["a", "backend", "kv_backend", "z"]), AWKWARD, min_size=1), st.floats()
)
def test_labels_and_values_survive_and_an_engines_own_backend_label_steps_aside(labels, value):
    def exposition(labels):
        registry = CollectorRegistry()
        Gauge("vllm:x", "An example.", list(labels), registry=registry).labels(**labels).set(value)
        return generate_latest(registry).decode()

    text = exposition(labels)
    assert merge([(None, text)]).decode() == text
    # `backend0` sorts where `backend` does.
    renamed = exposition(
        {name.replace("backend", "backend0", name == "backend"): v for name, v in labels.items()}
    )
    expected = renamed.replace("backend0=", "exported_backend=").replace("vllm:x{", 'vllm:x{backend="gpu",')
    assert merge([("gpu", text)]).decode() == expected


@pytest.mark.parametrize(
    "line",
    [
        "vllm:x",
        "vllm:x 1.2.3",
        "vllm:x .",
        "vllm:x one",
        "vllm:x ١",
        'vllm:x{a="1"b="2"} 1',
        'vllm:x{a="1} 1',
        'vllm:x{aé="1"} 1',
        "vllm:x{a=1} 1",
        "# TYPE vllm:x nonsense",
    ],
)
def test_a_line_that_would_fail_the_whole_scrape_is_dropped(line):
    assert merge([(None, f"{line}\nvllm:y 1\n")]) == b"vllm:y 1\n"
