"""Builds the objects that a request passes through."""

from functools import partial

import aiohttp
import psutil

from proxy.config import Live, Settings
from proxy.fleet.backend import Backend, Change
from proxy.fleet.directory import Directory
from proxy.fleet.engine_client import EngineClient
from proxy.fleet.fleet import Fleet, Notice
from proxy.fleet.learner import Learner
from proxy.fleet.reporter import Reporter
from proxy.fleet.state import State
from proxy.gateway.access.cors import Cors
from proxy.gateway.buffers import Buffers
from proxy.gateway.crowding import Crowding
from proxy.gateway.descriptors import Descriptors
from proxy.gateway.dispatch import Dispatcher
from proxy.gateway.gateway import Gateway
from proxy.gateway.picker import Picker
from proxy.gateway.poison.detector import PoisonDetector
from proxy.gateway.realtime import Realtime
from proxy.gateway.resume.stream import Resumer
from proxy.gateway.routing.router import Router
from proxy.gateway.routing.stored import StoredResponses
from proxy.gateway.tracing import Tracer
from proxy.gateway.turn import Usher
from proxy.gateway.upstream import Upstream
from proxy.observe.logs import Logs
from proxy.observe.metrics import Metrics
from proxy.observe.request_recorder import RequestRecorder
from proxy.supervise.preflight import command_lines

_CROWDED = "connections wait to be accepted: raise the limit on open files"


class RequestPath:
    def __init__(
        self,
        live: Live,
        fleet: Fleet,
        session: aiohttp.ClientSession,
        recorder: RequestRecorder,
        logs: Logs,
        tracer: Tracer | None,
    ) -> None:
        settings, client = live.settings, EngineClient(session)
        self.directory = directory = Directory(fleet, client, lambda: live.settings.routing.refresh_interval)
        router = Router(live, fleet, directory, StoredResponses(fleet, client))
        self.crowding = crowding = Crowding(fleet, recorder)
        self.picker = picker = Picker(fleet, crowding, live, router.can_fall_back)
        self.poison = poison = PoisonDetector(fleet, picker, live, recorder)
        self._learner = Learner(client, logs.log, eager=settings.resume.mode != "off")
        self.descriptors = Descriptors(
            psutil.Process().num_fds(), lambda: len(fleet.backends), partial(logs.log.warning, _CROWDED)
        )
        self._buffers = Buffers(live)
        self._upstream = Upstream(settings.retry.connect_timeout, self.descriptors)
        resumer = Resumer(live, self._learner, client, recorder)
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
            Reporter(fleet),
            recorder,
            tracer,
            self._buffers,
            self.descriptors,
        )
        fleet.subscribe(self._learner.on_change)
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
        metrics.gauge_by_backend(
            "backend_concurrency_limit", "The most requests that a backend gets at once.", self.crowding.limit
        )

    def apply_new_settings(self) -> None:
        self.gateway.door.apply_new_settings()
        self.directory.rebuild()
        self._upstream.forget_all()  # They were made with the old certificates.

    async def close(self) -> None:
        self._upstream.forget_all()
        await self._learner.close()

    def _on_change(self, change: Change) -> None:
        if change.new is State.DEAD or change.is_planned_stop:
            self._upstream.forget(change.backend.url)

    def _on_notice(self, backend: Backend, notice: Notice) -> None:
        if notice is Notice.LEFT:
            self._upstream.forget(backend.url)


def _limits_origins(settings: Settings) -> bool:
    return any(command.option("--allowed-origins") for command in command_lines(settings))
