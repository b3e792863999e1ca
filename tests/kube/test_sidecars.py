"""Pods in which another Lifeline looks after the engine."""

from tests.harness.waiting import eventually
from tests.kube.checks import HANGS_FAST, ask, await_fleet


async def test_a_lifeline_that_is_known_only_by_its_answers_is_left_to_it(
    stage, api, gateway, forked_engines
):
    inner = await stage.run("--exit-delay", "0.1", health=HANGS_FAST | {"hung_after": 2})
    api.add_pod("vllm-0", inner.url)  # No container is named lifeline, as under `lifeline run`.
    everything = {"logs": True, "evict": True, "evict_after": 0, "events": True, "leases": 1}
    proxy = await gateway(everything, health=HANGS_FAST, hold={"grace": 0.2}, restart={"backoff": 0.01})
    await proxy.await_features(1)
    whole = await ask(proxy, 40)

    for fault in ("die", "hang"):
        await inner.fault("replica-0", fault, after_tokens=10)
        assert await ask(proxy, 40) == whole

    await eventually(lambda: len(api.events) == 4)
    notes = {event["reason"]: event["note"] for event in api.events}
    assert notes.keys() == {"EngineDied", "EngineHung", "EngineRecovered"}
    assert "illegal_memory_access" in notes["EngineDied"]

    inner.kill()
    await await_fleet(proxy, {"vllm-0": "dead"})
    assert len(await proxy.logged("incident", 3)) == 3
    assert (await ask(proxy)).error["error"]["code"] == "no_healthy_backend"
    assert set(api.calls) == {"pods", "watch", "events"}
