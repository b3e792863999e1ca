"""Builds the request path, and serves the API's port with it."""

from collections.abc import Awaitable, Callable, Container
from functools import partial

import aiohttp
import psutil
from aiohttp import web

from proxy.apis.hop import Report
from proxy.apis.routes import OWN, RouteTable
from proxy.config import Live
from proxy.engine.client import EngineClient
from proxy.engine.command_line import command_lines
from proxy.link.backend import Backend, Change
from proxy.link.fleet import Notice
from proxy.link.incidents import Incidents
from proxy.link.link import Link
from proxy.link.reporter import HopReporter
from proxy.policy.state import State
from proxy.runtime.descriptors import Descriptors
from proxy.runtime.logs import Logs
from proxy.runtime.metrics import Metrics
from proxy.worker.access.cors import Cors
from proxy.worker.admission import Admission
from proxy.worker.attempt import AttemptDeps
from proxy.worker.call import Call
from proxy.worker.features import FeatureCache
from proxy.worker.handler import Handler
from proxy.worker.history import History
from proxy.worker.in_flight import InFlight
from proxy.worker.poison.detector import PoisonDetector
from proxy.worker.realtime import Realtime
from proxy.worker.record.recorder import Recorder
from proxy.worker.request import ClientRequest
from proxy.worker.response.buffers import Buffers
from proxy.worker.response.response import Response, ResponseDeps
from proxy.worker.retrier import Retrier
from proxy.worker.routing.router import Router
from proxy.worker.routing.stored import StoredResponses
from proxy.worker.routing.target import Target
from proxy.worker.scheduling.limiter import ConcurrencyLimiter
from proxy.worker.scheduling.scheduler import Scheduler
from proxy.worker.stream import Streams
from proxy.worker.tracing.setup import open_tracer
from proxy.worker.upstream import Upstream

_CROWDED = "connections wait to be accepted: raise the limit on open files"


class Worker:
    def __init__(
        self,
        live: Live,
        link: Link,
        incidents: Incidents,
        session: aiohttp.ClientSession,
        metrics: Metrics,
        logs: Logs,
    ) -> None:
        """Raises ConfigError."""
        settings, fleet, client = live.settings, link.fleet, EngineClient(session)
        self._live, self._link = live, link
        self._routes = RouteTable(settings.routes.allow)
        self._tracer = open_tracer(settings.tracing, logs)
        self._features = FeatureCache(client, logs.log, eager=settings.resume.mode != "off")
        self.descriptors = Descriptors(
            psutil.Process().num_fds(), lambda: len(fleet.backends), partial(logs.log.warning, _CROWDED)
        )
        self._upstream = Upstream(settings.retry.connect_timeout, self.descriptors)
        limits_origins = any(command.option("--allowed-origins") for command in command_lines(settings))
        cors = Cors(live, link.directory, open_by_default=not limits_origins)
        recorder = Recorder(metrics, link.counters, incidents, logs, self._tracer)
        stored = StoredResponses(fleet, client)
        router = Router(live, link.directory, stored, recorder)
        scheduler = Scheduler(fleet, ConcurrencyLimiter(fleet, logs.log), live)
        poison = PoisonDetector(fleet, link.quarantine, scheduler, live, recorder)
        self._response_deps = ResponseDeps(live, cors, Buffers(live), self.descriptors)
        self._handler = Handler(
            in_flight=InFlight(self.descriptors),
            admission=Admission(live),
            router=router,
            poison=poison,
            scheduler=scheduler,
            streams=Streams(live, self._features, client, metrics),
            attempt_deps=AttemptDeps(live, self._upstream, stored, recorder),
            retrier=Retrier(live, router, scheduler, poison, recorder),
            realtime=Realtime(live, router, scheduler, session),
            cors=cors,
            reporter=HopReporter(fleet),
            recorder=recorder,
        )
        fleet.subscribe(self._features.on_change)
        fleet.subscribe(self._on_change)
        fleet.subscribe_to_notices(self._on_notice)
        self._add_gauges(metrics)

    async def handle(
        self,
        own_paths: Container[str],
        answer_own: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        http: web.BaseRequest,
    ) -> web.StreamResponse:
        """`answer_own` serves the paths that are about Lifeline itself, such as /health and /metrics."""
        request, link, cors = (
            ClientRequest(http, self._routes, self._live.settings),
            self._link,
            self._handler.cors,
        )
        if request.path in own_paths or (
            request.route is OWN and await link.directory.may_be_root(request.root)
        ):
            answer = await answer_own(http.clone(rel_url=request.path.removeprefix(request.root)))
            await cors.learn_policy(http)
            cors.add_headers(http, answer.headers, from_engine=False)
            return answer
        history = History()
        response = Response(request, history, self._response_deps)
        return await self._handler.handle(
            Call(request, Target(link.fleet, link.directory), history, response)
        )

    def apply_new_settings(self) -> None:
        self._routes = RouteTable(self._live.settings.routes.allow)
        self._link.directory.rebuild()
        self._upstream.forget_all()  # They were made with the old certificates.

    async def close(self) -> None:
        self._upstream.forget_all()
        await self._features.close()
        if self._tracer is not None:
            await self._tracer.close()

    # What control may ask: see link/worker.py.

    @property
    def in_flight(self) -> int:
        return len(self._handler.in_flight.calls)

    @property
    def held(self) -> int:
        return self._handler.scheduler.held

    @property
    def queued(self) -> int:
        return len(self._handler.scheduler.queue)

    @property
    def draining(self) -> bool:
        return self._handler.in_flight.draining

    def report(self) -> Report:
        return self._handler.reporter.report(is_stopping=self.draining)

    async def drain(self, timeout: float) -> None:
        await self._handler.in_flight.drain(timeout)

    async def end_all(self) -> None:
        await self._handler.in_flight.end_all()

    def reopen(self) -> None:
        self._handler.in_flight.reopen()

    def excuse_death(self, backend: Backend) -> None:
        self._handler.poison.excuse_death(backend)

    def locate(self, request_id: str) -> tuple[str, int] | None:
        for call in self._handler.in_flight.calls:
            if call.request.id == request_id and call.history.backend:
                return call.history.backend.name, call.history.attempts
        return None

    def _add_gauges(self, metrics: Metrics) -> None:
        handler, link, files, gauge = self._handler, self._link, self.descriptors, metrics.gauge
        buffers, limiter = self._response_deps.buffers, handler.scheduler.limiter
        gauge("requests_in_flight", "Requests now in Lifeline, held ones too.", lambda: self.in_flight)
        gauge("requests_held", "Requests now waiting for a backend.", lambda: self.held)
        gauge("requests_queued", "Requests now waiting for room on one.", lambda: self.queued)
        gauge("request_body_bytes", "Bodies now in memory.", lambda: handler.admission.body_bytes)
        gauge("answer_bytes", "Answers and resume records now in memory.", lambda: buffers.total)
        gauge("connections", "Connections now open on the API's port.", lambda: len(files.api.open))
        gauge("connections_limit", "The most that the limit on open files allows.", lambda: files.max_clients)
        gauge("quarantined_requests", "Fingerprints now refused.", lambda: len(link.quarantine))
        metrics.gauges(
            "backend_concurrency_limit",
            "The most requests that a backend gets at once.",
            ("backend",),
            lambda: [((each.name,), limiter.limit(each)) for each in link.fleet.backends],
        )

    def _on_change(self, change: Change) -> None:
        if change.new is State.DEAD or change.is_planned_stop:
            self._upstream.forget(change.backend.url)

    def _on_notice(self, backend: Backend, notice: Notice) -> None:
        if notice is Notice.LEFT:
            self._upstream.forget(backend.url)
