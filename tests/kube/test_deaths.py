"""Pods without a sidecar: the cause of a death comes from the kubelet, whose restarts are left alone."""

import asyncio
from urllib.parse import urlsplit

import pytest

from tests.harness.waiting import eventually
from tests.kube.checks import ask, await_fleet, crash_log


async def restart(stage, engine):
    return await stage.simulator(port=urlsplit(engine.url).port)


async def incident(proxy, number):
    """Once its cause is settled and its exit is known."""
    wanted = (await proxy.logged("incident", number + 1))[number]["incident"]
    return await proxy.await_incident(lambda found: found["id"] == wanted and found["exit_code"] is not None)


@pytest.mark.parametrize("evict", [False, True])
async def test_a_crash_is_explained_and_requests_wait_for_the_kubelet(stage, api, gateway, evict):
    engine = await stage.simulator()
    container = api.add_pod("vllm-0", engine.url)
    proxy = await gateway({"logs": True, "events": True, "evict": evict, "evict_after": 3}, hold={"grace": 0})

    # The kubelet is quicker than the probes, so only the previous log has the cause.
    container.write(crash_log("illegal_memory_access"))
    container.exit(1)
    status = container.start(ready=False)
    container.write(crash_log("port_in_use"), age=-5)
    engine.child.kill()
    api.set_status("vllm-0", status)
    first = await incident(proxy, 0)
    assert (first["cause"], first["exit_code"]) == ("illegal_memory_access", 1)
    await await_fleet(proxy, {"vllm-0": "starting"})
    answer = asyncio.create_task(ask(proxy))
    await proxy.await_metric("lifeline_requests_held", 1)
    container.forget_log()
    engine = await restart(stage, engine)
    assert (await answer).text

    # The kubelet is slow, and the only line in the log is one that the engine outlived.
    container.write(crash_log("device_oom"), age=600)
    engine.child.kill()
    await await_fleet(proxy, {"vllm-0": "dead"})
    await eventually(lambda: api.calls[-1] == "log")
    container.exit(137, "OOMKilled")
    api.set_status("vllm-0", container.back_off())
    second = await incident(proxy, 1)
    assert (second["cause"], second["signal"]) == ("host_oom_kill", "SIGKILL")
    assert "Reason: OOMKilled" in second["evidence"]

    # A crash loop with a cause that no restart mends.
    for number in (2, 3):
        api.set_status("vllm-0", container.start(ready=False))
        await await_fleet(proxy, {"vllm-0": "starting"})
        container.write(crash_log("kv_cache_too_small"))
        api.set_status("vllm-0", container.exit(1))
        assert (await incident(proxy, number))["kind"] == "failed_start"
    await await_fleet(proxy, {"vllm-0": "failed"})
    error = (await ask(proxy)).error["error"]
    assert (error["code"], error["cause"]) == ("engine_failed", "kv_cache_too_small")
    assert "127.0.0.1" not in str(error)

    api.set_status("vllm-0", container.start())
    await restart(stage, engine)
    await eventually(lambda: len(api.events) == 7)
    reasons = [event["reason"].removeprefix("Engine") for event in api.events]
    assert reasons == ["Died", "Recovered", "Died", "StartFailed", "StartFailed", "Failed", "Recovered"]
    assert "illegal_memory_access" in api.events[0]["note"]
    assert "eviction" not in api.calls


async def test_old_news_and_a_mute_api_server_cost_no_request(stage, api, gateway):
    engine, other = await stage.simulators(2)
    container, _ = api.add_pod("a", engine.url), api.add_pod("b", other.url)
    api.refusals = {"events": "hang", "log": 403}
    proxy = await gateway({"logs": True, "events": True})

    container.exit(1)  # The engine that answers is already the next one.
    api.set_status("a", container.start())
    await proxy.await_history("a", "suspect", "ready")
    assert await proxy.history("a") == ["ready", "suspect", "ready"]

    engine.child.kill()
    api.set_status("a", container.exit(137))  # As after a failed liveness probe.
    found = await incident(proxy, 0)
    assert (found["cause"], found["signal"]) == ("unknown", "SIGKILL")
    assert "403" in (await proxy.logged("cannot read the pod's log"))[0]["reason"]
    await eventually(lambda: "events" in api.calls)
    assert (await ask(proxy)).text
    proxy.process.terminate()
    assert await proxy.await_exit(8) == 0
