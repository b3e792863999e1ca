"""Restarts an engine by evicting its pod: the last resort, since the pod loses its node and its caches."""

import math
from collections.abc import Callable
from enum import StrEnum
from time import monotonic

from proxy.config import Settings
from proxy.control.kube.api import Api, ApiError, Resource
from proxy.control.kube.engine import PodEngine
from proxy.control.kube.events import Events, Reason
from proxy.control.supervise.drivers.base import Driver, DriverError, Order
from proxy.control.supervise.supervisor import OPERATOR


class Outcome(StrEnum):
    EVICTED = "evicted"
    BLOCKED = "blocked"  # By a disruption budget.
    THROTTLED = "throttled"  # By the API server's rate limits.
    STALE = "stale"  # The pod had changed or gone.
    FAILED = "failed"


class EvictionDriver(Driver):
    name = "kubernetes"

    def __init__(
        self,
        engine: PodEngine,
        api: Api,
        events: Events,
        settings: Settings,
        counts: dict[str, int],
        after_call: Callable[[], None],
    ) -> None:
        super().__init__()
        self.is_calling = False
        self.has_evicted = False
        self._engine = engine
        self._api = api
        self._events = events
        self._settings = settings
        self._counts = counts
        self._after_call = after_call

    @property
    def objection(self) -> str | None:
        engine, backend = self._engine, self._engine.backend
        if reason := self.prohibition:
            return reason
        if engine.is_with_kubelet:
            return "the kubelet is restarting the engine's container"
        is_due = monotonic() - engine.died_at >= self._settings.kubernetes.evict_after
        if not (is_due or backend.only_suspected or backend.is_condemned):
            return "the engine has until kubernetes.evict_after to exit and be restarted by the kubelet"
        return None

    @property
    def prohibition(self) -> str | None:
        engine = self._engine
        if engine.backend.has_sidecar:
            return "the pod is not evicted: another Lifeline looks after its engine"
        if engine.pod.owner is None:
            return "the pod is not evicted: no controller would replace it"
        if engine.pod.container.ready and not engine.has_answered:
            return "the pod is not evicted: it is ready to the kubelet, and has never answered Lifeline"
        return None

    async def _restart(self, order: Order) -> bool:
        engine = self._engine
        if reason := self.prohibition:
            raise DriverError(reason)
        if engine.pod.is_leaving or (engine.is_with_kubelet and order.cause != OPERATOR):
            return False
        self.is_calling = True
        try:
            await self._evict(order)
        except ApiError as error:
            return self._take_refusal(error)
        else:
            self.has_evicted = True
            self._counts[Outcome.EVICTED] += 1
            self._events.post(engine.backend, Reason.EVICTED, f"Evicted the pod: {order.reason}")
            return True
        finally:
            self.is_calling = False
            self._after_call()

    async def _evict(self, order: Order) -> None:
        pod = self._engine.pod
        # The version fails the call if the kubelet or another gateway has acted since Lifeline last looked.
        options: dict[str, object] = {"preconditions": {"uid": pod.uid, "resourceVersion": pod.version}}
        if order.cause != OPERATOR:
            # The pod's own grace period is for long streams. Zero would not wait for the GPUs to be free.
            options["gracePeriodSeconds"] = max(math.ceil(self._settings.restart.stop_timeout), 1)
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": self._api.namespace},
            "deleteOptions": options,
        }
        await self._api.send("POST", Resource.EVICTION, pod.name, body)

    def _take_refusal(self, error: ApiError) -> bool:
        engine = self._engine
        if error.status in (404, 409):
            self._counts[Outcome.STALE] += 1
            if engine.pod.is_leaving or error.status == 404:
                return False
            raise DriverError("the pod changed just before its eviction")
        outcome, reason = Outcome.FAILED, str(error)
        if "DisruptionBudget" in error.causes:
            outcome = Outcome.BLOCKED
        elif error.status == 429:
            outcome, reason = Outcome.THROTTLED, "the API server is limiting the rate of calls (429)"
        self._counts[outcome] += 1
        self._events.post(engine.backend, Reason.NOT_EVICTED, f"Cannot evict the pod: {reason}")
        raise DriverError(reason)
