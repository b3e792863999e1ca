"""The canary against servers that the simulator does not imitate."""

from time import monotonic

import pytest
from aiohttp import web

from proxy.apis.routes import Task
from proxy.config import HealthSettings
from proxy.control.fleet.probes import Probes
from proxy.engine.client import EngineClient, open_session
from proxy.engine.metrics import parse_stats
from proxy.link.cells import TASK
from proxy.link.lease import Lease
from proxy.link.traffic import TASKS
from proxy.policy.evidence import Canary
from tests.harness.fleets import count_traffic, managed_fleet

COMPLETIONS, EMBEDDINGS = "/v1/completions", "/v1/embeddings"
DEAD = "EngineCore encountered an issue. See stack trace (above) for the root cause."


def error(status, message="", code=None):
    return status, {"error": {"message": message, "type": "Error", "code": code or status}}


class Stub:
    """Answers from `replies`, and with 404 elsewhere."""

    def __init__(self):
        self.replies = {"/v1/models": (200, {"data": [{"id": "base"}, {"id": "adapter"}]})}
        self.asked, self.posted = [], []

    async def handle(self, request):
        self.asked.append(request.path)
        if request.method == "POST":
            self.posted.append(request.path)
            self.body, self.authorization = await request.json(), request.headers["authorization"]
        status, body = self.replies.get(request.path, (404, {"detail": "Not Found"}))
        if isinstance(body, str):
            return web.Response(status=status, text=body)
        return web.json_response(body, status=status)


@pytest.fixture
async def stub(aiohttp_raw_server):
    stub = Stub()
    server = await aiohttp_raw_server(stub.handle)
    stub.backend = managed_fleet().add("stub", f"http://127.0.0.1:{server.port}", authorization="Bearer key")
    async with open_session() as session:
        stub.canary = Probes(stub.backend, EngineClient(session), HealthSettings(timeout=30)).canary
        yield stub


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ((200, ""), Canary.INCONCLUSIVE),
        ((503, {"status": "not_ready", "reason": "engine_dead"}), Canary.LOST),
        ((503, {"status": "not_ready", "reason": "sleeping"}), Canary.ASLEEP),
        ((503, {"status": "not_ready", "reason": "probe_timeout"}), Canary.UNANSWERED),
    ],
)
async def test_with_no_token_to_be_had_health_generate_can_only_show_a_failure(stub, reply, expected):
    stub.replies |= {"/v1/models": error(401), "/health_generate": reply}
    assert (await stub.canary(), stub.posted) == (expected, [])


async def test_one_token_is_asked_of_the_base_model(stub):
    stub.replies[COMPLETIONS] = 200, {"choices": [{"finish_reason": "length"}]}
    assert [await stub.canary(), await stub.canary()] == [Canary.FINISHED] * 2
    assert (stub.body["model"], stub.body["max_tokens"], stub.authorization) == ("base", 1, "Bearer key")
    assert "/health_generate" not in stub.asked


@pytest.mark.parametrize("refusal", [error(404), error(400), error(501), error(200, "No such API", 400)])
@pytest.mark.parametrize("path", [EMBEDDINGS, "/pooling"])
async def test_a_pooling_model_gets_a_canary_of_its_kind(stub, refusal, path):
    stub.replies |= {COMPLETIONS: refusal, path: (200, {"data": []})}
    assert await stub.canary() is Canary.FINISHED
    stub.posted.clear()
    assert (await stub.canary(), stub.posted) == (Canary.FINISHED, [path])


async def test_an_old_embedding_engine_is_never_asked_to_generate(stub):
    metrics = 'vllm:cache_config_info{block_size="16",num_cpu_blocks="None",num_gpu_blocks="None"} 1.0\n'
    stub.replies |= {"/metrics": (200, metrics), EMBEDDINGS: (200, {"data": []})}
    assert (await stub.canary(), stub.posted) == (Canary.FINISHED, [EMBEDDINGS])


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (error(401), Canary.INCONCLUSIVE),
        (error(400), Canary.INCONCLUSIVE),
        (error(429), Canary.INCONCLUSIVE),
        (error(503, "The engine is currently busy."), Canary.INCONCLUSIVE),
        (error(503, "Generation is paused."), Canary.ASLEEP),
        (error(500, DEAD), Canary.LOST),
        (error(400, DEAD), Canary.LOST),
        ((200, {"choices": [{"finish_reason": "abort"}]}), Canary.LOST),
        ((500, ""), Canary.ERROR),
    ],
)
async def test_what_an_answer_proves_once_a_canary_has_worked(stub, reply, expected):
    stub.replies[COMPLETIONS] = 200, {}
    await stub.canary()
    stub.replies[COMPLETIONS] = reply
    assert await stub.canary() is expected


async def test_a_model_that_fails_every_canary_but_serves_is_not_judged_by_them(stub):
    stub.replies[COMPLETIONS] = 500, ""
    lease, evidence = Lease(count_traffic(stub.backend), None, Task.GENERATE), stub.backend.evidence
    stub.backend.traffic.cells[TASK] = TASKS.index(Task.GENERATE)
    assert await stub.canary() is Canary.INCONCLUSIVE
    evidence.record_suspicion(monotonic())
    assert await stub.canary() is Canary.ERROR
    lease.record_progress()
    evidence.record_suspicion(evidence.progress_at + 1)
    assert await stub.canary() is Canary.INCONCLUSIVE


@pytest.mark.parametrize("name", ["is_sleeping", "is_paused"])
async def test_an_engine_that_says_it_sleeps_gets_no_request(stub, name):
    stub.replies[f"/{name}"] = 200, {name: True}
    assert (await stub.canary(), stub.posted) == (Canary.ASLEEP, [])


def test_stats_are_the_token_counters_the_cache_and_the_sleep_gauge():
    stats = parse_stats(
        b'vllm:prompt_tokens_total{engine="0",model_name="a} b"} 1.5e+06\n'
        b'vllm:prompt_tokens_created{engine="0"} 5.0\n'
        b'vllm:kv_cache_usage_perc{engine="0"} 0.25\n'
        b'vllm:num_requests_waiting{engine="0"} 7.0\n'
        b'vllm:engine_sleep_state{engine="0",sleep_state="awake"} 0.0\n'
    )
    assert (stats.counters, stats.has_generated, stats.asleep) == ((1.5e6, 0.25), True, True)
    assert parse_stats(b"process_cpu_seconds_total 3.0\n").counters is None
