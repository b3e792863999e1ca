"""Whether an engine that is down may be restarted now, and if not, why."""

from dataclasses import dataclass

from proxy.config import RestartSettings
from proxy.control.supervise.drivers.base import Driver
from proxy.control.supervise.permits import KillPermits
from proxy.link.backend import Backend, Drain

LEFT_TO_SIDECAR = "its sidecar restarts the engine"


@dataclass(slots=True)
class Clearance:
    backend: Backend
    driver: Driver
    permits: KillPermits
    settings: RestartSettings
    has_exited: bool = False
    is_ordered: bool = False  # By an operator.

    def obtain(self) -> bool:
        """Takes a permit, if the kill needs one."""
        backend = self.backend
        if Drain.LEAVING in backend.drains or self.driver.objection:
            return False
        if self.is_ordered or backend.restarts_paused:
            return self.is_ordered
        if backend.is_looked_after and not (self.has_exited or backend.condemned):
            return False
        if self.settings.mode == "observe" or backend.is_set_aside:
            # Starting a child that has exited kills no engine, and nothing else would start it.
            return self.has_exited and backend.supervised
        if backend.is_spared and not self.has_exited:  # A driver that sees exits also sees a new run.
            return False
        return self.has_exited or not backend.only_suspected or self.permits.take(backend)

    def obstacle(self) -> str:
        if self.backend.restarts_paused:
            return "the engine is not restarted while restarts are paused"
        if self.settings.mode == "observe":
            return "would restart the engine, but restart.mode is observe"
        if self.backend.is_looked_after:
            return LEFT_TO_SIDECAR
        if self.backend.is_set_aside:
            return "the engine is not restarted while it is drained"
        if self.backend.is_spared:
            return "the engine went down while drained, so it has health.startup_timeout to come back"
        return self.driver.objection or f"the restart waits its turn under {self.permits.setting}"
