"""Limits how many engines are killed on suspicion at once: silence everywhere may be Lifeline's own fault."""

from proxy.link.backend import Backend, Change
from proxy.link.fleet import Fleet
from proxy.policy.state import State


class KillPermits:
    def __init__(self, fleet: Fleet, limit: int) -> None:
        self.changed = fleet.changed
        self.setting = "restart.max_concurrent"  # The one that a waiting restart is told of.
        self._limit = limit
        self._holders: set[Backend] = set()
        fleet.subscribe(self._on_change)

    def take(self, backend: Backend) -> bool:
        """The permit lasts until the engine serves again or its start has failed."""
        if len(self._holders) < self._limit:
            self._holders.add(backend)
        return backend in self._holders

    def release(self, backend: Backend) -> None:
        self._holders.discard(backend)
        self.changed.fire()

    def _on_change(self, change: Change) -> None:
        if change.new not in (State.RESTARTING, State.STARTING):
            self._holders.discard(change.backend)
