"""One backend's turn in a restart: check that it can be spared, drain it, and see its new engine serve."""

import asyncio
from typing import Protocol

from proxy.control.admin.crew import Crew, counted, is_leaving
from proxy.control.admin.shapes import RestartOrder, RestartStep
from proxy.control.supervise.drivers.base import DriverError
from proxy.engine.client import EngineClient, NoReplyError
from proxy.link.backend import Backend, Change, Drain
from proxy.policy.state import UP, State

STAYERS_PATIENCE = 120.0  # For the requests that cannot move, after the others have.
HOLD_SHARE = 0.8  # Of the time that held requests can spare.
SEATING = 0.05  # A request that was just given this backend holds no lease yet.
LOOK_EVERY = 0.25
CAUSE_TIMEOUT = 3.0
MODELS_TIMEOUT = 2.0
POLL, POLL_TIMEOUT = 0.05, 2.0


class StoppedError(Exception):
    """The restart goes no further. The message is for the operator."""


class NewSettings(Protocol):
    """Each call stops a backend's engine at once, and gives the backend that takes its place."""

    def apply(self, backend: Backend) -> Backend:
        """To the settings that are now in force."""

    def roll_back(self, backend: Backend) -> Backend | None:
        """To the settings that served last. None, and nothing stops, if there are none."""


class Replacement:
    def __init__(
        self,
        crew: Crew,
        client: EngineClient,
        backend: Backend,
        step: RestartStep,
        new_settings: NewSettings | None,
    ) -> None:
        self.backend = backend
        self._crew = crew
        self._client = client
        self._step = step
        self._new_settings = new_settings
        self._ending: Change | None = None

    async def check(self, order: RestartOrder) -> None:
        """Raises StoppedError or RefusalError if a new engine could not be started."""
        if self._new_settings:
            return  # The reload has checked them.
        driver = self._crew.driven(self.backend).driver
        if self.backend.state in UP and not order.force:
            try:
                await driver.check()
            except DriverError as error:
                raise StoppedError(
                    f"it was left running, since a new engine would not start: {error}"
                ) from None

    async def await_others(self) -> None:
        """Raises StoppedError if its models would be left with none of their several replicas."""
        crew, backend = self._crew, self.backend

        def may_go() -> bool:
            children = (other for other in crew.fleet.backends if other.supervised and other is not backend)
            others = (*children, *crew.absent_peers(backend))
            return backend.state not in UP or not any(other.is_recovering for other in others)

        await crew.fleet.changed.until(may_go, crew.live.settings.health.startup_timeout)
        if peers := crew.absent_peers(backend):
            peer = peers[0]
            state = "drained" if Drain.OPERATOR in peer.drains else peer.shown_state
            raise StoppedError(
                f"it was left running, since it is the only replica that serves and {peer.name} is {state}. "
                f"Put {peer.name} back in service, or give --force."
            )

    async def drain(self, order: RestartOrder, start_time: float | None) -> None:
        """Raises StoppedError if to go on would lose requests."""
        backend = self.backend
        move_after, give_up_after = self._deadlines(order, start_time)
        self._crew.fleet.drain(backend, Drain.RESTART, move_after)
        await asyncio.sleep(SEATING)
        await backend.changed.until(lambda: not backend.leases, give_up_after)
        if backend.leases and not order.force:
            raise StoppedError(
                f"{counted(len(backend.leases), 'request')} on it could neither finish nor move within "
                f"{give_up_after:.0f}s, so it was left running. Try later, or give --force."
            )

    async def replace(self) -> None:
        """Raises StoppedError or RefusalError unless the new engine serves."""
        if self._new_settings is None:
            supervisor = self._crew.driven(self.backend)
            supervisor.order_restart("an operator asked for a restart", self._until_gone)
            await self._await_start()
            return
        successor = self._new_settings.apply(self.backend)
        try:
            await self._await_start_of(successor)
        except StoppedError as failure:
            if (restored := self._new_settings.roll_back(successor)) is None:
                raise
            if self._step.state == "starting":
                self._step.detail = "going back to the last command that served"
            try:
                await self._await_start_of(restored)
            except StoppedError as error:
                raise StoppedError(f"{failure} Lifeline went back to the last command, but {error}") from None
            raise StoppedError(
                f"{failure} {restored.name} is back on the last command that served."
            ) from None

    def end(self) -> None:
        self._crew.fleet.undrain(self.backend, Drain.RESTART)

    async def _await_start_of(self, backend: Backend) -> None:
        self.backend, self._ending, self._step.backend = backend, None, backend.name
        # Requests stay held through a failed start, even while restarts are paused.
        backend.is_awaited = True
        try:
            await self._await_start()
        finally:
            backend.is_awaited = False
        # Until its models are known it counts as a replica of every model, and would mislead the next turn.
        directory = self._crew.directory
        await self._crew.fleet.changed.until(lambda: directory.models_of(backend), MODELS_TIMEOUT)

    async def _await_start(self) -> None:
        fleet, backend = self._crew.fleet, self.backend
        elders, supervisor = fleet.backends, self._crew.supervisor_of(backend)
        assert supervisor is not None
        fleet.subscribe(self._on_change)
        try:
            # The driver's timeouts and health.startup_timeout bound this wait.
            while not (self._ending or supervisor.trouble):
                if is_leaving(backend):
                    backend = await self._follow_successor(elders)
                await backend.changed.wait(LOOK_EVERY)
        finally:
            fleet.unsubscribe(self._on_change)
        if supervisor.trouble:
            raise StoppedError(f"{supervisor.trouble}.")
        if self._ending and self._ending.new is State.DEAD:
            await backend.changed.until(lambda: backend.state is not State.DEAD, CAUSE_TIMEOUT)
            found = backend.diagnosis
            why = found.title if found and found.cause != "unknown" else self._ending.reason
            raise StoppedError(
                f"the new engine did not start: {why}. See `lifeline incidents {backend.incident}`."
            )

    def _on_change(self, change: Change) -> None:
        is_ending = change.new in UP or change.new is State.DEAD
        if change.backend is self.backend and self._ending is None and is_ending:
            self._ending = change
            self.end()

    async def _follow_successor(self, elders: list[Backend]) -> Backend:
        """The replacement of an evicted pod joins as another backend."""
        fleet, patience = self._crew.fleet, self._crew.live.settings.health.startup_timeout

        def find() -> Backend | None:
            return next((b for b in fleet.backends if b not in elders and b.url and not is_leaving(b)), None)

        if self.backend.supervised:
            raise StoppedError("newer settings have removed or replaced it.")
        if self.backend.is_missed:
            await fleet.changed.until(find, patience)
        if not self.backend.is_missed or (successor := find()) is None:
            raise StoppedError("it has left the fleet, and nothing has taken its place.")
        self.backend = successor
        if successor.state in UP:
            self._on_change(Change(successor, State.STARTING, successor.state, successor.reason, None))
        return successor

    def _deadlines(self, order: RestartOrder, start_time: float | None) -> tuple[float, float]:
        settings = self._crew.live.settings
        move_after = settings.routing.drain_timeout if order.timeout is None else order.timeout
        if order.force:
            return move_after, move_after
        if not self._crew.stands_alone(self.backend):
            return move_after, move_after + STAYERS_PATIENCE
        # New requests are held from the drain until the new engine serves.
        spare = HOLD_SHARE * (settings.hold.timeout - (start_time or 0))
        if spare <= 0:
            start = f"a start takes about {start_time:.0f}s, and " if start_time else ""
            raise StoppedError(
                f"no other backend is ready for its models, {start}requests wait only "
                f"{settings.hold.timeout:g}s (hold.timeout). Raise that and reload, or give --force."
            )
        return min(move_after, spare / 2), min(move_after + STAYERS_PATIENCE, spare)

    async def _until_gone(self) -> None:
        while True:
            try:
                if (await self._client.ask(self.backend, "/health", POLL_TIMEOUT)).status >= 500:
                    return
            except NoReplyError as error:
                if not (error.local or error.timed_out):
                    return
            await asyncio.sleep(POLL)
