"""Gateways with the chart's settings and service account, so that a right that the chart lacks fails here."""

import asyncio
import itertools

import pytest

from tests.cluster.space import RELEASE
from tests.harness.waiting import eventually
from tests.kube.checks import HANGS_FAST, ask, await_fleet, crash_log

BARE_PODS = {"selector": "app=vllm", "targetPort": "http"}


async def install(space, leases=1, **gateway):
    await space.install(engine={"enabled": False}, gateway=BARE_PODS | gateway, leases={"count": leases})
    await eventually(lambda: space.may("gateway", "watch", "pods"))


async def start_gateway(stage, space, name="gateway-a", *, kubernetes=None, **settings):
    own = {"kubeconfig": await space.kubeconfig("gateway"), "pod_name": name} | (kubernetes or {})
    kubernetes = (await space.settings("gateway"))["kubernetes"] | own
    return await stage.lifeline("serve", ready=False, kubernetes=kubernetes, **settings)


async def test_the_fleet_follows_the_pods_through_a_restart_of_the_api_server(stage, space, cluster):
    old, new = await stage.simulators(2, "--token-delay", 0.02)
    await install(space)
    await space.add_pod("old", old.url, ready=False)
    await space.add_pod("unrelated", new.url, labels={"app": "other"})
    proxy = await start_gateway(stage, space)
    await await_fleet(proxy, {"old": "ready"})
    await proxy.await_features(1)

    cluster.kill_api_server()
    try:
        await proxy.await_metric("lifeline_kubernetes_watch_up", 0)
        assert (await ask(proxy)).text
    finally:
        await asyncio.to_thread(cluster.start_api_server)
    await space.add_pod("new", new.url)
    await await_fleet(proxy, {"old": "ready", "new": "ready"})
    await space.call("PATCH", "pods/new", {"metadata": {"labels": {"app": "other"}}})
    await await_fleet(proxy, {"old": "ready"})

    async def replace_pod(events):
        if events == 3:
            await space.call("PATCH", "pods/new", {"metadata": {"labels": {"app": "vllm"}}})
            await space.call("DELETE", "pods/old?gracePeriodSeconds=3")

    assert await ask(proxy, 250, on_event=replace_pod) == await ask(new, 250)
    assert await proxy.metric("lifeline_retries_total", reason="drained") == 1
    await await_fleet(proxy, {"new": "ready"})


async def test_a_bookmark_does_not_end_the_watch(stage, space):
    engine = await stage.simulator()
    await install(space)
    await space.add_pod("vllm-0", engine.url)
    proxy = await start_gateway(stage, space, kubernetes={"watch_timeout": 4})
    await await_fleet(proxy, {"vllm-0": "ready"})
    await space.add_pod("unrelated", engine.url, labels={"app": "other"})

    # The server sends one shortly before a watch ends, if any pod has changed meanwhile.
    since = (await space.call("GET", "pods"))["metadata"]["resourceVersion"]
    query = f"watch=1&labelSelector=app=vllm&allowWatchBookmarks=1&timeoutSeconds=8&resourceVersion={since}"
    longer_watch, changes = (
        asyncio.create_task(space.call("GET", f"pods?{query}", as_text=True)),
        itertools.count(),
    )
    while not (await asyncio.wait([longer_watch], timeout=0.3))[0]:
        await space.call("PATCH", "pods/unrelated", {"metadata": {"labels": {"n": str(next(changes))}}})

    assert '"containers":null' in longer_watch.result()
    assert not await proxy.logs("cannot watch pods; keeping the last known fleet")


@pytest.mark.parametrize("has_right", [True, False])
async def test_a_crash_is_explained_from_the_previous_log_in_an_event(stage, space, has_right):
    engine = await stage.simulator()
    await install(space, logs=has_right)
    await space.serve_logs()
    container = await space.add_pod("vllm-0", engine.url)
    proxy = await start_gateway(stage, space, kubernetes={"logs": True})
    await await_fleet(proxy, {"vllm-0": "ready"})

    container.write(crash_log("illegal_memory_access"))
    container.exit(1)
    status = container.start(ready=False)
    engine.child.kill()
    await space.set_status("vllm-0", status)

    event = await space.await_event("EngineDied")
    assert event["involvedObject"]["uid"] == (await space.call("GET", "pods/vllm-0"))["metadata"]["uid"]
    assert ("(illegal_memory_access)" if has_right else "(unknown)") in event["message"]
    assert bool(await proxy.logs("cannot read the pod's log")) != has_right
    await await_fleet(proxy, {"vllm-0": "starting"})


@pytest.mark.parametrize("leases", [1, 2])
async def test_two_gateways_restart_one_engine_once(stage, space, leases):
    hung, healthy, fresh = await stage.simulators(3)
    await install(space, leases, evict=True)
    await space.add_pod("hung", hung.url)
    await space.add_pod("healthy", healthy.url)
    gateways = [await start_gateway(stage, space, name, health=HANGS_FAST) for name in ("one", "two")]
    sessions = {}
    for proxy in gateways:
        await await_fleet(proxy, {"hung": "ready", "healthy": "ready"})
        for backend in "healthy", "hung":
            sessions[proxy] = await proxy.session_on(backend)
            await ask(proxy, headers=sessions[proxy])

    await hung.fault("hang")

    for proxy in gateways:
        assert (await ask(proxy, headers=sessions[proxy])).text
        await await_fleet(proxy, {"healthy": "ready"})
    pod = await space.call("GET", "pods/hung")
    assert pod["metadata"]["deletionGracePeriodSeconds"] == 10
    assert "EvictionByEvictionAPI" in [condition.get("reason") for condition in pod["status"]["conditions"]]
    [holder] = await space.lease_holders()
    assert (await space.await_event("EngineEvicted"))["reportingInstance"] == holder
    assert sum([await proxy.metric("lifeline_kubernetes_evictions_total") for proxy in gateways]) == 1

    # The name comes back, as in a StatefulSet.
    await space.call("DELETE", "pods/hung?gracePeriodSeconds=0")
    await space.add_pod("hung", fresh.url)
    for proxy in gateways:
        await await_fleet(proxy, {"hung": "ready", "healthy": "ready"})

    async def is_released():
        return not await space.lease_holders()

    await eventually(is_released)
    assert not await space.terminating()
    assert len(await space.events("EngineEvicted")) == 1


async def test_two_gateways_evict_a_dead_engine_once_without_a_lease(stage, space):
    engine = await stage.simulator("--keep-alive-on-death")
    await install(space, 0, evict=True)
    await space.add_pod("dead", engine.url)
    options = {"kubernetes": {"evict_after": 0}, "restart": {"backoff": 0.01}}
    gateways = [await start_gateway(stage, space, name, **options) for name in ("one", "two")]
    for proxy in gateways:
        await await_fleet(proxy, {"dead": "ready"})

    await engine.fault("die")

    for proxy in gateways:
        await await_fleet(proxy, {})
    counts = [
        await proxy.metric("lifeline_kubernetes_evictions_total", outcome="evicted") for proxy in gateways
    ]
    assert sum(counts) == 1


async def test_a_disruption_budget_delays_an_eviction(stage, space):
    engine = await stage.simulator()
    await install(space, evict=True)
    await space.add_pod("hung", engine.url)
    budgets, spec = "policy/v1:poddisruptionbudgets", {"minAvailable": 1, "selector": {}}
    await space.call("POST", budgets, {"metadata": {"name": "budget"}, "spec": spec})

    async def allow(count):
        status = {
            "observedGeneration": 1,
            "currentHealthy": 1 + count,
            "desiredHealthy": 1,
            "expectedPods": 2,
        }
        await space.call(
            "PATCH", f"{budgets}/budget/status", {"status": status | {"disruptionsAllowed": count}}
        )

    await allow(0)
    proxy = await start_gateway(stage, space, health=HANGS_FAST, restart={"backoff": 0.1})
    await await_fleet(proxy, {"hung": "ready"})
    await ask(proxy)
    await engine.fault("hang")

    assert "disruption budget" in (await space.await_event("EngineNotEvicted"))["message"]
    assert await proxy.metric("lifeline_kubernetes_evictions_total", outcome="blocked")
    assert not await space.terminating()
    await allow(1)
    assert await eventually(space.terminating) == ["hung"]


async def test_engines_that_opt_in_wait_for_the_same_lease(stage, space, forked_engines):
    await space.install(gateway={"enabled": False}, sidecar={"leases": True, "events": True})
    await eventually(lambda: space.may("engine", "update", "coordination.k8s.io:leases", f"{RELEASE}-0"))
    kubernetes = (await space.settings("engine"))["kubernetes"] | {
        "kubeconfig": await space.kubeconfig("engine")
    }
    pods = [
        await stage.run("--startup-delay", "2", kubernetes=kubernetes | {"pod_name": name}, health=HANGS_FAST)
        for name in ("one", "two")
    ]
    for proxy in pods:
        await ask(proxy)

    for proxy in pods:
        await proxy.fault("replica-0", "hang")

    for proxy in pods:
        assert len(await proxy.logged("engine started", 2)) == 2
        await proxy.await_state("ready")
    first, second = sorted(
        [
            (
                (await proxy.logs("backend restarting"))[0]["timestamp"],
                (await proxy.logs("backend ready"))[-1]["timestamp"],
            )
            for proxy in pods
        ]
    )
    assert first[1] < second[0]
    assert {event["involvedObject"]["name"] for event in await space.events("EngineHung")} == {"one", "two"}
