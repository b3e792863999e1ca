"""What a pod's description means for its engine. No I/O."""

import hashlib
import ipaddress
from dataclasses import dataclass
from datetime import datetime

from proxy.config.kubernetes import KubernetesSettings
from proxy.config.values import authority
from proxy.control.kube.objects import Container, ContainerStatus, Pod

SIDECAR = "lifeline"
MOVE_AHEAD = 5.0  # Streams are asked to move this long before the kubelet's SIGKILL.


class UnfitPodError(Exception):
    """The settings do not fit this pod. The message is for the log."""


@dataclass(frozen=True, slots=True)
class EnginePod:
    name: str
    uid: str
    version: str
    owner: str | None  # The controller that would replace it.
    url: str  # Empty until the pod has an address.
    command: str  # A digest of its containers' images and arguments.
    has_sidecar: bool
    container: ContainerStatus  # The sidecar's if it has one, or else the engine's.
    grace_ends_at: datetime | None
    has_finished: bool  # Nothing in it will run again, and its address may be another pod's.

    @property
    def is_leaving(self) -> bool:
        return self.has_finished or self.grace_ends_at is not None

    def time_to_move(self, now: datetime, longest: float) -> float:
        """How long requests may stay on a pod that is leaving."""
        if self.has_finished:
            return 0
        if self.grace_ends_at is None:
            return longest
        left = max((self.grace_ends_at - now).total_seconds(), 0)
        return min(left - min(MOVE_AHEAD, left / 2), longest)


def read_pod(pod: Pod, settings: KubernetesSettings) -> EnginePod:
    """Raises UnfitPodError."""
    metadata, status = pod.metadata, pod.status
    containers = (*pod.spec.containers, *pod.spec.init_containers)
    has_sidecar = any(container.name == SIDECAR for container in containers)
    port, listener = _find_port(containers, settings)
    name = SIDECAR if has_sidecar else settings.container or listener
    if all(container.name != name for container in containers):
        raise UnfitPodError(f"it has no container named {name} (kubernetes.container)")
    statuses = (*status.container_statuses, *status.init_container_statuses)
    return EnginePod(
        name=metadata.name,
        uid=metadata.uid,
        version=metadata.resource_version,
        owner=next((owner.uid for owner in metadata.owner_references if owner.controller), None),
        url=status.ip and f"{settings.scheme}://{authority(_check_address(status.ip), port)}",
        command=hashlib.sha256(ascii(pod.spec.containers).encode()).hexdigest(),
        has_sidecar=has_sidecar,
        container=next((each for each in statuses if each.name == name), ContainerStatus(name)),
        grace_ends_at=metadata.deletion_timestamp,
        has_finished=status.phase in ("Succeeded", "Failed"),
    )


def _find_port(containers: tuple[Container, ...], settings: KubernetesSettings) -> tuple[int, str]:
    """With the container that declares it. A port need not be declared, and then the first one is meant."""
    for container in sorted(containers, key=lambda each: each.name not in (SIDECAR, settings.container)):
        for port in container.ports:
            if settings.port in (port.container_port, port.name):
                return port.container_port, container.name
    if isinstance(settings.port, str):
        raise UnfitPodError(f"it has no port named {settings.port} (kubernetes.port)")
    return settings.port, containers[0].name if containers else ""


def _check_address(address: str) -> str:
    try:
        return str(ipaddress.ip_address(address))
    except ValueError:
        raise UnfitPodError("its status.podIP is not an IP address") from None
