"""Engines that run elsewhere are restarted through a driver, once, and requests wait for them."""

import asyncio
from urllib.parse import urlsplit

import psutil
import pytest
from aiohttp import web

from proxy.control.supervise.docker_api import DockerApi
from proxy.control.supervise.drivers.base import DriverError, Order
from proxy.control.supervise.drivers.command import CommandDriver
from proxy.control.supervise.drivers.docker import DockerDriver
from tests.admin.client import Operator
from tests.harness.local_store import LocalStore
from tests.harness.waiting import eventually
from tests.supervise.mock_docker import mock_docker
from tests.supervise.support import QUICK, chat, living

CYCLE = ["dead", "restarting", "starting", "ready"]
QUICK_HANGS = {"hung_after": 3, "stall_after": 1, "canary_interval": 0.1}
WAITS = "the restart waits its turn under restart.max_concurrent"
WOULD = "would restart the engine, but restart.mode is observe"


def order_for(driver):
    return Order("gpu-0", driver.incarnation, "it died", "segfault")


async def replace(stage, engine):
    engine.child.kill()
    return await stage.simulator(port=urlsplit(engine.url).port)


@pytest.fixture
async def hook(aiohttp_server):
    """A webhook that records its calls, and answers with the `statuses` first."""

    async def receive(request):
        server.calls.append((request.headers, await request.json()))
        return web.Response(status=server.statuses.pop(0) if server.statuses else 202)

    app = web.Application()
    app.router.add_post("/hush-hush", receive)
    server = await aiohttp_server(app)
    server.calls, server.statuses, server.url = [], [], str(server.make_url("/hush-hush"))
    return server


async def test_a_repeated_or_stale_order_does_nothing(tmp_path):
    record = tmp_path / "record"
    driver = CommandDriver(["sh", "-c", f"echo {{backend}} {{cause}} >> {record}"], 30, LocalStore(), "pipe")
    order = order_for(driver)
    assert await asyncio.gather(driver.restart(order), driver.restart(order)) == [True, False]
    order = order_for(driver)
    driver.renew()
    assert not await driver.restart(order)
    await driver.close(0)
    assert record.read_text() == "gpu-0 segfault\n"


async def test_a_failed_command_is_quoted_without_its_secrets():
    program = 'echo "denied: $0 at https://host/hush" >&2; exit 5'
    driver = CommandDriver(["sh", "-c", program, "token=hush"], 30, LocalStore(), "pipe")
    with pytest.raises(DriverError, match=r"exited with code 5: denied: \[removed\] at \[removed\]$"):
        await driver.restart(order_for(driver))
    await driver.close(0)


async def test_a_command_that_does_not_end_is_killed():
    driver, others = (
        CommandDriver(["sleep", "600"], 0.1, LocalStore(), "pipe"),
        set(psutil.Process().children()),
    )
    with pytest.raises(DriverError, match="did not end"):
        await driver.restart(order_for(driver))
    await eventually(lambda: not living(set(psutil.Process().children()) - others))
    await driver.close(0)


async def test_a_command_restarts_an_engine_while_a_request_waits(stage, tmp_path):
    engine, record = await stage.simulator("--era", "0.5"), tmp_path / "record"
    backend = {
        "url": engine.url,
        "driver": {"command": ["sh", "-c", f"echo {{cause}} >> {record}"]},
        "logs": {"file": str(engine.child.log_path)},
    }
    proxy = await stage.lifeline("serve", backends=[backend], restart=QUICK, hold={"grace": 0})
    await engine.fault("die", cause="triton_cache_race")
    await proxy.await_state("starting")
    request = asyncio.create_task(chat(proxy))
    await proxy.await_metric("lifeline_requests_held", 1)
    await replace(stage, engine)
    assert (await request)[0] == 200
    assert record.read_text() == "triton_cache_race\n"
    await proxy.await_history("backend-0", *CYCLE)


async def test_a_failed_webhook_is_called_again_and_the_old_engine_is_not_taken_for_the_new(stage, hook):
    engine = await stage.simulator("--exit-delay", 600)
    hook.statuses += [500, 302]
    driver = {"webhook": hook.url, "headers": {"Authorization": "Bearer hush-key"}}
    proxy = await stage.lifeline("serve", backends=[{"url": engine.url, "driver": driver}], restart=QUICK)
    await engine.fault("abort")
    request = asyncio.create_task(chat(proxy))
    await proxy.await_state("starting")
    probes = await engine.stat("probes")

    async def old_engine_failed_many_canaries():
        return await engine.stat("probes") > probes + 4

    await eventually(old_engine_failed_many_canaries)
    await replace(stage, engine)
    assert (await request)[0] == 200
    await proxy.await_history("backend-0", *CYCLE)
    assert [line["reason"][-3:] for line in await proxy.logs("restart failed")] == ["500", "302"]
    [(key, incarnation, secret)] = {
        (headers["Idempotency-Key"], body["incarnation"], headers["Authorization"])
        for headers, body in hook.calls
    }
    assert (len(hook.calls), key, secret) == (3, incarnation, "Bearer hush-key")
    assert "hush" not in await proxy.log_text()


async def test_a_driver_that_keeps_failing_holds_no_request_and_stops_when_the_engine_is_back(
    stage, tmp_path
):
    engine = await stage.simulator()
    backend = {"url": engine.url, "driver": {"command": [str(tmp_path / "missing")]}}
    proxy = await stage.lifeline("serve", backends=[backend], restart=QUICK, hold={"grace": 0})
    await engine.fault("crash")
    await proxy.logged("restart failed", 4)
    assert (await chat(proxy))[1]["error"]["code"] == "no_healthy_backend"
    await replace(stage, engine)
    await proxy.await_state("ready")
    assert "failed" not in await proxy.history("backend-0")


async def test_an_order_without_effect_is_a_failed_start_and_a_mended_engine_is_noticed(stage):
    engine = await stage.simulator("--era", "0.5")
    backend = {"url": engine.url, "driver": {"command": ["true"], "timeout": 1}}
    proxy = await stage.lifeline("serve", backends=[backend], restart=QUICK | {"max_failed_starts": 1})
    await engine.fault("die")
    [line] = await proxy.logged("backend failed")
    assert "not replaced within driver.timeout" in line["reason"]
    await replace(stage, engine)
    await proxy.await_output("came back without")
    await proxy.await_state("ready")


async def test_docker_restarts_a_container_that_exited_and_its_log_names_the_cause(stage):
    engine = await stage.simulator()
    async with mock_docker() as docker:
        docker.on_restart = lambda: replace(stage, engine)
        proxy = await stage.lifeline(
            "serve",
            backends=[{"url": engine.url, "driver": {"docker": "vllm"}}],
            docker={"socket": f"unix://{docker.socket}"},
            restart=QUICK,
        )
        docker.write("RuntimeError: CUDA error: device-side assert triggered\n", stream=2)
        inspections = docker.inspections
        await eventually(lambda: docker.inspections > inspections + 1)
        docker.exit(134)
        await proxy.await_history("backend-0", *CYCLE)
        assert docker.restarts == [{"t": "1"}]
    # The engine answers on, as when the wrong container is named. That may be believed once.
    assert len(await proxy.logs("backend dead")) <= 2
    assert "SIGABRT" in (await proxy.logs("backend dead"))[0]["reason"]
    assert await proxy.metric("lifeline_incidents_total", cause="device_side_assert") == 1


async def test_a_container_that_docker_has_restarted_is_left_alone():
    async with mock_docker() as docker:
        driver = DockerDriver(DockerApi(docker.socket), "vllm", 10, 30, None)
        docker.state |= {"Restarting": True, "ExitCode": 137}
        assert (await driver.watch()).code == -9
        order = order_for(driver)
        docker.state["Restarting"] = False
        docker.start()
        assert not await driver.restart(order)
        assert not docker.restarts
        assert await driver.restart(order_for(driver))


async def test_silent_engines_are_killed_one_at_a_time_and_a_dead_one_does_not_wait(stage, hook):
    engines = {f"backend-{number}": each for number, each in enumerate(await stage.simulators(4))}
    backends = [{"url": engine.url, "driver": {"webhook": hook.url}} for engine in engines.values()]
    proxy = await stage.lifeline("serve", backends=backends, restart=QUICK, health=QUICK_HANGS)

    def ordered():
        return [body["backend"] for _, body in hook.calls]

    for session in await proxy.sessions():  # Until an engine has served, a silence may be a compilation.
        await chat(proxy, headers=session)
    for name in list(engines)[:3]:
        await engines[name].fault("hang")
    await eventually(lambda: len(proxy.written(WAITS)) == 2 and ordered())
    [first], (spared, second) = ordered(), [line["backend"] for line in await proxy.logs(WAITS)]
    await engines["backend-3"].fault("crash")
    await engines[spared].fault("clear")
    await proxy.await_state("ready", spared)
    await eventually(lambda: ordered() == [first, "backend-3"])
    await replace(stage, engines[first])
    await eventually(lambda: ordered() == [first, "backend-3", second])


async def test_observe_mode_gives_no_order(stage, hook):
    engine = await stage.simulator()
    backends = [{"url": engine.url, "driver": {"webhook": hook.url}}]
    proxy = await stage.lifeline("serve", backends=backends, restart={"mode": "observe"}, hold={"grace": 0})
    await engine.fault("crash")
    await proxy.logged(WOULD)
    assert (await chat(proxy))[1]["error"]["code"] == "no_healthy_backend"
    await replace(stage, engine)
    await proxy.await_state("ready")
    assert not hook.calls


async def test_observe_mode_kills_no_child_but_starts_one_that_has_exited(stage):
    proxy = await stage.run(restart={"mode": "observe"}, health=QUICK_HANGS)
    engine = await proxy.simulator("replica-0")
    await chat(proxy)
    await engine.fault("hang")
    await proxy.logged(WOULD)
    await engine.fault("clear")
    await proxy.await_state("ready")
    assert len(await proxy.logs("engine started")) == 1
    await engine.fault("crash")
    assert len(await proxy.logged("engine started", 2)) == 2


@pytest.mark.parametrize("is_noticed", [True, False], ids=["noticed while drained", "noticed afterwards"])
async def test_an_engine_that_stops_while_drained_gets_time_to_come_back(stage, hook, is_noticed):
    """The hook stands for the driver and for the pager."""
    engine = await stage.simulator()
    proxy = await stage.lifeline(
        "serve",
        backends=[{"name": "gpu", "url": engine.url, "driver": {"webhook": hook.url}}],
        health={"interval": 0.1 if is_noticed else 1},
        incidents={"webhook": hook.url},
        restart=QUICK,
    )
    operator = Operator(proxy)
    await operator.post("/backends/gpu/drain")
    engine.child.kill()
    if is_noticed:
        await proxy.await_state("dead")
    await operator.post("/backends/gpu/undrain")
    down = await operator.await_backend("gpu", lambda backend: backend["state"] == "dead")
    assert "lifeline restart gpu" in down["advice"]
    engine = await stage.simulator("--startup-delay", 1, port=urlsplit(engine.url).port)
    await proxy.await_state("ready")
    assert (await proxy.await_incident(lambda incident: incident["recovery_seconds"]))["on_purpose"]
    assert (hook.calls, await proxy.logs("incident")) == ([], [])
    assert await proxy.metric("lifeline_engine_deaths_total") == 0

    engine.child.kill()
    await eventually(lambda: len(hook.calls) == 2)
