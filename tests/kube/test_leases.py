"""Leases for a Lifeline that has no selector, as a sidecar has none."""

import time

from tests.harness.waiting import eventually
from tests.kube.checks import HANGS_FAST, ask
from tests.kube.pods import stamp


def holders(api):
    return [holder for lease in api.leases.values() if (holder := lease["spec"].get("holderIdentity"))]


async def supervise(stage, api, **kubernetes):
    own = {
        "leases": 1,
        "events": True,
        "kubeconfig": str(api.kubeconfig),
        "pod_name": "own",
        "pod_uid": "u-1",
    }
    return await stage.run(kubernetes=own | kubernetes, health=HANGS_FAST)


async def hang(proxy):
    await ask(proxy)
    await proxy.fault("replica-0", "hang")
    await proxy.await_state("dead")


async def test_a_kill_waits_for_a_lease_and_gives_it_back(stage, api, forked_engines):
    spec = {"holderIdentity": "other", "leaseDurationSeconds": 900, "renewTime": stamp()}
    metadata = {"name": "lifeline-0", "resourceVersion": "1", "labels": {"made-by": "chart"}}
    api.leases["lifeline-0"] = {"metadata": metadata, "spec": spec}
    proxy = await supervise(stage, api)

    await hang(proxy)
    await eventually(lambda: api.calls.count("leases") >= 2)
    assert (await proxy.history("replica-0"))[-1] == "dead"
    spec["renewTime"] = stamp(time.time() - 901)  # Its holder is gone.

    await eventually(lambda: holders(api) == ["own"])
    await proxy.await_state("ready")
    await eventually(lambda: not holders(api))
    assert api.leases["lifeline-0"]["metadata"]["labels"] == {"made-by": "chart"}
    assert api.events[0]["reason"] == "EngineHung"
    assert api.events[0]["regarding"].items() >= {"name": "own", "uid": "u-1"}.items()


async def test_without_the_api_server_a_kill_only_waits_longer(stage, api, forked_engines):
    await api.stop()
    proxy = await supervise(stage, api, lease_patience=1)

    await hang(proxy)

    await proxy.await_state("ready")
    events = [line["event"] for line in await proxy.logs()]
    order = ["cannot take a Lease", "going ahead without a Lease", "backend restarting"]
    assert [event for event in events if event in order] == order
