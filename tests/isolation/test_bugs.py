"""A bug in one of Lifeline's jobs or listeners stops neither a request nor an engine."""

import sys

import psutil
import pytest
import yaml

from tests.admin.client import Operator
from tests.harness.forks import through_stand_in
from tests.harness.processes import SIMULATE, Proxy
from tests.harness.streams import CHAT, hear
from tests.resume.asks import chat

ALWAYS = 10**9


@pytest.fixture
async def with_bugs(stage):
    async def start(*bugs, settings=None, **variables):
        engine = through_stand_in([*SIMULATE, "--token-delay", "0.002"], 0.1)
        verb, *rest = ("serve", "-c", str(settings)) if settings else ("run", "--", *engine)
        argv = [sys.executable, "-m", "tests.isolation.buggy", verb, "--port", "0", "--admin-port", "0"]
        env = {"LIFELINE_TEST_BUGS": " ".join(bugs), "LIFELINE_HOST": "127.0.0.1"} | variables
        proxy = stage.spawn([*argv, *rest], Proxy, env=env)
        await proxy.await_listening()
        await proxy.await_state("ready")
        return proxy

    yield start
    while stage.children:  # The stage fails a test whose processes log an internal error.
        (proxy := stage.children.pop()).kill()
        print(proxy.output[-6000:])


async def test_jobs_start_again_and_the_engine_is_left_alone(stage, with_bugs):
    jobs = [
        "proxy.control.reloading:Reloader.run",
        "proxy.control.fleet.reconciler:Reconciler.run",
        "proxy.control.fleet.replicas:Replicas.run",
        "proxy.link.directory:Directory.run",
        "proxy.control.fleet.monitor:Monitor.run",
        "proxy.control.incidents.archive:Archive.run",
        "proxy.control.supervise.supervisor:Supervisor.run",
        "proxy.control.supervise.output:EngineOutput.take",
    ]
    proxy = await with_bugs(*jobs)
    await proxy.await_metric("lifeline_internal_errors_total", len(jobs))
    assert {line["error"] for line in await proxy.logs("internal error")} == {"ZeroDivisionError"}
    assert (await hear(stage.http, proxy, CHAT, chat())).text
    assert len(await proxy.logs("engine started")) == 1

    await proxy.fault("replica-0", "die", after_tokens=5)
    assert (await hear(stage.http, proxy, CHAT, chat())).error is None
    assert await proxy.await_incident()


async def test_a_death_is_survived_although_its_listeners_fail_and_its_restart_does_once(stage, with_bugs):
    proxy = await with_bugs(
        f"proxy.control.incidents.tracker:IncidentTracker.on_change*{ALWAYS}",
        f"proxy.control.incidents.tracker:IncidentTracker.settle*{ALWAYS}",
        f"proxy.control.incidents.engine_run:EngineRun.feed*{ALWAYS}",
        f"proxy.control.incidents.engine_run:EngineRun.take_exit*{ALWAYS}",
        f"proxy.control.incidents.recent:RecentIncidents.note*{ALWAYS}",
        f"proxy.control.fleet.metrics:FleetMetrics.record_change*{ALWAYS}",
        "proxy.control.supervise.drivers.process:ProcessDriver._restart",
    )
    whole = await hear(stage.http, proxy, CHAT, chat())
    await proxy.fault("replica-0", "die", after_tokens=5)
    assert await hear(stage.http, proxy, CHAT, chat()) == whole
    assert len(await proxy.logs("engine started")) == 2


async def test_a_canary_that_cannot_be_sent_does_not_pass_for_a_hang(with_bugs):
    quick = {f"LIFELINE_HEALTH__{name}": "0.2" for name in ("HUNG_AFTER", "CANARY_INTERVAL")}
    proxy = await with_bugs(f"proxy.control.fleet.probes:Probes.canary*{ALWAYS}", **quick)
    await proxy.logged("internal error", 13)
    assert "dead" not in await proxy.history("replica-0")


async def test_an_operators_restart_that_meets_a_bug_ends_and_leaves_no_drain(with_bugs):
    proxy = await with_bugs("proxy.control.admin.replacement:Replacement.replace")
    operator = Operator(proxy)
    outcomes = [(await operator.await_restart(await operator.post("/restarts")))["state"] for _ in range(2)]
    assert outcomes == ["failed", "done"]


async def test_a_replaced_engine_is_stopped_although_the_first_try_meets_a_bug(with_bugs, tmp_path):
    engine = {"name": "a", "command": through_stand_in(SIMULATE, 0.1)}
    (path := tmp_path / "lifeline.yaml").write_text(yaml.safe_dump({"backends": [engine]}))
    proxy = await with_bugs("proxy.control.supervise.drivers.process:ProcessDriver._stop", settings=path)
    old = await proxy.engine_pid("a")
    await Operator(proxy).reload(backends=[engine | {"env": {"EDITED": "1"}}])
    assert len(await proxy.logged("engine started", 2)) == 2
    assert not psutil.pid_exists(old)
