"""Keeps the roster equal to the pods that `kubernetes.selector` finds."""

import asyncio
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

from proxy.control.fleet.roster import Member
from proxy.control.kube.api import Api
from proxy.control.kube.engine import PodEngine
from proxy.control.kube.events import Events, PodName
from proxy.control.kube.eviction import EvictionDriver, Outcome
from proxy.control.kube.objects import Pod
from proxy.control.kube.pods import EnginePod, UnfitPodError, read_pod
from proxy.control.parts import Parts
from proxy.link.backend import Backend, Change, Drain
from proxy.policy.state import DOWN, State
from proxy.runtime.isolation import keep_running
from proxy.runtime.notifier import Notifier

REVIEW_EVERY = 0.5


@dataclass(eq=False, slots=True)
class _Seat:
    member: Member = field(init=False)
    engine: PodEngine = field(init=False)
    driver: EvictionDriver | None = None
    is_listed: bool = True


class Discovery:
    def __init__(self, parts: Parts, api: Api, events: Events, own_pod: str) -> None:
        self.evictions: dict[str, int] = {outcome.value: 0 for outcome in Outcome}
        self._parts = parts
        self._api = api
        self._events = events
        self._own_pod = own_pod
        self._listed: dict[str, _Seat] = {}  # By the pod's uid.
        self._seats: dict[Backend, _Seat] = {}  # Also those that are no longer listed, until they have left.
        self._unfit: set[str] = set()
        self._newcomers: list[_Seat] = []
        self._arrival = Notifier()
        self._found_any: bool | None = None
        parts.fleet.subscribe(self._on_change)

    async def run(self) -> None:
        """Until cancelled."""
        async with asyncio.TaskGroup() as group:
            while True:
                await self._arrival.until(lambda: self._newcomers, REVIEW_EVERY)
                while self._newcomers:
                    group.create_task(keep_running(self._newcomers.pop().engine.run))
                # Time alone ends a driver's objection.
                if any(seat.driver and backend.state in DOWN for backend, seat in self._seats.items()):
                    self._parts.fleet.changed.fire()

    def apply_new_settings(self) -> None:
        for seat in self._seats.values():
            expected = seat.member.backend.expected_models
            self._parts.roster.configure(seat.member, seat.member.settings)
            seat.member.backend.expected_models = expected

    def saw_all(self, pods: list[Pod]) -> None:
        uids = {pod.metadata.uid for pod in pods}
        self._unfit &= uids
        for uid in self._listed.keys() - uids:
            self._unlist(uid)
        for pod in pods:
            self.saw(pod)
        if not pods and self._found_any is not False:
            selector = self._parts.live.settings.kubernetes.selector
            self._parts.logs.log.warning("no pod matches", selector=selector, namespace=self._api.namespace)
        self._found_any = bool(pods)

    def saw(self, pod: Pod) -> None:
        if found := self._read(pod):
            if found.uid in self._listed:
                self._update(self._listed[found.uid], found)
            elif not found.is_leaving:
                self._join(found)

    def lost(self, pod: Pod) -> None:
        uid = pod.metadata.uid
        if uid in self._listed:
            self.saw(pod)
            self._unlist(uid)
        self._unfit.discard(uid)

    def _read(self, pod: Pod) -> EnginePod | None:
        name, uid = pod.metadata.name, pod.metadata.uid
        try:
            if name == self._own_pod:
                raise UnfitPodError("it is this Lifeline's own")
            return read_pod(pod, self._parts.live.settings.kubernetes)
        except UnfitPodError as error:
            if uid not in self._unfit:
                self._parts.logs.log.warning("ignoring a pod", pod=name, reason=str(error))
            self._unfit.add(uid)
            return None

    def _join(self, pod: EnginePod) -> None:
        parts, seat = self._parts, _Seat()
        settings = parts.live.settings
        driver = (
            partial(self._driver, seat, pod) if settings.kubernetes.evict and not pod.has_sidecar else None
        )
        seat.member = parts.roster.join(pod.name, settings.kubernetes.backend_at(pod.url), driver=driver)
        backend = seat.member.backend
        if driver is None:
            seat.engine = self._engine(backend, pod)
        backend.identity, backend.command = f"{pod.name}/{pod.uid}", pod.command
        backend.reason = "no answer yet" if pod.url else "its pod has no address yet"
        backend.expected_models = backend.expected_models or self._models_of_siblings(pod)
        self._events.place(backend, PodName(pod.name, pod.uid))
        self._listed[pod.uid] = self._seats[backend] = seat
        self._newcomers.append(seat)
        self._arrival.fire()
        parts.link.directory.rebuild()

    def _engine(self, backend: Backend, pod: EnginePod) -> PodEngine:
        parts = self._parts
        log = parts.logs.log.bind(backend=backend.name)
        return PodEngine(backend, pod, parts.fleet, self._api, parts.incidents, parts.live.settings, log)

    def _driver(self, seat: _Seat, pod: EnginePod, backend: Backend) -> EvictionDriver:
        seat.engine, settings = self._engine(backend, pod), self._parts.live.settings
        review = partial(self._review, seat)
        seat.driver = EvictionDriver(seat.engine, self._api, self._events, settings, self.evictions, review)
        return seat.driver

    def _models_of_siblings(self, pod: EnginePod) -> tuple[str, ...]:
        """While a backend's models are unknown, requests for any name wait for it, misspelt ones too."""
        siblings = (b for b, seat in self._seats.items() if pod.owner and seat.engine.pod.owner == pod.owner)
        return tuple(next(filter(None, map(self._parts.link.directory.models_of, siblings)), ()))

    def _update(self, seat: _Seat, pod: EnginePod) -> None:
        if pod != seat.engine.pod and not seat.member.has_left.is_set():
            seat.engine.update(pod)
            self._review(seat)

    def _unlist(self, uid: str) -> None:
        seat = self._listed.pop(uid)
        seat.is_listed = False
        self._review(seat)

    def _review(self, seat: _Seat) -> None:
        pod, backend, driver = seat.engine.pod, seat.member.backend, seat.driver
        # The watch can show an eviction before its answer does, and leaving would cancel the call.
        if backend.state is State.DRAINING or (driver and driver.is_calling):
            return
        if pod.is_leaving or not seat.is_listed or (driver and driver.has_evicted):
            stay = pod.time_to_move(self._api.now(), self._parts.live.settings.routing.drain_timeout)
            moves_at = backend.drains.get(Drain.LEAVING)
            if moves_at is None or monotonic() + stay < moves_at - 1:  # A grace period can be cut short.
                self._parts.roster.dismiss(seat.member, stay)

    def _on_change(self, change: Change) -> None:
        if seat := self._seats.get(change.backend):
            seat.engine.on_change(change)
            if change.new is State.DEAD and seat.driver and seat.driver.prohibition:
                # No request should wait for an eviction, and probes must go on.
                change.backend.driven = change.backend.condemned = False
            elif change.new is State.DRAINING:
                del self._seats[change.backend]
