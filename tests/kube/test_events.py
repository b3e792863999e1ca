"""Events are bounded in number and size, and a loss is counted."""

import asyncio

import structlog

from proxy.config.kubernetes import KubernetesSettings
from proxy.control.kube.api import Api
from proxy.control.kube.credentials import Credentials
from proxy.control.kube.events import BURST, MAX_WAITING, Events, PodName, Reason
from tests.harness.fleets import managed_fleet
from tests.harness.waiting import eventually


async def test_a_flood_is_cut_for_each_backend_and_in_all(api):
    client, fleet = Api(Credentials(KubernetesSettings(kubeconfig=api.kubeconfig))), managed_fleet()
    await client.open()
    events = Events(client, PodName("own", None), enabled=True, log=structlog.get_logger())
    backends = [fleet.add(f"backend-{number}", "") for number in range(5)]

    for number, backend in enumerate(backends):
        for _ in range(BURST + 1):
            events.post(backend, Reason.DIED, "é" * 5000)
        assert events.dropped == number + 1 + max((number + 1) * BURST - MAX_WAITING, 0)

    api.refusals["events"] = 503
    poster, dropped = asyncio.create_task(events.run()), events.dropped
    await eventually(lambda: api.calls)
    api.refusals.clear()
    await eventually(lambda: api.events)
    poster.cancel()
    await client.close()
    assert events.dropped == dropped
    assert api.events[0]["note"].startswith("backend-1: é")  # The oldest gave way.
    assert len(api.events[0]["note"].encode()) <= 1024
