"""The few fields of Kubernetes' objects that Lifeline reads. The rest is skipped unparsed."""

from datetime import datetime
from typing import Annotated

import msgspec

Time = Annotated[datetime, msgspec.Meta(tz=True)]


class _Object(msgspec.Struct, frozen=True, rename="camel"):
    pass


class StatusCause(_Object, frozen=True):
    reason: str = ""


class StatusDetails(_Object, frozen=True):
    causes: tuple[StatusCause, ...] = ()


class Status(_Object, frozen=True):
    code: int | None = None
    message: str = ""
    details: StatusDetails = StatusDetails()


class Owner(_Object, frozen=True):
    uid: str
    controller: bool = False


class Metadata(_Object, frozen=True):
    name: str = ""
    uid: str = ""
    resource_version: str = ""
    deletion_timestamp: Time | None = None  # When the grace period ends.
    owner_references: tuple[Owner, ...] = ()
    next_page: str = msgspec.field(default="", name="continue")


class Port(_Object, frozen=True):
    container_port: int
    name: str = ""


class Container(_Object, frozen=True):
    name: str
    image: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    ports: tuple[Port, ...] = ()


class PodSpec(_Object, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()


class Ending(_Object, frozen=True):
    """How one run of a container ended."""

    exit_code: int
    reason: str = ""
    started_at: Time | None = None
    finished_at: Time | None = None
    container_id: str = msgspec.field(default="", name="containerID")  # Tells two like endings apart.


class Running(_Object, frozen=True):
    started_at: Time | None = None


class ContainerState(_Object, frozen=True):
    running: Running | None = None
    terminated: Ending | None = None


class ContainerStatus(_Object, frozen=True):
    name: str
    ready: bool = False
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()

    @property
    def is_running(self) -> bool:
        return self.state.running is not None

    @property
    def ending(self) -> Ending | None:
        """The latest. It moves to `last_state` once the kubelet backs off or starts the next run."""
        return self.state.terminated or self.last_state.terminated


class PodStatus(_Object, frozen=True):
    phase: str = ""
    ip: str = msgspec.field(default="", name="podIP")
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(_Object, frozen=True):
    metadata: Metadata
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()


class Bookmark(_Object, frozen=True):
    """A pod with nothing but a version. Its other fields are Go's zero values, such as null for a list."""

    metadata: Metadata


class PodList(_Object, frozen=True):
    metadata: Metadata
    items: tuple[Pod, ...] | None


class WatchEvent(_Object, frozen=True):
    type: str
    object: msgspec.Raw
