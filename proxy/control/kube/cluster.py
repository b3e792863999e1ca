"""Connects Lifeline to a Kubernetes cluster, if the settings ask for that."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from structlog.typing import FilteringBoundLogger

from proxy.config import Live
from proxy.control.fleet.replicas import Replicas
from proxy.control.incidents.recorder import IncidentRecorder
from proxy.control.kube.api import Api
from proxy.control.kube.credentials import Credentials
from proxy.control.kube.discovery import Discovery
from proxy.control.kube.events import Events, PodName
from proxy.control.kube.leases import Leases
from proxy.control.kube.permits import ClusterPermits
from proxy.control.kube.watch import PodWatch
from proxy.link.directory import Directory
from proxy.link.fleet import Fleet
from proxy.runtime.metrics import Metrics


class Cluster:
    def __init__(
        self,
        live: Live,
        fleet: Fleet,
        incidents: IncidentRecorder,
        metrics: Metrics,
        log: FilteringBoundLogger,
    ) -> None:
        """Raises ConfigError."""
        self.jobs: list[Callable[[], Awaitable[None]]] = []
        self.permits: ClusterPermits | None = None
        self._live, self._fleet, self._metrics, self._log = live, fleet, metrics, log
        self._api: Api | None = None
        settings = live.settings.kubernetes
        if not settings.needs_api:
            return
        self._api = api = Api(Credentials(settings))
        metrics.totals("kubernetes_api_failures", "Failed API calls.", "resource", api.failures)

        self._own_pod = name = settings.pod_name or socket.gethostname().lower()
        self._events = events = Events(api, PodName(name, settings.pod_uid), enabled=settings.events, log=log)
        fleet.subscribe(events.on_change)
        incidents.subscribe(events.on_incident)
        self.jobs.append(events.run)
        metrics.total("kubernetes_events_dropped", "Events never posted.", lambda: events.dropped)

        if settings.leases or settings.evict:
            leases = Leases(api, settings, name) if settings.leases else None
            self.permits = permits = ClusterPermits(fleet, leases, name, live.settings, log)
            self.jobs.append(permits.run)
            metrics.gauge("kubernetes_leases_held", "Leases held to kill.", lambda: permits.leases_held)

    def discover(self, replicas: Replicas, directory: Directory) -> None:
        """Has a replica added for each pod that `kubernetes.selector` finds."""
        settings, api, metrics = self._live.settings.kubernetes, self._api, self._metrics
        if not (api and settings.selector):
            return
        discovery = Discovery(
            self._live, self._fleet, replicas, directory, api, self._events, self._own_pod, self._log
        )
        watch = PodWatch(api, settings.selector, settings.watch_timeout, discovery, self._log)
        self.jobs += (discovery.run, watch.run)
        metrics.gauge("kubernetes_watch_up", "0 while the list of pods is stale.", lambda: watch.is_current)
        metrics.totals("kubernetes_evictions", "Tries to evict a pod.", "outcome", discovery.evictions)

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """It needs credentials, and no answer from the API server. Raises ConfigError."""
        async with AsyncExitStack() as cleanup:
            if self._api:
                await self._api.open()
                cleanup.push_async_callback(self._api.close)
            if self.permits:
                cleanup.push_async_callback(self.permits.close)
            yield
