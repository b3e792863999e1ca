"""Faults beyond the captured ones, and what each does to /health, the log and the process."""

import http.client
import select
import signal

import pytest

from tests.sim.harness import CHAT, Answer, chat, wait_until

DEAD = "EngineCore encountered an issue. See stack trace (above) for the root cause."
STAYS = "--keep-alive-on-death"


@pytest.mark.parametrize(
    ("era", "health", "marker"),
    [
        ("0.5", 500, "AsyncEngineDeadError"),
        ("0.6", 500, "MQEngineDeadError"),
        ("0.10", 500, "EngineCore encountered a fatal error."),
        ("current", 503, "exceptions.EngineDeadError"),
    ],
)
def test_a_dead_engine_fails_health_but_still_lists_its_model(start, era, health, marker):
    sim = start(
        "--era", era, "--exit-delay", "0", env={"VLLM_KEEP_ALIVE_ON_ENGINE_DEATH": str(int(era != "0.5"))}
    )
    sim.fault("die", cause="torch.OutOfMemoryError: CUDA out of memory")
    sim.fault("clear")
    assert sim.get("/health").status == health
    assert sim.get("/v1/models").status == 200
    assert sim.post(CHAT, chat(stream=True)).status == (200 if era == "0.5" else 500)
    assert marker in sim.log
    assert "CUDA out of memory" in sim.log


@pytest.mark.parametrize(
    ("fault", "code"), [("die", 0), ("abort", 0), ("exit", 0), ("crash", -signal.SIGKILL)]
)
def test_the_process_ends_after_the_last_token_was_sent(start, fault, code):
    sim = start("--exit-delay", "0")
    sim.fault(fault, after_tokens=5)
    answer = sim.post(CHAT, chat(stream=True, return_token_ids=True))
    assert len(answer.token_ids()) == 5
    assert answer.cut == (fault == "crash")
    assert sim.exit_code() == code


@pytest.mark.parametrize(
    ("era", "fault", "frame_code", "status", "body"),
    [
        ("0.10", "die", 400, 500, b'"type":"Internal Server Error"'),
        ("0.6", "die-as-400", 400, 400, b'{"object":"error","message":"could not broadcast'),
        ("current", "die-in-200", 500, 200, b'"code":500}}'),
        ("current", "die-empty-detail", 500, 500, b'{"detail":""}'),
        ("current", "die-masked", 500, 500, b"The server had an error while processing your request."),
    ],
)
def test_each_disguise_of_a_death_reaches_all_open_requests(start, era, fault, frame_code, status, body):
    sim = start("--era", era, STAYS, "--prefill-delay", "60")
    stream, whole = (sim.send("POST", CHAT, chat(stream=streamed)) for streamed in (True, False))
    wait_until(lambda: sim.stats()["running"] == 2)
    sim.fault(fault)
    stream, whole = (Answer.read(connection.getresponse()) for connection in (stream, whole))
    assert stream.events()[0]["error"]["code"] == frame_code
    assert stream.body.endswith(b"data: [DONE]\n\n")
    assert whole.status == status
    assert body in whole.body
    assert sim.get("/health").status >= 500


def test_a_death_that_health_never_sees(start):
    sim = start("--exit-delay", "0")
    sim.fault("die-health-ok", after_tokens=0)
    [frame] = sim.post(CHAT, chat(stream=True)).events()
    assert (frame["error"]["code"], frame["error"]["message"]) == (400, DEAD)
    after = sim.post(CHAT, chat())
    assert (after.status, after.body) == (500, b"")
    assert sim.get("/health").status == 200


def test_health_lags_a_death_and_new_requests_are_aborted_while_the_core_stops(start):
    lagging, stopping = start(STAYS, "--health-lag", "60"), start("--exit-delay", "60")
    lagging.fault("die")
    stopping.fault("abort")
    assert lagging.post("/v1/embeddings", {"input": "a"}).status == 500
    assert stopping.post(CHAT, chat()).json()["choices"][0]["finish_reason"] == "abort"
    assert lagging.get("/health").status == stopping.get("/health").status == 200


def test_a_hung_engine_looks_healthy_ignores_sigterm_and_goes_on_when_cleared(start):
    sim = start("--sse-keep-alive-interval", "0.01")
    unbroken = sim.post(CHAT, chat(stream=True)).text()
    sim.fault("hang", after_tokens=3)
    stream = sim.send("POST", CHAT, chat(stream=True)).getresponse()
    wait_until(lambda: sim.stats()["state"] == "hung")
    early = b""
    while not early.endswith(b": keep-alive\n"):
        early += stream.readline()
    sim.send("POST", CHAT, chat())
    wait_until(lambda: sim.stats()["running"] == 2)
    sim.process.terminate()

    assert sim.get("/health").status == 200
    assert (sim.metric("num_requests_running"), sim.metric("num_requests_waiting")) == (1, 0)
    sim.fault("clear")
    answer = Answer.read(stream)
    answer.body = early + answer.body
    assert answer.text() == unbroken


def test_health_generate_shows_a_hang_and_misses_a_deadlock(start):
    sim, path = start("--health-generate"), "/health_generate?timeout_s=0.01"
    sim.fault("deadlock")
    sim.send("POST", CHAT, chat())
    wait_until(lambda: sim.stats()["running"])
    assert (sim.get(path).status, sim.stats()["tokens"]) == (200, 0)
    sim.fault("hang")
    assert sim.get(path).json() == {"status": "not_ready", "reason": "probe_timeout"}


def test_sleep_aborts_what_runs_and_holds_what_comes(sim):
    sim.fault("sleep", after_tokens=2)
    assert sim.post(CHAT, chat()).json()["choices"][0]["finish_reason"] == "abort"
    waiting = sim.send("POST", CHAT, chat())
    wait_until(lambda: sim.stats()["running"])
    assert sim.metric('engine_sleep_state.*"awake"') == 0
    sim.fault("clear")
    assert Answer.read(waiting.getresponse()).json()["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("fault", "status", "stream_status", "text"),
    [
        ("error", 500, 200, b'""'),
        ("error-plain", 500, 500, b"Internal Server Error"),
        ("error-empty", 500, 500, b""),
        ("abort-request", 200, 200, b'"finish_reason":"abort"'),
        ("busy", 503, 503, b"The engine is currently busy"),
        ("paused", 503, 200, b"Generation is paused"),
    ],
)
def test_a_live_engine_fails_as_many_requests_as_asked(sim, fault, status, stream_status, text):
    sim.fault(fault, count=2)
    whole, stream = sim.post(CHAT, chat()), sim.post(CHAT, chat(stream=True))
    assert (whole.status, stream.status) == (status, stream_status)
    assert text in whole.body
    assert text in stream.body
    assert sim.get("/health").status == 200
    assert sim.post(CHAT, chat()).json()["choices"][0]["finish_reason"] == "stop"


def test_a_cut_spares_a_request_too_short_to_reach_it(sim):
    sim.fault("cut", after_tokens=4, count=2)
    assert sim.post(CHAT, chat(max_tokens=1)).status == 200
    answer = sim.post(CHAT, chat(stream=True, return_token_ids=True))
    assert (answer.cut, len(answer.token_ids())) == (True, 4)
    with pytest.raises(http.client.RemoteDisconnected):
        sim.post(CHAT, chat())
    assert sim.post(CHAT, chat()).status == 200


def test_responses_opens_its_stream_before_a_fault_at_token_zero(sim):
    sim.fault("error", after_tokens=0)
    answer = sim.post("/v1/responses", {"input": "Hello", "stream": True})
    assert [event["type"] for event in answer.events()] == ["response.created", "response.in_progress"]
    assert answer.cut


def test_messages_has_its_own_error_shapes(sim):
    body = chat(max_tokens=9)
    sim.fault("paused", after_tokens=2)
    assert sim.post("/v1/messages", body).json()["type"] == "error"
    *_, stop, error = sim.post("/v1/messages", body | {"stream": True}).events()
    assert (stop["type"], error["error"]["type"]) == ("content_block_stop", "overloaded_error")


@pytest.mark.parametrize(
    "body", [{"fault": "melt"}, {"fault": "die", "after_tokens": -1}, {"falt": "die"}, "{"]
)
def test_a_wrong_fault_is_answered_with_the_valid_names(sim, body):
    answer = sim.post("/sim/fault", body)
    assert answer.status == 400
    assert {"die", "hang", "clear"} < set(answer.json()["faults"])


def test_probes_use_up_no_counted_fault_and_set_off_no_armed_one(start):
    sim, probe = start(STAYS), {"User-Agent": "lifeline/1"}
    sim.fault("error", count=1)
    sim.fault("die", after_tokens=1)
    assert sim.post(CHAT, chat(), probe).status == 200
    assert [sim.stats()[name] for name in ("probes", "requests", "tokens", "state")] == [1, 0, 0, "serving"]
    assert sim.post(CHAT, chat()).json()["error"]["message"] == ""
    sim.fault("error")
    assert sim.post(CHAT, chat(), probe).status == 500


def test_slow_health_holds_up_nothing_else(sim):
    sim.fault("slow-health")
    health = sim.send("GET", "/health")
    assert sim.post(CHAT, chat()).status == 200
    assert select.select([health.sock], [], [], 0)[0] == []
    sim.fault("clear")
    assert health.getresponse().status == 200
