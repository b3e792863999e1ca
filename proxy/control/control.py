"""Puts control together. Each part is built here once, and is given the parts that it uses."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial

import aiohttp

from proxy.config import Live
from proxy.control.admin.actions import Actions
from proxy.control.admin.api import Api
from proxy.control.admin.events import Events
from proxy.control.admin.guard import Guard
from proxy.control.admin.port import build_application
from proxy.control.admin.restarts import Restarts
from proxy.control.admin.starts import Starts
from proxy.control.admin.status import FleetStatus
from proxy.control.endpoints import Endpoints
from proxy.control.fleet.backend import ManagedFleet
from proxy.control.fleet.log import log_change, log_notice
from proxy.control.fleet.metrics import FleetMetrics
from proxy.control.fleet.reconciler import Reconciler
from proxy.control.fleet.replicas import Replicas
from proxy.control.incidents.recorder import IncidentRecorder
from proxy.control.kube.cluster import Cluster
from proxy.control.page.page import StatusPage
from proxy.control.reloading import Reloader, SettingsSource
from proxy.control.sidecar import Sidecar
from proxy.control.supervise.permits import KillPermits
from proxy.diagnose.instances import Instance, advertise
from proxy.diagnose.start_times import StartTimes
from proxy.diagnose.store import default_state_dir
from proxy.engine.client import EngineClient
from proxy.link.link import Link
from proxy.link.worker import Worker
from proxy.runtime.isolation import keep_running
from proxy.runtime.logs import Logs
from proxy.runtime.metrics import Metrics


class Control:
    def __init__(
        self,
        live: Live,
        source: SettingsSource,
        logs: Logs,
        session: aiohttp.ClientSession,
        metrics: Metrics,
        fleet: ManagedFleet,
        incidents: IncidentRecorder,
        link: Link,
        worker: Worker,
    ) -> None:
        """`fleet` and `incidents` are control's too, but the worker is built on them. Raises ConfigError."""
        settings, log, client = live.settings, logs.log, EngineClient(session)
        self.live, self.worker = live, worker
        self._log, self._fleet, self._incidents = log, fleet, incidents
        self._state_dir = settings.state_dir or default_state_dir(os.environ)

        # The engines.
        fleet.subscribe(partial(log_change, log))
        FleetMetrics(fleet, metrics)
        self._cluster = cluster = Cluster(live, fleet, incidents, metrics, log)
        permits = cluster.permits or KillPermits(fleet, settings.restart.max_concurrent)
        self.replicas = replicas = Replicas(live, fleet, client, logs, incidents, permits)
        cluster.discover(replicas, link.directory)
        self._sidecar = sidecar = Sidecar(live, replicas, worker, log) if settings.sidecar.dir else None

        # Planned restarts, and new settings.
        events = Events()
        starts = Starts(fleet, replicas, StartTimes(self._state_dir) if self._state_dir else None, log)
        restarts = Restarts(live, link, worker, replicas, client, starts, events, logs)
        self._reconciler = reconciler = Reconciler(live, replicas, restarts, log)
        guard = Guard(live, events.hang_up, log)
        followers = [
            each.apply_new_settings for each in (reconciler, replicas, worker, guard, sidecar) if each
        ]
        self.reloader = reloader = Reloader(live, source, reconciler.rollout, followers, logs)

        # What operators see and do.
        status = FleetStatus(
            live, link, worker, replicas, restarts, starts, reloader, incidents.archive, events, logs.redact
        )
        actions = Actions(live, replicas, link.directory, worker)
        api = Api(
            actions, status, restarts, reloader, events, incidents.archive, link.quarantine, logs.always
        )
        self.endpoints = Endpoints(live, fleet, worker, metrics, client, sidecar)
        self.page = StatusPage(link, logs.redact)
        self.admin_application = build_application(guard, self.endpoints, api, self.page)

        incidents.archive.subscribe(events.note_incident)
        incidents.subscribe_to_lines(starts.saw_line)
        incidents.publish(metrics)
        reloader.publish(metrics)
        metrics.gauge(
            "restarts_paused", "1 while automatic restarts are paused.", lambda: bool(replicas.paused_since)
        )
        self._jobs: list[Callable[[], Awaitable[None]]] = [
            *(part.run for part in (replicas, reconciler, link.directory, reloader, starts, restarts)),
            partial(events.run, status.of_fleet),
            self.page.traffic.run,
            *cluster.jobs,
            *((sidecar.watch, sidecar.drain_when_asked) if sidecar else ()),
        ]

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Around all the rest, so that the last incident is saved and Leases are given back."""
        async with self._incidents.running(), self._cluster.connected():
            yield

    async def add_first_backends(self) -> None:
        """Before the ports open. It starts no engine. Raises StartupError."""
        await self._reconciler.resolve_names()
        self._fleet.subscribe_to_notices(partial(log_notice, self._log))
        if self._sidecar:
            self._sidecar.join()

    def advertised(self, url: str, admin_url: str) -> AbstractContextManager[None]:
        """Lets the commands on this machine find the admin port."""
        paths = self.live.settings.admin_token_file, self.live.settings.admin_tls.cert
        token_file, cert = (str(path.absolute()) if path else None for path in paths)
        return advertise(self._state_dir, Instance(url, admin_url, token_file, cert))

    async def run(self) -> None:
        """Until cancelled. A job that meets an exception starts again."""
        async with asyncio.TaskGroup() as group:
            for job in self._jobs:
                group.create_task(keep_running(job))
