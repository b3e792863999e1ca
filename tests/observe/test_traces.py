"""Spans as a collector gets them, and `traceparent` as an engine gets it."""

import asyncio
import signal
import sys

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.forwarding.raw_http import CHAT, ask, request
from tests.forwarding.scripted import answer, sends
from tests.harness.processes import LIFELINE
from tests.harness.waiting import eventually

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
SAMPLED, UNSAMPLED = f"00-{TRACE}-{PARENT}-01", f"00-{TRACE}-{PARENT}-00"


def values(owner):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in owner.attributes}


class Collector:
    def __init__(self):
        self.spans, self.bodies = [], []
        self.resource = self.headers = None
        self.answers = asyncio.Event()
        self.answers.set()

    async def receive(self, sent):
        self.headers = sent.headers
        self.bodies.append(await sent.read())
        for batch in ExportTraceServiceRequest.FromString(self.bodies[-1]).resource_spans:
            self.resource = values(batch.resource)
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        await self.answers.wait()
        return web.Response(content_type="application/x-protobuf")

    def request(self, request_id):
        return next((s for s in self.spans if values(s).get("lifeline.request_id") == request_id), None)

    async def await_trace(self, request_id):
        """A request's span, and those of its attempts."""
        root = await eventually(lambda: self.request(request_id))
        return root, [span for span in self.spans if span.parent_span_id == root.span_id]


@pytest.fixture
async def collector(aiohttp_server):
    collector, app = Collector(), web.Application()
    app.router.add_post("/v1/traces", collector.receive)
    collector.url = str((await aiohttp_server(app)).make_url(""))
    yield collector
    collector.answers.set()


async def test_each_attempt_is_a_child_span_and_the_engines_parent(stage, engine, collector):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_EXPORTER_OTLP_HEADERS": "x-team=collector-secret,malformed other-secret",
        "OTEL_RESOURCE_ATTRIBUTES": "region=north",
        "OTEL_BSP_SCHEDULE_DELAY": "20",
    }
    access = {"keys": [{"name": "shop", "key": "private-key"}]}
    proxy = await stage.serve(engine, env=env, tracing={"enabled": True}, access=access)

    async def send(request_id, *headers, path=f"{CHAT}?private-query"):
        headers = [("X-Request-Id", request_id), ("Authorization", "Bearer private-key"), *headers]
        return await ask(proxy, request(path, b'{"prompt": "private-prompt"}', headers))

    scripts = iter([sends(answer(b'{"error": {"message": "private-echo"}}', 500)), sends(answer())])
    engine.script = lambda peer, sent: next(scripts)(peer, sent)
    context = ("TraceParent", SAMPLED), ("tracestate", "a=1"), ("tracestate", "b=2"), ("baggage", "k=v;p")
    assert (await send("saved", *context)).status == 200
    root, attempts = await collector.await_trace("saved")
    assert (root.name, root.kind) == (f"POST {CHAT}", Span.SPAN_KIND_SERVER)
    assert (root.trace_id.hex(), root.parent_span_id.hex()) == (TRACE, PARENT)
    assert root.status.code == Status.STATUS_CODE_UNSET
    expected = {"lifeline.outcome": "ok", "lifeline.attempts": 2, "lifeline.key": "shop", "http.route": CHAT}
    assert expected.items() <= values(root).items()
    assert [values(span)["http.response.status_code"] for span in attempts] == [500, 200]
    assert [values(span).get("error.type") for span in attempts] == ["engine_error", None]
    for span, sent in zip(attempts, engine.requests, strict=True):
        lines = [value for name, value in sent.headers if name.lower() == "traceparent"]
        assert lines == [f"00-{TRACE}-{span.span_id.hex()}-01"]
        assert (sent.header("tracestate"), sent.header("baggage")) == ("a=1,b=2", "k=v;p")
        assert root.start_time_unix_nano <= span.start_time_unix_nano
        assert span.end_time_unix_nano <= root.end_time_unix_nano

    engine.script = sends(answer())
    await send("unsampled", ("traceparent", UNSAMPLED))
    assert engine.requests[-1].header("traceparent").startswith(f"00-{TRACE}-")
    assert engine.requests[-1].header("traceparent").endswith("-00")
    await send("probe", ("x-lifeline-hop", "1"), ("User-Agent", "lifeline/1"))
    await send(
        "bad-state", ("traceparent", SAMPLED), ("tracestate", "private-state \xff"), ("baggage", "\xff")
    )
    await send("garbled", ("traceparent", "00-\xff-zz"), ("tracestate", "a=1"))
    root, [attempt] = await collector.await_trace("garbled")
    assert not root.parent_span_id
    assert (
        engine.requests[-1].header("traceparent")[:52] == f"00-{root.trace_id.hex()}-{attempt.span_id.hex()}"
    )
    assert engine.requests[-1].header("tracestate") is None
    assert collector.request("bad-state")
    assert not collector.request("unsampled")
    assert not collector.request("probe")

    await send("refused", path="/private-path")
    root, attempts = await collector.await_trace("refused")
    assert (root.name, root.status.code, attempts) == ("POST other", Status.STATUS_CODE_UNSET, [])
    engine.script = sends(answer(b"", 500))
    await send("lost")
    root, attempts = await collector.await_trace("lost")
    assert (root.status.code, values(root)["error.type"]) == (Status.STATUS_CODE_ERROR, "engine_error")
    assert [values(span)["lifeline.attempt"] for span in attempts] == [1, 2, 3, 4]

    assert {"service.name": "lifeline", "region": "north"}.items() <= collector.resource.items()
    assert collector.headers["x-team"] == "collector-secret"
    assert b"private" not in b"".join(collector.bodies)
    assert "private" not in await proxy.log_text()
    assert "secret" not in await proxy.log_text()
    assert "Header format invalid" in (await proxy.logged("tracing"))[0]["reason"]


async def test_a_resumed_stream_is_one_trace_which_a_shutdown_sends(stage, collector):
    engines = await stage.simulators(2, "--token-delay", 0.02)
    env = {
        "OTEL_BSP_SCHEDULE_DELAY": "600000",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_SERVICE_NAME": "edge",
    }
    proxy = await stage.serve(*engines, env=env, tracing={"endpoint": collector.url})
    await proxy.await_features(2)
    stream = await stage.openai(proxy).chat.completions.create(
        model="simulated",
        messages=[{"role": "user", "content": "Hello"}],
        max_tokens=60,
        stream=True,
        extra_body={"ignore_eos": True},
    )
    for _ in range(5):
        await anext(stream)
    victim = stream.response.headers["x-lifeline-backend"]
    engines[int(victim[-1])].child.kill()
    async for _ in stream:
        pass
    proxy.process.send_signal(signal.SIGTERM)
    assert await proxy.await_exit() == 0

    root, (first, second) = await collector.await_trace(stream.response.headers["x-request-id"])
    assert collector.resource["service.name"] == "edge"
    assert {"gen_ai.request.model": "simulated", "lifeline.stream": True}.items() <= values(root).items()
    assert (values(first)["lifeline.backend"], first.status.code) == (victim, Status.STATUS_CODE_ERROR)
    assert values(second)["lifeline.resume_method"] == "tokens"
    events = {event.name: values(event) for event in root.events}
    assert "first output" in events
    assert events["attempt failed"] == {
        "lifeline.backend": victim,
        "error.type": "engine_dead",
        "lifeline.incident": (await proxy.await_incident())["id"],
    }


async def test_a_collector_that_hangs_holds_up_no_request_and_no_shutdown(stage, engine, collector):
    collector.answers.clear()
    env = {
        "OTEL_BSP_MAX_QUEUE_SIZE": "2",
        "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "1",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "600",
    }
    proxy = await stage.serve(engine, env=env, tracing={"endpoint": f"{collector.url}/v1/traces"})
    await ask(proxy, request())
    await eventually(lambda: collector.spans)
    assert [(await ask(proxy, request())).status for _ in range(10)] == [200] * 10
    proxy.process.send_signal(signal.SIGTERM)
    assert await proxy.await_exit(20) == 0  # The SDK's own patience is 30 s.
    assert ["Queue full" in line["reason"] for line in await proxy.logs("tracing")] == [True]


@pytest.mark.parametrize("settings", [{}, {"enabled": True}])
async def test_when_off_nothing_is_imported_and_the_context_passes_unchanged(stage, engine, settings):
    env = {"OTEL_SDK_DISABLED": "true"} if settings else {"OTEL_EXPORTER_OTLP_ENDPOINT": engine.url}
    proxy = await stage.serve(engine, env=env | {"PYTHONPROFILEIMPORTTIME": "1"}, tracing=settings)
    await ask(proxy, request(headers=[("traceparent", SAMPLED), ("tracestate", "a=1")]))
    assert (engine.requests[0].header("traceparent"), engine.requests[0].header("tracestate")) == (
        SAMPLED,
        "a=1",
    )
    await proxy.await_output("proxy.worker.tracing.setup")
    assert "opentelemetry" not in await proxy.log_text()


async def test_what_cannot_work_stops_the_start_with_advice(stage, engine):
    without_extra = "import sys; sys.modules['opentelemetry'] = None; from proxy.cli.main import main; main()"
    cases = [
        ([sys.executable, "-c", without_extra], {}, "pip install '.[otel]'"),
        (LIFELINE, {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "grpc"}, "TRACES_PROTOCOL is not http/protobuf"),
        (LIFELINE, {"OTEL_EXPORTER_OTLP_ENDPOINT": "localhost:4318"}, "does not start with http://"),
        (LIFELINE, {"OTEL_PROPAGATORS": "nonesuch"}, "nonesuch"),
    ]
    for command, env, advice in cases:
        argv = [*command, "serve", "--backend", engine.url, "--port", "0", "--admin-port", "0"]
        env |= {"LIFELINE_TRACING__ENABLED": "true"}
        child = stage.spawn(argv, env=env, fork=command is LIFELINE)
        assert await child.await_exit() == 2
        assert advice in child.output
        assert "Traceback" not in child.output
