"""Each check of the soak fails when it should."""

import asyncio
from random import Random

from tests.harness.processes import Simulator
from tests.harness.waiting import eventually
from tests.soak.deployment import ENGINE_FLAGS
from tests.soak.findings import Check
from tests.soak.saboteur import FORGET, LEAK, MISBEHAVE
from tests.soak.soak import Soak


async def test_each_check_notices_its_bug(stage):
    soak = Soak(stage, "checks", module="tests.soak.saboteur")
    await soak.start()
    deployment, found, outcomes = soak.deployment, soak.findings.by_check, soak.clients.outcomes

    await soak.play(eventually(lambda: outcomes["whole"] > 20))
    assert not found, str(soak.findings)

    soak.proxy.processes("worker")[0].send_signal(LEAK)
    await soak.proxy.await_metric("lifeline_backend_requests_in_flight", 1)
    soak.time_to_rest = 2
    await soak.play(asyncio.sleep(0))
    assert found.keys() == {Check.GAUGES, Check.TASKS, Check.DESCRIPTORS, Check.CHILDREN, Check.MEMORY}

    async def misbehave():
        curt = await stage.simulator(*ENGINE_FLAGS, "--max-new-tokens", 5)
        deployment.write({"name": "curt", "url": curt.url})
        await eventually(lambda: Check.WHOLE in found)

        engines = [curt, *(Simulator(each.url, stage.http) for each in await deployment.ready_engines())]
        for engine in engines:
            await engine.fault("busy")
        await eventually(lambda: outcomes["error overloaded"] > outcomes["whole"])
        for engine in engines:
            await engine.fault("clear")
        await eventually(lambda: soak.proxy.metric("lifeline_requests_in_flight"))
        assert Check.STRUCTURED not in found, str(soak.findings)

        await soak.proxy.await_state("ready")
        await soak.havoc.kill_worker(Random(0))
        await soak.havoc.kill_control(Random(0))
        assert found.keys().isdisjoint({Check.STRUCTURED, Check.REMEMBERED, Check.REVIVED}), str(
            soak.findings
        )

        soak.proxy.control.send_signal(FORGET)
        await soak.havoc.kill_control(Random(0))
        for worker in soak.proxy.processes("worker"):  # No act has struck these.
            worker.kill()
        await eventually(lambda: Check.STRUCTURED in found)

        deployment.write(admission={"max_concurrent": -1})
        await soak.havoc._upgrade("done")
        deployment.write()
        soak.proxy.control.send_signal(MISBEHAVE)
        await soak.proxy.logged("internal error")
        await soak.havoc.drain(Random(0))

        await deployment.order("pause")
        await eventually(deployment.ready_engines)
        deployment.patience = 2
        await soak.havoc.freeze(Random(0))

    await soak.play(misbehave())
    await soak.finish()
    assert found.keys() == set(Check)
    assert "on a whim" in str(found[Check.SPARED])
    soak.proxy.log_path.write_text("")  # The stage, too, would object to its internal errors.
