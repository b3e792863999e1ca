"""The fleet as the admin API needs to see it."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches

from proxy.config import Live
from proxy.control.admin.replies import Code, RefusalError
from proxy.control.supervise.supervisor import Supervisor
from proxy.link.backend import Backend, Drain
from proxy.link.directory import Directory
from proxy.link.fleet import Fleet
from proxy.policy.evidence import NEVER
from proxy.policy.state import State

NAMES_SHOWN = 8


@dataclass(frozen=True, slots=True)
class Crew:
    live: Live
    fleet: Fleet
    directory: Directory
    supervisor_of: Callable[[Backend], Supervisor | None]
    is_stopping: Callable[[], bool]

    def named(self, name: str) -> Backend:
        """Raises RefusalError."""
        if backend := self.fleet.find(name):
            return backend
        names = [backend.name for backend in self.fleet.backends]
        if len(names) > NAMES_SHOWN:
            hint = f"The nearest are {', '.join(get_close_matches(name[:100], names, 3, 0))}."
        else:
            hint = f"There {'is' if len(names) < 2 else 'are'} {', '.join(names) or 'none'}."
        raise RefusalError(Code.NOT_FOUND, f"No backend has that name. {hint}")

    def driven(self, backend: Backend) -> Supervisor:
        """The supervisor that would take an order for it. Raises RefusalError."""
        name, supervisor = backend.name, self.supervisor_of(backend)
        if supervisor is None:
            raise RefusalError(
                Code.NO_DRIVER,
                f"Lifeline cannot restart {name}: it has no command and no driver. Drain it, restart its "
                "engine yourself and undrain it, or give it a driver in the settings.",
            )
        if self.is_stopping():
            raise RefusalError(Code.CONFLICT, "Lifeline is stopping.")
        if is_leaving(backend):
            raise RefusalError(Code.CONFLICT, f"{name} is leaving the fleet.")
        if objection := supervisor.driver.objection:
            raise RefusalError(Code.CONFLICT, f"Lifeline cannot restart {name} now: {objection}.")
        if not supervisor.is_running:
            raise RefusalError(Code.CONFLICT, f"The engine of {name} has not been launched yet.")
        return supervisor

    def stands_alone(self, backend: Backend) -> bool:
        """Whether some request could be served by no other backend."""
        pools = filter(None, map(self.directory.pool, self.directory.models_of(backend)))
        return any(pool.available() == [backend] for pool in (self.fleet, *pools))

    def absent_peers(self, backend: Backend) -> list[Backend]:
        """The other replicas of the models for which it stands alone."""
        models_of = self.directory.models_of
        pools = [*filter(None, map(self.directory.pool, models_of(backend)))] or [self.fleet]
        others = (other for pool in pools if pool.available() == [backend] for other in pool.backends)
        return [
            other
            for other in dict.fromkeys(others)
            if other is not backend
            and not is_leaving(other)
            and (models_of(other) or other.serving_since > NEVER)
        ]


def is_leaving(backend: Backend) -> bool:
    return Drain.LEAVING in backend.drains or backend.state is State.DRAINING


def counted(number: int, thing: str) -> str:
    return f"{number} {thing}{'' if number == 1 else 's'}"
