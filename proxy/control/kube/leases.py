"""A semaphore of K Leases, each taken by compare-and-swap and for one engine."""

import math
from datetime import datetime, timedelta
from typing import Any

import msgspec

from proxy.config.kubernetes import KubernetesSettings
from proxy.control.kube.api import Api, ApiError, Resource, micro_time
from proxy.control.kube.objects import Time

ENGINE = "lifeline-engine"  # The annotation that names the engine for which a Lease is held.


class _Spec(msgspec.Struct, rename="camel"):
    holder_identity: str | None = None
    lease_duration_seconds: int | None = None
    renew_time: Time | None = None


class _Lease(msgspec.Struct):
    metadata: dict[str, Any]  # Whole, so that an update keeps the labels of whoever made it.
    spec: _Spec = msgspec.field(default_factory=_Spec)

    @property
    def engine(self) -> object:
        return (self.metadata.get("annotations") or {}).get(ENGINE)

    def is_held(self, now: datetime) -> bool:
        spec = self.spec
        if not (spec.holder_identity and spec.renew_time and spec.lease_duration_seconds):
            return False
        return now - spec.renew_time < timedelta(seconds=spec.lease_duration_seconds)


class Leases:
    def __init__(self, api: Api, settings: KubernetesSettings, holder: str) -> None:
        self._api = api
        self._names = [f"{settings.lease_name}-{index}" for index in range(settings.leases)]
        self._duration = math.ceil(settings.lease_duration)
        self._holder = holder

    async def take(self, engine: str) -> bool:
        """False while all are held, or another Lifeline holds one for this engine. Raises ApiError."""
        leases = [await self._read(name) for name in self._names]
        now = self._api.now()
        held = [lease for lease in leases if lease.is_held(now)]
        # Everyone goes for the first that is free, so two who mean one engine collide.
        free = [lease for lease in leases if lease not in held]
        if same := [lease for lease in held if lease.engine == engine]:
            free = [lease for lease in same if lease.spec.holder_identity == self._holder]
        spec = {
            "holderIdentity": self._holder,
            "leaseDurationSeconds": self._duration,
            "acquireTime": micro_time(now),
            "renewTime": micro_time(now),
        }
        return bool(free) and await self._write(free[0], spec, engine)

    async def release(self, engine: str) -> bool:
        """False if it must be tried again. Raises ApiError."""
        for name in self._names:
            lease = await self._read(name)
            if lease.engine == engine and lease.spec.holder_identity == self._holder:
                return await self._write(lease, {}, None)
        return True

    async def _read(self, name: str) -> _Lease:
        try:
            return await self._api.get(Resource.LEASES, _Lease, name)
        except ApiError as error:
            if error.status != 404:
                raise
            return _Lease({"name": name})

    async def _write(self, lease: _Lease, spec: dict[str, Any], engine: str | None) -> bool:
        annotations = {k: v for k, v in (lease.metadata.get("annotations") or {}).items() if k != ENGINE}
        metadata = lease.metadata | {"annotations": annotations | ({ENGINE: engine} if engine else {})}
        body = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec}
        method, name = ("PUT", lease.metadata["name"]) if "resourceVersion" in metadata else ("POST", "")
        try:
            await self._api.send(method, Resource.LEASES, name, body)
        except ApiError as error:
            if error.status != 409:
                raise
            return False
        return True
