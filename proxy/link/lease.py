"""The counters that change with each request, and the lease through which a request writes them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING, Protocol

from proxy.apis.failures import Failure
from proxy.apis.routes import Task
from proxy.policy.evidence import NEVER

if TYPE_CHECKING:
    from proxy.link.backend import Backend


class ActiveRequest(Protocol):
    """What control can do to a request that is on a backend."""

    def evict(self, failure: Failure) -> None:
        """The engine will not finish it."""

    def offer_move(self, reason: Failure) -> None:
        """It should go to another ready backend, if it safely can."""


@dataclass(slots=True)
class TrafficCounters:
    """Of one run of one engine. Only leases write them, and control reads them."""

    leases: set["Lease"] = field(default_factory=set)  # Those of earlier runs too, until they are released.
    task: Task | None = None  # What the model last did for a client.
    work: int = 0  # The requests that wait for the engine.
    answering: int = 0  # The part of `work` that is in mid-answer.
    work_changed_at: float = NEVER  # When `work` last left or reached zero.
    output_at: float = NEVER
    backlog_at: float = NEVER  # The same, for streams whose readers have held them back.

    def note_output_at(self, now: float) -> None:
        self.output_at = now

    def for_next_run(self) -> "TrafficCounters":
        return TrafficCounters(self.leases, self.task)


class Lease:
    """A request's stay on a backend."""

    __slots__ = (
        "_answering",
        "_backend",
        "_owed",
        "_task",
        "_traffic",
        "authorization",
        "began_at",
        "request",
        "was_held_back",
    )

    def __init__(
        self, backend: "Backend", request: ActiveRequest, task: Task | None, authorization: str | None = None
    ) -> None:
        self.request = request
        self.authorization = authorization  # The client's own, if the engine checks it.
        self.began_at = monotonic()
        self._backend = backend
        self._traffic = backend.traffic
        self._task = task  # None if the request gives the model no work.
        self._owed = self._answering = self.was_held_back = False
        self._traffic.leases.add(self)
        self.set_waiting(True)

    @property
    def is_waiting(self) -> bool:
        return self._owed

    def set_waiting(self, waiting: bool) -> None:
        """False while the request's own reader holds it back."""
        self.was_held_back |= not waiting
        owed = waiting and self._task is not None
        if owed == self._owed:
            return
        traffic, change = self._traffic, 1 if owed else -1
        if not traffic.work or not traffic.work + change:
            traffic.work_changed_at = monotonic()
        traffic.work += change
        traffic.answering += change if self._answering else 0
        self._owed = owed

    @property
    def note_output_at(self) -> Callable[[float], None]:
        """What `record_progress` comes to after its first call, as long as the request is not held back."""
        return (self._traffic if self._task else TrafficCounters()).note_output_at

    def record_progress(self) -> None:
        if self._task is None:
            return
        if self.was_held_back:
            self._traffic.backlog_at = monotonic()
        else:
            self._traffic.output_at = monotonic()
        if not self._answering:
            self._answering = True
            self._traffic.answering += self._owed
            if self._task is not Task.OTHER:
                self._traffic.task = self._task

    def release(self) -> None:
        self.set_waiting(False)
        self._task = None
        self._traffic.leases.discard(self)
        if not self._traffic.leases and self._backend.drains:
            self._backend.changed.fire()
