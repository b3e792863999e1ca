"""Sees one engine through each death: has it recorded, waits its turn, backs off and orders the restart."""

import asyncio
import random
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from structlog.typing import FilteringBoundLogger

from proxy.config import RestartSettings
from proxy.control.supervise.clearance import LEFT_TO_SIDECAR, Clearance
from proxy.control.supervise.drivers.base import Driver, DriverError, HopelessError, Order
from proxy.control.supervise.permits import KillPermits
from proxy.control.supervise.start_clock import StartClock
from proxy.control.supervise.track_record import TrackRecord
from proxy.control.supervise.witness import Witness
from proxy.link.backend import Backend, Change
from proxy.link.fleet import Fleet
from proxy.policy.evidence import NEVER
from proxy.policy.restart import Plan, retry_delay
from proxy.policy.state import DOWN, State

# After this many failed calls in a row, a restart is no longer a reason to hold requests.
CALLS_WORTH_WAITING_FOR = 3
REFUTED_WITHIN = 2.0
OPERATOR = "operator"  # The cause in an order that no death led to.
_NOT_REPLACED = "the driver took the order, but the old engine still answered after driver.timeout"

UntilGone = Callable[[], Coroutine[Any, Any, None]]


class Supervisor:
    def __init__(
        self,
        backend: Backend,
        fleet: Fleet,
        driver: Driver,
        permits: KillPermits,
        witness: Witness,
        settings: RestartSettings,
        log: FilteringBoundLogger,
    ) -> None:
        self.backend = backend
        self.driver = driver
        self.is_running = False
        self.record = TrackRecord(backend, settings)
        self.clock = StartClock(backend)
        self.trouble: str | None = None  # Why the driver did not carry out its latest order.
        self._permits = permits
        self._witness = witness
        self._settings = settings
        self._log = log
        self._clearance = Clearance(backend, driver, permits, settings)
        self._until_gone: UntilGone | None = None
        self._fleet = fleet
        backend.driven = settings.mode == "auto"
        self._returned_at = NEVER
        fleet.subscribe(self._on_change)

    async def launch(self) -> None:
        """Raises DriverError, so that at the first start a wrong command is reported at once."""
        await self.driver.launch()
        if self.backend.supervised:
            self.clock.begin()

    async def run(self, launch_error: DriverError | None = None) -> None:
        """Keeps the launched engine running, until cancelled. A launch that failed is tried again."""
        self.is_running = True
        if launch_error is not None:
            await self._launch_again(launch_error)
        while True:
            self._clearance.has_exited = False
            async with asyncio.TaskGroup() as group:
                watch = group.create_task(self._report_exit())
                order = await self._await_order()
                watch.cancel()
            if self._stands(order):
                await self._replace(order)

    async def close(self) -> None:
        """The backend is leaving the fleet."""
        self.is_running = False
        self._fleet.unsubscribe(self._on_change)
        await self.driver.close(self._settings.stop_timeout)

    def order_restart(self, reason: str, until_gone: UntilGone | None = None) -> None:
        """An operator's order, which overrides a pause, a drain, `restart.mode` and any back-off.

        `until_gone` returns once the old engine has stopped answering.
        """
        self._clearance.is_ordered, self.trouble, self.backend.spared_until = True, None, NEVER
        if self.backend.state not in DOWN:
            self._until_gone, self.backend.may_return = until_gone, False
            self.backend.move(State.RESTARTING, reason)
        self.reconsider()

    def reconsider(self) -> None:
        """Call it after a change to `backend.restarts_paused`."""
        self.backend.changed.fire()
        self._permits.changed.fire()

    async def _report_exit(self) -> None:
        backend = self.backend
        ending = await self.driver.watch()
        self._clearance.has_exited = True
        if ending.code is not None:
            self._witness.saw_exit(backend, ending.code)
        # If the driver refutes a return, something else answers there. Believing it again would loop.
        backend.may_return &= not backend.supervised and monotonic() - self._returned_at > REFUTED_WITHIN
        if backend.state not in DOWN:
            backend.move(State.DEAD, ending.reason)
        self._permits.changed.fire()

    async def _await_order(self) -> Order:
        """Returns when a dead engine may be restarted, or has come back and made the order stale."""
        backend, driver = self.backend, self.driver
        await backend.changed.until(lambda: backend.state in DOWN, None)
        incarnation, reason = driver.incarnation, backend.reason
        if backend.state is State.RESTARTING:
            return Order(backend.name, incarnation, reason, OPERATOR)
        await self._witness.before_kill(backend, driver.pid)
        cause = backend.diagnosis.cause if backend.diagnosis else "unknown"
        order = Order(backend.name, incarnation, reason, cause)
        await self._await_turn(order)
        return order

    async def _await_turn(self, order: Order) -> None:
        backend, clearance = self.backend, self._clearance
        if not self._stands(order) or clearance.obtain():
            return
        if (obstacle := clearance.obstacle()) == LEFT_TO_SIDECAR:
            self._witness.note(backend, obstacle)
        else:
            self._tell(obstacle, order)
        self._look_for_return(not (backend.supervised and clearance.has_exited))
        while self._stands(order):
            spared_for = backend.spared_until - monotonic()
            if clearance.obtain():
                break
            await self._permits.changed.wait(spared_for if spared_for > 0 else None)
        self._look_for_return(not backend.supervised)

    def _stands(self, order: Order) -> bool:
        return order.incarnation == self.driver.incarnation

    async def _replace(self, order: Order) -> None:
        backend = self.backend
        diagnosis, was_blind = backend.diagnosis, backend.evidence.must_generate
        if backend.state is State.DEAD:
            self.trouble = None
            for change in self.record.note_death(order.cause, diagnosis):
                self._tell(change, order)
            await self._back_off(order, self.record.explain_failure(order.reason, diagnosis))
        else:
            self.record.note_planned_end()
            self.clock.expect_start_in(0)
        await self._carry_out(order, was_blind=was_blind)

    async def _launch_again(self, error: DriverError) -> None:
        backend = self.backend
        order = Order(backend.name, self.driver.incarnation, str(error), "unknown")
        if isinstance(error, HopelessError):
            await self._after_hopeless_call(order, error)
        else:
            backend.move(State.RESTARTING, f"it did not start: {error}")
            await self._after_failed_call(order, error, 1)
        await self._carry_out(order, was_blind=False)

    async def _carry_out(self, order: Order, *, was_blind: bool) -> None:
        failed_calls = 0
        while await self._stands_after_pause(order):
            # An old engine that answers now is about to be killed, and must get no request.
            self._look_for_return(False)
            try:
                restarted = await self._call_driver(order)
            except HopelessError as error:
                await self._after_hopeless_call(order, error)
            except DriverError as error:
                failed_calls += 1
                await self._after_failed_call(order, error, failed_calls)
            else:
                self._begin_start(restarted, was_blind)

    async def _stands_after_pause(self, order: Order) -> bool:
        backend = self.backend
        await backend.changed.until(
            lambda: self._clearance.is_ordered or not backend.restarts_paused or not self._stands(order), None
        )
        return self._stands(order)

    async def _call_driver(self, order: Order) -> bool:
        """A healthy engine that a driver has yet to stop would pass for its own replacement."""
        self.trouble = None
        if self._until_gone is None or not self.driver.lingers:
            return await self.driver.restart(order)
        gone = asyncio.create_task(self._until_gone())
        try:
            restarted = await self.driver.restart(order)
            if restarted and not (await asyncio.wait([gone], timeout=self.driver.lingers))[0]:
                self._drop_order(_NOT_REPLACED)
            return restarted
        finally:
            gone.cancel()

    def _drop_order(self, trouble: str) -> None:
        self._clearance.is_ordered, self.trouble = False, trouble
        self.backend.changed.fire()

    async def _back_off(self, order: Order, if_failed: str, *, hopeless: bool = False) -> None:
        backend = self.backend
        plan = Plan(0) if self._clearance.is_ordered else self.record.plan(hopeless=hopeless)
        start_at = monotonic() + plan.delay
        self.clock.expect_start_in(plan.delay)
        if not plan.failed:
            backend.move(State.RESTARTING, f"next start in {plan.delay:.1f}s")
        elif backend.state is not State.FAILED:
            backend.move(State.FAILED, f"{if_failed}. Next try in {plan.delay:.0f}s")
        await self.driver.clear(order)
        await self._wait(order, start_at - monotonic())

    async def _after_hopeless_call(self, order: Order, error: HopelessError) -> None:
        self._drop_order(f"it cannot start: {error}")
        await self._back_off(order, f"it cannot start: {error}", hopeless=True)

    async def _after_failed_call(self, order: Order, error: DriverError, failed_calls: int) -> None:
        backend = self.backend
        self._drop_order(f"the {self.driver.name} driver failed: {error}")
        delay = retry_delay(failed_calls, self._settings, random.random())
        self._log.error(
            "restart failed", driver=self.driver.name, reason=str(error), retry_in=round(delay, 1)
        )
        if failed_calls <= CALLS_WORTH_WAITING_FOR:
            self._witness.note(backend, f"the {self.driver.name} driver failed: {error}")
        elif not backend.supervised:
            backend.driven = False
        backend.condemned = False
        self._permits.release(backend)
        self._look_for_return(not backend.supervised)
        await self._wait(order, delay)
        if not backend.supervised:  # A child is gone by now, so there is nothing left to kill.
            await self._await_turn(order)

    def _begin_start(self, restarted: bool, was_blind: bool) -> None:
        backend = self.backend
        self.clock.begin()
        self._look_for_return(not backend.supervised)
        if not restarted:
            backend.move(State.STARTING, "something else has restarted the engine")
        else:
            backend.move(State.STARTING, f"the {self.driver.name} driver restarted the engine")
        self._returned_at = NEVER
        if restarted and self.driver.lingers:
            backend.evidence.lingers_until = monotonic() + self.driver.lingers
            backend.evidence.must_generate = was_blind

    async def _wait(self, order: Order, seconds: float) -> None:
        await self.backend.changed.until(
            lambda: self._clearance.is_ordered or not self._stands(order), seconds
        )

    def _look_for_return(self, wanted: bool) -> None:
        self.backend.may_return = wanted
        self.backend.changed.fire()

    def _tell(self, event: str, order: Order) -> None:
        self._log.warning(event, driver=self.driver.name, cause=order.cause, reason=order.reason)
        self._witness.note(self.backend, event)

    def _on_change(self, change: Change) -> None:
        if change.backend is not self.backend:
            return
        if change.old in DOWN and change.new in (State.READY, State.STARTING):
            self.driver.renew()
            self._returned_at = monotonic()
            self._clearance.is_ordered, self._until_gone = False, None
            self.backend.driven = self._settings.mode == "auto"
        if change.new is State.READY and change.old in (State.STARTING, State.DEAD):
            self.record.note_serving()
            self.clock.stop(is_measure=change.old is State.STARTING)
