"""The backends of the moment, and the tasks that watch, follow and restart each one's engine."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from structlog.typing import FilteringBoundLogger

from proxy.apis.failures import Failure, FailureKind
from proxy.config import BackendSettings, DriverSettings, Live, LogSourceSettings
from proxy.control.fleet.monitor import Monitor
from proxy.control.supervise.docker_api import DockerApi
from proxy.control.supervise.drivers.base import Driver, DriverError
from proxy.control.supervise.drivers.command import CommandDriver
from proxy.control.supervise.drivers.docker import DockerDriver
from proxy.control.supervise.drivers.process import ProcessDriver
from proxy.control.supervise.drivers.webhook import WebhookDriver
from proxy.control.supervise.output import EngineOutput, OnLine
from proxy.control.supervise.permits import KillPermits
from proxy.control.supervise.sources.base import Source, keep_following
from proxy.control.supervise.sources.command import CommandSource
from proxy.control.supervise.sources.docker import DockerSource
from proxy.control.supervise.sources.file import FileSource
from proxy.control.supervise.supervisor import Supervisor
from proxy.control.supervise.triton import TritonCache
from proxy.control.supervise.witness import Witness
from proxy.diagnose.store import default_state_dir
from proxy.engine.client import EngineClient
from proxy.engine.command_line import CommandLine
from proxy.link.backend import Backend, Drain
from proxy.link.fleet import Fleet
from proxy.policy.state import State
from proxy.runtime.isolation import contained, keep_running
from proxy.runtime.logs import Logs


class StartupError(Exception):
    """Lifeline cannot begin. The message is for the user."""


@dataclass(eq=False)
class Member:
    backend: Backend
    settings: BackendSettings
    log: FilteringBoundLogger
    replica: int  # What `{replica}` stands for in its command.
    supervisor: Supervisor | None = None
    source: Source | None = None
    # The engines whose GPUs and ports must be free before this one starts.
    successor_of: list["Member"] = field(default_factory=list)
    last_served: "Member | None" = None  # The predecessor to go back to, if this one never serves.
    given_key: str | None = None  # By Lifeline's settings.
    command_key: str | None = None  # As of the engine's start, which is when vLLM reads its file.
    is_launched: bool = False
    has_left: asyncio.Event = field(default_factory=asyncio.Event)


class Roster:
    def __init__(self, live: Live, fleet: Fleet, client: EngineClient, logs: Logs, witness: Witness) -> None:
        self.members: dict[Backend, Member] = {}
        self.permits = KillPermits(fleet, live.settings.restart.max_concurrent)  # For those who join next.
        self._live = live
        self._fleet = fleet
        self._client = client
        self._logs = logs
        self._witness = witness
        self._tasks: asyncio.TaskGroup | None = None

    @property
    def supervisors(self) -> list[Supervisor]:
        """One for each backend that has a driver."""
        return [member.supervisor for member in self.members.values() if member.supervisor]

    def join(
        self,
        name: str,
        engine: BackendSettings,
        *,
        replica: int = 0,
        driver: Callable[[Backend], Driver] | None = None,
        source: Callable[[OnLine], Source] | None = None,
    ) -> Member:
        """`driver` and `source` stand in for those that the settings would give."""
        self._free_name(name)
        backend = self._fleet.add(name, engine.url or "", supervised=bool(engine.command))
        member = self.members[backend] = Member(backend, engine, self._logs.log.bind(backend=name), replica)
        if engine.command:
            self._learn_key(member, CommandLine(engine.command, engine.env, engine.cwd))
        self.configure(member, engine)
        if made := driver(backend) if driver else self._driver(member):
            restart = self._live.settings.restart
            member.supervisor = Supervisor(
                backend, self._fleet, made, self.permits, self._witness, restart, member.log
            )
        if source is None and engine.log_source:
            source = partial(self._source, engine.log_source)
        if source is not None:
            member.source = source(EngineOutput(backend, self._witness).take)
        if self._tasks is not None:
            self._tasks.create_task(self._keep(member))
        return member

    def configure(self, member: Member, engine: BackendSettings) -> None:
        """Applies what can change under a running engine."""
        backend, member.settings = member.backend, engine
        member.given_key, backend.tls = self._given_key(engine), self._live.credentials.backend_tls
        backend.probe_key = member.given_key or member.command_key
        backend.weight = engine.weight
        backend.max_concurrent = engine.max_concurrent or self._live.settings.admission.max_concurrent
        backend.expected_models = tuple(engine.models)
        if member.given_key:
            self._logs.keep_secret(member.given_key)

    def dismiss(self, member: Member, move_after: float) -> None:
        """It leaves once its last request has ended or moved. An engine that Lifeline started is stopped."""
        self._fleet.drain(member.backend, Drain.LEAVING, move_after)
        member.backend.changed.fire()

    def dismiss_at_once(self, member: Member, reason: str) -> None:
        """Its remaining requests are cut, and resumed if they can be."""
        self.dismiss(member, 0)
        for lease in list(member.backend.leases):
            lease.request.evict(Failure(FailureKind.DRAINED, reason))

    async def launch(self) -> None:
        for member in self.members.values():
            try:
                await self._launch(member)
            except DriverError as error:
                raise StartupError(f"cannot start {member.backend.name}: {error}") from None

    async def run(self) -> None:
        """Until cancelled."""
        async with asyncio.TaskGroup() as self._tasks:
            for member in self.members.values():
                self._tasks.create_task(self._keep(member))
            try:
                await asyncio.Future()
            finally:
                self._tasks = None

    def announce_stop(self) -> None:
        for backend in self.members:
            # One that was never started has no address.
            if backend.supervised and backend.url and backend.state is not State.DRAINING:
                backend.move(State.DRAINING, "Lifeline is stopping")

    async def stop(self, patience: float) -> None:
        await asyncio.gather(*(supervisor.driver.close(patience) for supervisor in self.supervisors))

    async def _keep(self, member: Member) -> None:
        backend = member.backend
        while member.successor_of:
            await member.successor_of.pop().has_left.wait()
        if Drain.LEAVING not in backend.drains:
            await keep_running(partial(self._attend, member))
        backend.move(State.DRAINING, "it is leaving the fleet")
        if member.supervisor:
            with contained():
                await member.supervisor.close()
            if member.supervisor.driver.pid:  # After a bug. Its successor needs its GPUs.
                await keep_running(member.supervisor.close)
        del self.members[backend]
        self._fleet.remove(backend)
        member.has_left.set()

    async def _launch(self, member: Member) -> None:
        if member.supervisor and not member.is_launched:
            await member.supervisor.launch()
        member.is_launched = True

    async def _attend(self, member: Member) -> None:
        backend, launch_errors = member.backend, []
        try:
            await self._launch(member)
        except DriverError as error:
            launch_errors.append(error)
        monitor = Monitor(backend, self._fleet, self._client, self._live.settings.health, self._logs.log)
        jobs: list[Callable[[], Awaitable[None]]] = [monitor.run]
        if supervisor := member.supervisor:  # Only its first run is told of the failed launch.
            jobs.append(lambda: supervisor.run(launch_errors.pop() if launch_errors else None))
        if member.source:
            jobs.append(partial(keep_following, member.source, member.log))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(keep_running(job)) for job in jobs]
            # The monitor goes on meanwhile, so a request that hangs here still ends.
            await backend.changed.until(lambda: Drain.LEAVING in backend.drains and not backend.leases, None)
            for task in tasks:
                task.cancel()

    def _free_name(self, name: str) -> None:
        """A backend may still be finishing its requests when its successor joins."""
        if old := self._fleet.find(name):
            self._free_name(f"{name}.old")
            old.name = f"{name}.old"

    def _given_key(self, engine: BackendSettings) -> str | None:
        shared = self._live.settings.health.api_key
        return self._live.credentials.key_of(engine) or (shared.get_secret_value() if shared else None)

    def _learn_key(self, member: Member, command: CommandLine) -> None:
        for key in command.api_keys(os.environ):
            self._logs.keep_secret(key)
        member.command_key = command.api_key(os.environ)
        member.backend.probe_key = member.given_key or member.command_key

    def _driver(self, member: Member) -> Driver | None:
        backend, engine, settings = member.backend, member.settings, self._live.settings
        if engine.driver:
            return self._remote_driver(engine.driver, member.log)
        if not engine.command:
            return None
        output = EngineOutput(backend, self._witness, partial(self._logs.show_engine_output, backend.name))
        cache = TritonCache(settings.state_dir or default_state_dir(os.environ), backend.name)
        on_launch = partial(self._learn_key, member)
        return ProcessDriver(
            backend,
            self._fleet,
            engine,
            member.replica,
            settings.restart,
            output,
            cache,
            on_launch,
            member.log,
        )

    def _remote_driver(self, driver: DriverSettings, log: FilteringBoundLogger) -> Driver:
        settings = self._live.settings
        if driver.command:
            return CommandDriver(driver.command, driver.timeout)
        if driver.docker:
            api = DockerApi(settings.docker.socket)
            return DockerDriver(api, driver.docker, settings.restart.stop_timeout, driver.timeout, log)
        return WebhookDriver(driver)

    def _source(self, source: LogSourceSettings, on_line: OnLine) -> Source:
        if source.command:
            return CommandSource(source.command, on_line)
        if source.docker:
            return DockerSource(DockerApi(self._live.settings.docker.socket), source.docker, on_line)
        assert source.file is not None
        return FileSource(source.file, on_line)
