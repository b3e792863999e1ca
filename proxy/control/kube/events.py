"""Posts Kubernetes Events. Nothing waits for one, and what cannot be posted is dropped and counted."""

import asyncio
import secrets
from collections import deque
from dataclasses import dataclass
from enum import StrEnum
from time import monotonic
from typing import Any

from structlog.typing import FilteringBoundLogger

from proxy.control.kube.api import Api, ApiError, Resource, micro_time
from proxy.diagnose.incident import Incident, clip
from proxy.link.backend import Backend, Change
from proxy.link.per_backend import PerBackend
from proxy.policy.evidence import NEVER
from proxy.policy.state import State
from proxy.runtime.notifier import Notifier

MAX_WAITING = 100
SPACING = 0.1
RETRY_DELAYS = (1, 5)
REPEAT_AFTER = 300.0
BURST, REFILL = 25, 60.0  # For each backend, so that a crash loop does not fill the cluster's store.
NOTE_BYTES = 1000


class Reason(StrEnum):
    DIED = "EngineDied"
    HUNG = "EngineHung"
    START_FAILED = "EngineStartFailed"
    FAILED = "EngineFailed"
    RECOVERED = "EngineRecovered"
    EVICTED = "EngineEvicted"
    NOT_EVICTED = "EngineNotEvicted"


@dataclass(frozen=True, slots=True)
class PodName:
    name: str
    uid: str | None


@dataclass(slots=True)
class _Subject:
    pod: PodName
    allowance: float = BURST
    counted_at: float = NEVER
    refused_at: float = NEVER


class Events:
    def __init__(self, api: Api, own_pod: PodName, *, enabled: bool, log: FilteringBoundLogger) -> None:
        self.dropped = 0
        self._api = api
        self._own_pod = own_pod
        self._enabled = enabled
        self._log = log
        self._subjects = PerBackend(lambda: _Subject(own_pod))
        self._waiting: deque[dict[str, Any]] = deque(maxlen=MAX_WAITING)
        self._arrival = Notifier()
        self._complaint: str | None = None

    def place(self, backend: Backend, pod: PodName) -> None:
        """The Events of any other backend go to Lifeline's own pod."""
        self._subjects[backend].pod = pod

    def on_incident(self, backend: Backend, incident: Incident) -> None:
        died = Reason.HUNG if incident.hung else Reason.DIED
        cause = f"Cause: {incident.title} ({incident.cause})"
        note = f"{cause}. Incident {incident.id}: {incident.noticed}. {incident.remedy}"
        self.post(backend, died if incident.kind == "death" else Reason.START_FAILED, note)

    def on_change(self, change: Change) -> None:
        if change.new is State.FAILED:
            self.post(change.backend, Reason.FAILED, change.reason)
        elif change.outage is not None:
            self.post(change.backend, Reason.RECOVERED, f"Serving again after {change.outage:.1f}s")

    def post(self, backend: Backend, reason: Reason, note: str) -> None:
        if not self._enabled:
            return
        subject = self._subjects[backend]
        note = clip(note if subject.pod.name == backend.name else f"{backend.name}: {note}", NOTE_BYTES)
        now = monotonic()
        if reason is Reason.NOT_EVICTED:  # The eviction is tried again and again.
            if now - subject.refused_at < REPEAT_AFTER:
                return
            subject.refused_at = now
        subject.allowance = min(subject.allowance + (now - subject.counted_at) / REFILL, BURST)
        subject.counted_at = now
        self.dropped += subject.allowance < 1 or len(self._waiting) == MAX_WAITING
        if subject.allowance >= 1:
            subject.allowance -= 1
            self._waiting.append(self._build(subject.pod, reason, note))
            self._arrival.fire()

    async def run(self) -> None:
        """Until cancelled."""
        while True:
            await self._arrival.until(lambda: self._waiting, None)
            await self._deliver(self._waiting.popleft())
            await asyncio.sleep(SPACING)

    async def _deliver(self, event: dict[str, Any]) -> None:
        for delay in (*RETRY_DELAYS, None):
            try:
                await self._api.send("POST", Resource.EVENTS, "", event)
            except ApiError as error:
                if error.status == 409:  # An earlier try did arrive.
                    return
                if delay is None or error.status in (400, 403, 404, 422):
                    self._give_up(error)
                    return
                await asyncio.sleep(delay)
            else:
                self._complaint = None
                return

    def _give_up(self, error: ApiError) -> None:
        self.dropped += 1
        if str(error.status) != self._complaint:
            self._log.warning("cannot post Kubernetes Events", reason=str(error))
        self._complaint = str(error.status)

    def _build(self, pod: PodName, reason: Reason, note: str) -> dict[str, Any]:
        regarding = {"apiVersion": "v1", "kind": "Pod", "namespace": self._api.namespace, "name": pod.name}
        return {
            "apiVersion": "events.k8s.io/v1",
            "kind": "Event",
            "metadata": {"name": f"{pod.name[:200].rstrip('.-')}.{secrets.token_hex(8)}"},
            "eventTime": micro_time(self._api.now()),
            "reportingController": "lifeline",
            "reportingInstance": self._own_pod.name[:128],
            "type": "Normal" if reason is Reason.RECOVERED else "Warning",
            "action": "Evict" if reason in (Reason.EVICTED, Reason.NOT_EVICTED) else "Observe",
            "reason": reason.value,
            "note": note,
            "regarding": regarding | ({"uid": pod.uid} if pod.uid else {}),
        }
