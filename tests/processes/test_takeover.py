"""A new control takes over engines that are not Lifeline's children."""

import asyncio

from tests.admin.client import Operator
from tests.harness.streams import CHAT, hear
from tests.harness.waiting import eventually
from tests.kube.checks import HANGS_FAST
from tests.kube.conftest import api, gateway  # noqa: F401
from tests.processes.load import QUESTION
from tests.processes.test_control import kill_control
from tests.sidecar.conftest import make_pod  # noqa: F401

# pytest finds fixtures by name.
# ruff: noqa: F811


async def settle(proxy):
    """An action returns once the next control would know all that this one does."""
    await Operator(proxy).post("/resume")


async def serve_with_command(stage, engine, script):
    driver = {"command": ["sh", "-c", f"cd {stage.directory}; {script}"]}
    backends = [{"url": engine.url, "driver": driver}]
    return await stage.lifeline("serve", backends=backends, restart={"backoff": 0.05})


async def test_what_a_restart_command_has_left_running_can_still_write_its_errors(stage):
    engine, beats = await stage.simulator(), stage.directory / "beats"
    chatter = "for n in $(seq 3000); do echo $n >&2; echo $n >> beats; [ -e over ] && break; sleep .02; done"
    proxy = await serve_with_command(stage, engine, f"({chatter}) &")
    await engine.fault("crash")
    await proxy.await_state("starting")

    for _ in range(2):
        await kill_control(proxy)
        await eventually(beats.exists)
        goal = beats.stat().st_size + 10
        await eventually(lambda goal=goal: beats.stat().st_size > goal)
    (stage.directory / "over").touch()


async def test_an_order_that_is_repeated_names_the_same_run_and_cause(stage):
    engine, orders = await stage.simulator(), stage.directory / "orders"
    proxy = await serve_with_command(stage, engine, "echo {incarnation} {cause} >> orders; exit 1")
    await engine.fault("crash")
    await proxy.logged("restart failed")
    await settle(proxy)

    await kill_control(proxy)

    await proxy.logged("restart failed", len(await proxy.logs("restart failed")) + 1)
    assert len(set(orders.read_text().splitlines())) == 1


async def test_an_engine_that_an_operator_is_starting_is_still_spared(stage):
    engine = await stage.simulator()
    proxy = await serve_with_command(stage, engine, "true")
    operator = Operator(proxy)
    await operator.post("/backends/backend-0/drain")
    await engine.fault("crash")
    await proxy.await_state("dead")
    await proxy.logged("the engine is not restarted while it is drained")
    await operator.post("/backends/backend-0/undrain")

    await kill_control(proxy)

    await proxy.logged("the engine went down while drained, so it has health.startup_timeout to come back")


async def test_an_operators_restart_still_overrides_the_pause(stage):
    engine, orders = await stage.simulator(), stage.directory / "orders"
    proxy = await serve_with_command(
        stage, engine, "[ -e orders ] && exit; touch orders; while [ -e /proc/$PPID ]; do sleep .05; done"
    )
    await Operator(proxy).post("/pause")
    await Operator(proxy).post("/backends/backend-0/restart", {"force": True})
    await eventually(orders.exists)
    await Operator(proxy).post("/pause")

    await kill_control(proxy)

    await proxy.logged("backend starting")


async def test_a_stream_that_hangs_on_a_removed_backend_still_moves(stage):
    engines = await stage.simulators(2)
    proxy = await stage.serve(*engines, health=HANGS_FAST, routing={"drain_timeout": 600})
    await proxy.await_features(2)
    session = await proxy.session_on("backend-1")
    body = QUESTION | {"max_tokens": 100_000, "ignore_eos": True}
    hearing = asyncio.create_task(hear(stage.http, proxy, CHAT, body, headers=session))
    await eventually(lambda: engines[1].stat("running"))
    await Operator(proxy).reload(backends=[engines[0].url])
    await kill_control(proxy)

    await engines[1].fault("hang")

    await proxy.logged("resume", outcome="ok")
    await proxy.logged("backend left", backend="backend-1")
    hearing.cancel()


async def test_pods_are_probed_while_the_api_server_does_not_answer(stage, api, gateway):
    engine = await stage.simulator()
    api.add_pod("a", engine.url)
    proxy = await gateway()
    await settle(proxy)
    await api.stop()

    await kill_control(proxy)
    await engine.fault("crash")

    await proxy.logged("backend dead")


async def test_a_container_that_started_while_control_was_frozen_is_not_killed(make_pod):
    pod = await make_pod().start()
    pod.may_start.clear()
    await pod.simulator.fault("crash")
    await pod.sidecar.await_state("restarting")
    await settle(pod.sidecar)
    (frozen := pod.sidecar.control).suspend()
    boot = (pod.volume / "boot").read_text()
    pod.may_start.set()
    await eventually(lambda: (pod.volume / "boot").read_text() != boot)
    new = pod.engine

    frozen.kill()

    await pod.sidecar.await_state("ready")
    assert pod.engine is new


async def test_a_backend_keeps_its_name_and_its_drain_although_its_place_in_the_list_has_changed(stage):
    engines = await stage.simulators(2)
    proxy = await stage.serve(*engines)
    await Operator(proxy).reload(backends=[engines[1].url])
    await Operator(proxy).post("/backends/backend-1/drain")

    await kill_control(proxy)

    assert await proxy.states() == {"backend-1": "draining"}


async def test_a_sidecar_that_has_drained_stays_drained(stage, make_pod):
    pod = await make_pod().start(sidecar={"drain_delay": 0})
    await pod.simulator.fault("hang", after_tokens=3)
    async with stage.http.post(pod.sidecar.url + CHAT, json=QUESTION | {"stream": True}) as stream:
        stopping = asyncio.create_task(pod.stop_engine(30))

        async def is_drained():
            async with stage.http.get(f"{pod.sidecar.admin_url}/health") as response:
                return (await response.json())["status"] == "shutting_down"

        await eventually(is_drained)
        await settle(pod.sidecar)
        (frozen := pod.sidecar.control).kill()
        await eventually(lambda: not frozen.is_running())
        assert await is_drained()  # It waits in the backlog, so it is the new control's first answer.
        await pod.simulator.fault("clear")
        assert (await stream.read()).endswith(b"[DONE]\n\n")
    await stopping


async def test_a_pod_that_answered_the_last_control_is_evicted_when_it_hangs(stage, api, gateway):
    engine = await stage.simulator()
    api.add_pod("a", engine.url)
    proxy = await gateway({"evict": True}, health=HANGS_FAST)
    await settle(proxy)
    (frozen := proxy.control).suspend()
    await engine.fault("hang")
    frozen.kill()

    await eventually(lambda: api.evictions == ["a"])
