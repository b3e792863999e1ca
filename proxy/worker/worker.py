"""Builds the objects that a request passes through."""

from functools import partial

import aiohttp
import psutil

from proxy.apis.hop import Report
from proxy.config import Live, Settings
from proxy.engine.client import EngineClient
from proxy.engine.command_line import command_lines
from proxy.link.backend import Backend, Change
from proxy.link.fleet import Notice
from proxy.link.link import Link
from proxy.link.reporter import HopReporter
from proxy.policy.state import State
from proxy.runtime.descriptors import Descriptors
from proxy.runtime.logs import Logs
from proxy.runtime.metrics import Metrics
from proxy.worker.access.cors import Cors
from proxy.worker.attempt import Attempt
from proxy.worker.buffers import Buffers
from proxy.worker.dispatch import Dispatcher
from proxy.worker.features import FeatureCache
from proxy.worker.handler import Gateway
from proxy.worker.limiter import ConcurrencyLimiter
from proxy.worker.poison.detector import PoisonDetector
from proxy.worker.realtime import Realtime
from proxy.worker.record.recorder import RequestRecorder
from proxy.worker.routing.router import Router
from proxy.worker.routing.stored import StoredResponses
from proxy.worker.scheduler import Scheduler
from proxy.worker.stream import Streams
from proxy.worker.tracing.tracer import Tracer
from proxy.worker.turn import Usher
from proxy.worker.upstream import Upstream

_CROWDED = "connections wait to be accepted: raise the limit on open files"


class Worker:
    def __init__(
        self,
        live: Live,
        link: Link,
        session: aiohttp.ClientSession,
        recorder: RequestRecorder,
        metrics: Metrics,
        logs: Logs,
        tracer: Tracer | None,
    ) -> None:
        settings, client = live.settings, EngineClient(session)
        self._fleet, self._directory = fleet, directory = link.fleet, link.directory
        router = Router(live, fleet, directory, StoredResponses(fleet, client))
        self.crowding = crowding = ConcurrencyLimiter(fleet, recorder)
        self.picker = picker = Scheduler(fleet, crowding, live, router.can_fall_back)
        self.poison = poison = PoisonDetector(fleet, link.quarantine, picker, live, recorder)
        self._feature_cache = FeatureCache(client, logs.log, eager=settings.resume.mode != "off")
        self.descriptors = Descriptors(
            psutil.Process().num_fds(), lambda: len(fleet.backends), partial(logs.log.warning, _CROWDED)
        )
        self._buffers = Buffers(live)
        self._upstream = Upstream(settings.retry.connect_timeout, self.descriptors)
        resumer = Streams(live, self._feature_cache, client, metrics)
        usher = Usher(picker, poison, crowding)
        dispatcher = Dispatcher(live, router, usher, self._upstream, resumer, recorder, tracer)
        cors = Cors(live, directory, open_by_default=not _limits_origins(settings))
        realtime = Realtime(live, router, picker, session)
        self.gateway = Gateway(
            live,
            router,
            dispatcher,
            realtime,
            cors,
            HopReporter(fleet),
            recorder,
            tracer,
            self._buffers,
            self.descriptors,
        )
        fleet.subscribe(self._feature_cache.on_change)
        fleet.subscribe(self._on_change)
        fleet.subscribe_to_notices(self._on_notice)

    def publish(self, metrics: Metrics) -> None:
        gateway, picker, poison = self.gateway, self.picker, self.poison
        metrics.gauge(
            "requests_in_flight", "Requests now in Lifeline, held ones too.", lambda: gateway.in_flight
        )
        metrics.gauge("requests_held", "Requests now waiting for a backend.", lambda: picker.held)
        metrics.gauge("requests_queued", "Requests now waiting for room on one.", lambda: len(picker.queue))
        metrics.gauge("request_body_bytes", "Bodies now in memory.", lambda: gateway.door.uploads.bytes_held)
        metrics.gauge(
            "answer_bytes", "Answers and resume records now in memory.", lambda: self._buffers.total
        )
        metrics.gauge(
            "connections", "Connections now open on the API's port.", lambda: len(self.descriptors.api.open)
        )
        metrics.gauge(
            "connections_limit",
            "The most that the limit on open files allows.",
            lambda: self.descriptors.max_clients,
        )
        metrics.gauge("quarantined_requests", "Fingerprints now refused.", lambda: len(poison.quarantine))
        metrics.gauges(
            "backend_concurrency_limit",
            "The most requests that a backend gets at once.",
            ("backend",),
            lambda: [((each.name,), self.crowding.limit(each)) for each in self._fleet.backends],
        )

    @property
    def in_flight(self) -> int:
        return self.gateway.in_flight

    @property
    def held(self) -> int:
        return self.picker.held

    @property
    def queued(self) -> int:
        return len(self.picker.queue)

    @property
    def draining(self) -> bool:
        return self.gateway.draining

    def report(self) -> Report:
        return self.gateway.report()

    async def drain(self, timeout: float) -> None:
        await self.gateway.drain(timeout)

    async def end_all(self) -> None:
        await self.gateway.end_all()

    def reopen(self) -> None:
        self.gateway.reopen()

    def excuse_death(self, backend: Backend) -> None:
        self.poison.deaths.excuse(backend)

    def locate(self, request_id: str) -> tuple[str, int] | None:
        for backend in self._fleet.backends:
            for lease in backend.leases:
                if isinstance(lease.request, Attempt) and lease.request.call.id == request_id:
                    return backend.name, lease.request.call.attempts
        return None

    def apply_new_settings(self) -> None:
        self.gateway.door.apply_new_settings()
        self._directory.rebuild()
        self._upstream.forget_all()  # They were made with the old certificates.

    async def close(self) -> None:
        self._upstream.forget_all()
        await self._feature_cache.close()

    def _on_change(self, change: Change) -> None:
        if change.new is State.DEAD or change.is_planned_stop:
            self._upstream.forget(change.backend.url)

    def _on_notice(self, backend: Backend, notice: Notice) -> None:
        if notice is Notice.LEFT:
            self._upstream.forget(backend.url)


def _limits_origins(settings: Settings) -> bool:
    return any(command.option("--allowed-origins") for command in command_lines(settings))
