"""Connects Lifeline to a Kubernetes cluster, if the settings ask for that."""

import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from proxy.control.kube.api import Api
from proxy.control.kube.credentials import Credentials
from proxy.control.kube.discovery import Discovery
from proxy.control.kube.events import Events, PodName
from proxy.control.kube.leases import Leases
from proxy.control.kube.permits import ClusterPermits
from proxy.control.kube.watch import PodWatch
from proxy.control.parts import Parts


class Cluster:
    def __init__(self, parts: Parts) -> None:
        """Raises ConfigError."""
        self._parts = parts
        self._settings = settings = parts.live.settings.kubernetes
        self._own_pod = PodName(settings.pod_name or socket.gethostname().lower(), settings.pod_uid)
        self._api: Api | None = None
        self._permits: ClusterPermits | None = None
        if not settings.needs_api:
            return
        self._api = api = Api(Credentials(settings))
        parts.metrics.totals("kubernetes_api_failures", "Failed API calls.", "resource", api.failures)
        events = self._add_events(api)
        if settings.leases or settings.evict:
            self._add_permits(api)
        if settings.selector:
            self._add_discovery(api, events, settings.selector)

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """It needs credentials, and no answer from the API server. Raises ConfigError."""
        async with AsyncExitStack() as cleanup:
            if self._api:
                await self._api.open()
                cleanup.push_async_callback(self._api.close)
            if self._permits:
                cleanup.push_async_callback(self._permits.close)
            yield

    def _add_events(self, api: Api) -> Events:
        parts = self._parts
        events = Events(api, self._own_pod, enabled=self._settings.events, log=parts.logs.log)
        parts.fleet.subscribe(events.on_change)
        parts.incidents.incident_listeners.append(events.on_incident)
        parts.jobs.append(events.run)
        parts.metrics.total("kubernetes_events_dropped", "Events never posted.", lambda: events.dropped)
        return events

    def _add_permits(self, api: Api) -> None:
        parts, holder = self._parts, self._own_pod.name
        leases = Leases(api, self._settings, holder) if self._settings.leases else None
        permits = ClusterPermits(parts.fleet, leases, holder, parts.live.settings, parts.logs.log)
        self._permits = parts.roster.permits = permits
        parts.jobs.append(permits.run)
        parts.metrics.gauge("kubernetes_leases_held", "Leases held to kill.", lambda: permits.leases_held)

    def _add_discovery(self, api: Api, events: Events, selector: str) -> None:
        parts, metrics = self._parts, self._parts.metrics
        discovery = Discovery(parts, api, events, self._own_pod.name)
        watch = PodWatch(api, selector, self._settings.watch_timeout, discovery, parts.logs.log)
        parts.jobs.extend((discovery.run, watch.run))
        parts.reloader.listeners.append(discovery.apply_new_settings)
        metrics.gauge("kubernetes_watch_up", "0 while the list of pods is stale.", lambda: watch.is_current)
        metrics.totals("kubernetes_evictions", "Tries to evict a pod.", "outcome", discovery.evictions)
