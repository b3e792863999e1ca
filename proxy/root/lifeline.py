"""Builds Lifeline from its settings, and runs it from the first listener to the last engine's exit."""

import asyncio
import os
import signal
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import aiohttp

from proxy import __version__
from proxy.config import Live
from proxy.control.control import Control
from proxy.control.endpoints import PATHS
from proxy.control.fleet.backend import ManagedFleet
from proxy.control.fleet.replicas import StartupError
from proxy.control.incidents.recorder import IncidentRecorder
from proxy.control.reloading import SettingsSource
from proxy.engine.client import EngineClient
from proxy.link.link import Link
from proxy.runtime.heap import trim_while_idle
from proxy.runtime.isolation import keep_running
from proxy.runtime.listener import Listener, ListenError
from proxy.runtime.logs import Logs
from proxy.runtime.metrics import Metrics
from proxy.worker.worker import Worker


class Lifeline:
    def __init__(
        self, live: Live, source: SettingsSource, logs: Logs, session: aiohttp.ClientSession
    ) -> None:
        self._live = live
        self._log = logs.log
        metrics, fleet = Metrics(), ManagedFleet()
        self.link = link = Link(live, fleet, EngineClient(session), metrics)
        incidents = IncidentRecorder(live.settings, fleet, logs, session)
        self._worker = worker = Worker(live, link, incidents, session, metrics, logs)
        self.control = control = Control(live, source, logs, session, metrics, fleet, incidents, link, worker)

        metrics.total("log_lines_dropped", "Log lines lost to a stalled reader.", lambda: logs.sink.dropped)
        metrics.total("internal_errors", "Exceptions in Lifeline's own code.", lambda: logs.internal_errors)
        logger = logs.library_logger()
        files = worker.descriptors
        self.main = Listener(
            partial(worker.handle, PATHS, control.endpoints.handle),
            logger,
            live,
            lambda: live.credentials.tls,
            files,
            files.api,
        )
        self.admin = Listener(
            control.admin_application, logger, live, lambda: live.credentials.admin_tls, files, files.admin
        )
        self._stop, self._force_stop = asyncio.Event(), asyncio.Event()
        self._has_terminal = os.isatty(2)

    async def run(self, on_listening: Callable[["Lifeline"], None]) -> None:
        control, loop = self.control, asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._on_stop_signal)
        loop.add_signal_handler(signal.SIGHUP, self._on_hang_up)
        async with AsyncExitStack() as cleanup:
            await cleanup.enter_async_context(control.opened())
            cleanup.push_async_callback(self.admin.close)
            cleanup.push_async_callback(self._stop_engines)
            cleanup.push_async_callback(self._worker.close)
            cleanup.push_async_callback(self.main.close)
            await control.add_first_backends()
            await self._listen()
            cleanup.enter_context(control.advertised(self.main.url, self.admin.url))
            await control.replicas.launch()
            on_listening(self)
            async with asyncio.TaskGroup() as group:
                trim = partial(trim_while_idle, lambda: not self._worker.in_flight)
                tasks = [group.create_task(keep_running(job)) for job in (control.run, trim)]
                await self._stop.wait()
                await self._drain()
                for task in tasks:
                    task.cancel()

    async def _listen(self) -> None:
        settings = self._live.settings
        try:
            await self.main.open(settings.host, settings.port)
            try:
                await self.admin.open(settings.admin_host, settings.admin_port)
            except ListenError as error:
                if not error.port_is_taken or "admin_port" in settings.model_fields_set:
                    raise
                await self.admin.open(settings.admin_host, 0)
                self._log.warning(f"admin port {settings.admin_port} is taken; using {self.admin.port}")
        except ListenError as error:
            raise StartupError(str(error)) from None
        self._log.info("listening", url=self.main.url, admin_url=self.admin.url, version=__version__)
        if any(backend.supervised for backend in self.link.fleet.backends) and (
            "KUBERNETES_SERVICE_HOST" in os.environ
        ):
            self._log.warning(
                "point the liveness probe at /livez: /health fails while Lifeline restarts an engine"
            )

    async def _drain(self) -> None:
        self._log.info("draining; signal again to stop at once", in_flight=self._worker.in_flight)
        await self._unless_forced(self._worker.drain(self._live.settings.shutdown.drain_timeout))
        await self._worker.end_all()

    async def _stop_engines(self) -> None:
        replicas = self.control.replicas
        await self._unless_forced(replicas.stop(self._live.settings.restart.stop_timeout))
        await replicas.stop(0)

    async def _unless_forced(self, step: Coroutine[Any, Any, None]) -> None:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(step), group.create_task(self._force_stop.wait())]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()

    def _on_stop_signal(self) -> None:
        (self._force_stop if self._stop.is_set() else self._stop).set()

    def _on_hang_up(self) -> None:
        """A closed terminal sends the same signal, and must not leave engines running unseen."""
        if self._has_terminal and not os.isatty(2):
            self._stop.set()
        else:
            self.control.reloader.ask()
