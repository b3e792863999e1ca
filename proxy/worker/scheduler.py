"""Seats a request on a backend. It queues while they are all full, and is held while there is none."""

import asyncio
from collections.abc import Callable
from time import monotonic

from proxy.apis.errors import Code, ProxyError
from proxy.apis.failures import FailureKind
from proxy.config import Live
from proxy.link.backend import Backend
from proxy.link.fleet import Fleet
from proxy.link.per_backend import PerBackend
from proxy.policy.health import is_stalled
from proxy.policy.state import State
from proxy.worker.call import Call
from proxy.worker.giving_up import nowhere_to_go
from proxy.worker.limiter import ConcurrencyLimiter
from proxy.worker.outliers import OutlierDetector
from proxy.worker.pacer import Pacer, Slot
from proxy.worker.queue import Queue, lost_its_engine
from proxy.worker.routing.balancer import Balancer, by_conversation

PAUSE_AFTER_REFUSAL = 0.05


class Scheduler:
    def __init__(
        self, fleet: Fleet, crowding: ConcurrencyLimiter, live: Live, can_fall_back: Callable[[Call], bool]
    ) -> None:
        self.held = 0
        self.queue = Queue(live, self._seat, self._unseat)
        self.standing = OutlierDetector(on_pardon=self.queue.admit)
        self._fleet = fleet
        self._crowding = crowding
        self._live = live
        self._can_fall_back = can_fall_back
        self._balancer = Balancer()
        self._pacers = PerBackend(lambda: Pacer(live.settings.retry.concurrent_rescues))
        fleet.changed.watch(self._review_queue)

    async def pick(self, call: Call) -> tuple[Backend, Slot | None]:
        """The caller must `leave` the seat. Raises ProxyError when the request may wait no longer."""
        while True:
            if call.fallback is not None and self.prefers_fallback(call, call.fit_backends()):
                await self.hold(call)
                continue
            backend = self._seat(call)
            if backend is None and call.fit_backends():
                backend = await self._wait_for_room(call)
            elif backend is None:
                await self.hold(call)
            if backend is None:
                continue
            if not call.setbacks and not call.turned_away:
                return backend, None
            slot = None
            try:
                slot = await self._pace(call, backend)
            finally:
                if slot is None:
                    self._unseat(backend)
            if slot is not None:
                return backend, slot

    def leave(self, call: Call, backend: Backend) -> None:
        if call.intent.conversation is not None and call.place is not None:
            self._balancer.remember(call.intent.conversation, call.place)
        self._unseat(backend)

    def has_untried(self, call: Call) -> bool:
        tried = {setback.backend for setback in call.setbacks}
        return any(backend not in tried for backend in call.fit_backends())

    def prefers_fallback(self, call: Call, backends: list[Backend]) -> bool:
        """A stalled engine is a last resort, and a ready fallback model comes before it."""
        now, health = monotonic(), self._live.settings.health
        are_stalled = bool(backends) and all(is_stalled(each.evidence, now, health) for each in backends)
        return are_stalled and self._can_fall_back(call)

    async def hold(self, call: Call) -> None:
        """Waits for a change in the fleet. Raises ProxyError when the request may wait no longer."""
        time_left = self._time_left_on_hold(call)
        is_new = not (call.setbacks or call.was_held)
        if is_new and self.held >= self._live.settings.hold.max_requests:
            message = "No engine is ready, and too many requests wait for one (hold.max_requests)."
            raise ProxyError(Code.OVERLOADED, message, call.pool.expected_wait() or 1)
        was_recovering, call.was_held = call.pool.is_recovering(), True
        call.awaits_engine = True
        self.held += 1
        began = monotonic()
        try:
            await self._fleet.changed.wait(time_left)
        finally:
            self.held -= 1
        if call.queued_since is not None:
            call.queued_since += monotonic() - began
        if was_recovering:
            call.saw_recovery_at = monotonic()
        # Whichever backend is ready next deserves a try, however long the wait was.
        call.turned_away = []

    async def _wait_for_room(self, call: Call) -> Backend | None:
        """The queue and the hold each have their own deadline, and neither uses up the other's."""
        began = monotonic()
        backend = await self.queue.wait(call, self._time_left_in_queue(call))
        if call.waiting_since is not None:
            call.waiting_since += monotonic() - began
        return backend

    async def _pace(self, call: Call, backend: Backend) -> Slot | None:
        if backend in call.turned_away:
            self._time_left_on_hold(call)
            await asyncio.sleep(PAUSE_AFTER_REFUSAL)
        if backend.state is State.SUSPECT:
            await backend.await_verdict()
        slot = await self._pacers[backend].take_slot(stream=call.intent.stream)
        if backend in call.pool.available():
            return slot
        slot.release()
        return None

    def _seat(self, call: Call) -> Backend | None:
        candidates = self._with_room(call)
        if not candidates:
            return None
        backend = candidates[0] if len(candidates) == 1 else self._choose(call, candidates)
        self._crowding.enter(backend)
        return backend

    def _with_room(self, call: Call) -> list[Backend]:
        fit = call.fit_backends()
        if call.setbacks:
            busy = {each.backend for each in call.setbacks if each.failure.kind is FailureKind.BUSY}
            fit = [backend for backend in fit if backend not in busy] or fit
        if call.is_preflight or not call.route.queues:
            return fit
        free = self._crowding.with_room(fit)
        # An engine that fails its work always has room. It is better to wait for one that does not.
        if 0 < len(free) < len(fit) and self._all_fail(call, free) and not self._all_fail(call, fit):
            return []
        return free

    def _all_fail(self, call: Call, backends: list[Backend]) -> bool:
        failed = [each.backend for each in call.setbacks if each.backend.deaths == each.deaths_before]
        now = monotonic()
        return all(failed.count(each) > 1 or self.standing.is_shunned(each, now) for each in backends)

    def _unseat(self, backend: Backend) -> None:
        self._crowding.leave(backend)
        if not self.queue.is_empty:
            self.queue.admit(lambda: self._crowding.has_room(backend))

    def _review_queue(self) -> None:
        self.queue.admit()
        self.queue.release_stranded()

    def _choose(self, call: Call, candidates: list[Backend]) -> Backend:
        now = monotonic()
        if call.setbacks or call.turned_away or now < self.standing.all_pardoned_at:
            candidates = self._least_doubted(call, candidates, now)
        loads = self._crowding.loads(candidates)
        routing, conversation = self._live.settings.routing, call.intent.conversation
        if routing.policy != "conversation" or conversation is None:
            return self._balancer.by_turns(loads, routing, now)
        place = call.place or self._balancer.recall(conversation)
        backend, call.place = by_conversation(conversation, place, loads, routing, now)
        return backend

    def _least_doubted(self, call: Call, candidates: list[Backend], now: float) -> list[Backend]:
        failed = [setback.backend for setback in call.setbacks] + call.turned_away
        doubts = {each: (failed.count(each), self.standing.is_shunned(each, now)) for each in candidates}
        fewest = min(doubts.values())
        return [each for each in candidates if doubts[each] == fewest]

    def _time_left_in_queue(self, call: Call) -> float:
        settings = self._live.settings
        patience, setting = settings.admission.queue_timeout, "admission.queue_timeout"
        if lost_its_engine(call):
            patience, setting = settings.hold.timeout, "hold.timeout"
        call.queued_since = call.queued_since or monotonic()
        time_left = call.queued_since + patience - monotonic()
        if time_left <= 0:
            message = f"The engines had no room for {patience:g} s ({setting}). Retry shortly."
            raise ProxyError(Code.OVERLOADED, message, 1)
        return time_left

    def _time_left_on_hold(self, call: Call) -> float:
        pool, settings, now = call.pool, self._live.settings, monotonic()
        if refusal := pool.refusal():
            raise refusal
        if call.waiting_since is None:
            call.waiting_since = now
        deadline = call.waiting_since + settings.hold.timeout
        if not pool.is_recovering():
            # Time spent waiting for a restart does not use up the grace.
            deadline = max(call.waiting_since, min(call.saw_recovery_at, deadline)) + settings.hold.grace
        if self._can_fall_back(call):
            deadline = min(deadline, call.waiting_since + settings.routing.fallback_after)
        if deadline <= now or pool.has_failed() or not call.may_wait:
            raise nowhere_to_go(call)
        return deadline - now
