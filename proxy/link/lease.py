"""What ties a request to the backend that it is on."""

from time import monotonic
from typing import TYPE_CHECKING, Protocol

from proxy.apis.failures import Failure
from proxy.apis.routes import Task

if TYPE_CHECKING:
    from proxy.link.backend import Backend


class ActiveRequest(Protocol):
    """A request on a backend."""

    def evict(self, failure: Failure) -> None:
        """The engine will not finish it."""

    def offer_move(self, reason: Failure) -> None:
        """It should go to another ready backend, if it safely can."""


class Lease:
    """A request's stay on a backend. It tells the evidence when the engine owes it something."""

    __slots__ = (
        "_answering",
        "_backend",
        "_evidence",
        "_owed",
        "_task",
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
        self._evidence = backend.evidence
        self._task = task
        self._owed = self._answering = self.was_held_back = False
        backend.leases.add(self)
        self.set_waiting(True)

    @property
    def is_waiting(self) -> bool:
        return self._owed

    def set_waiting(self, waiting: bool) -> None:
        """False while the request's own reader holds it back."""
        self.was_held_back |= not waiting
        owed = waiting and self._task is not None
        if owed != self._owed:
            self._owed = owed
            self._evidence.add_work(1 if owed else -1, self._answering, monotonic())

    def record_progress(self) -> None:
        if self._task is None:
            return
        if self.was_held_back:
            self._evidence.record_backlog(monotonic())
        else:
            self._evidence.progress_at = monotonic()
        if not self._answering:
            self._answering = self._evidence.has_served = True
            self._evidence.answering += self._owed
            if self._task is not Task.OTHER:
                self._backend.task = self._task

    def release(self) -> None:
        self.set_waiting(False)
        self._task = None
        backend = self._backend
        backend.leases.discard(self)
        if backend.drains and not backend.leases:
            backend.changed.fire()
