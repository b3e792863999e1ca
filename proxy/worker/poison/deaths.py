"""Keeps each backend's recent deaths, and makes strikes of a request's failures."""

from time import monotonic

from proxy.apis.failures import FailureKind
from proxy.diagnose.diagnosis import Scope
from proxy.link.backend import Backend
from proxy.link.per_backend import PerBackend
from proxy.policy.evidence import Evidence
from proxy.policy.poison import EVENTS_TO_PASS, Death, Manner, Strike
from proxy.policy.sidecar import diagnosis_in
from proxy.policy.state import DOWN
from proxy.worker.call import Call
from proxy.worker.history import FailedAttempt

# A request that is not streamed shows no progress, so its age decides.
# The second limit holds if the log shows that some request was to blame.
JUST_ARRIVED, RECENTLY_ARRIVED = 1.5, 30.0
RECENT, KEPT = 120.0, 8
_MANNERS = {FailureKind.STALLED: Manner.HUNG, FailureKind.CUT: Manner.KILLED}
_MANNERS |= dict.fromkeys((FailureKind.DEAD, FailureKind.ERROR), Manner.CRASHED)


class Deaths:
    def __init__(self) -> None:
        self._by_run: PerBackend[dict[int, Death[Backend]]] = PerBackend(dict)

    def of(self, backend: Backend, run: int) -> Death[Backend]:
        """Runs are numbered by the deaths before them."""
        by_run = self._by_run[backend]
        by_run.pop(run - KEPT, None)
        if run not in by_run:
            by_run[run] = Death(backend, backend.command, run=run)
        return by_run[run]

    def observe(self, backend: Backend) -> None:
        """Copies what is known of its latest death, before its next run replaces that."""
        self.of(backend, backend.deaths).note_run(backend.command, backend.diagnosis)
        if not backend.deaths:
            return
        death = self.of(backend, backend.deaths - 1)
        death.confirm(monotonic())
        if backend.state in DOWN:
            death.learn(backend.diagnosis, backend.incident, on_purpose=backend.ended_on_purpose)
        elif report := backend.sidecar:  # One engine of several behind a sidecar, which goes on serving.
            diagnosis, incident = diagnosis_in(report) or death.diagnosis, death.incident or report.incident
            death.learn(diagnosis, incident, on_purpose=death.on_purpose or report.on_purpose)

    def kept(self, backends: list[Backend]) -> list[Death[Backend]]:
        return [each for one in backends for each in self._by_run[one].values()]

    def unexplained(self, backends: list[Backend]) -> list[Death[Backend]]:
        deaths, since = self.kept(backends), monotonic() - RECENT
        return [each for each in deaths if (each.confirmed_at or since) > since and not each.is_explained]

    def strikes(self, call: Call, failures: list[FailedAttempt]) -> list[Strike[Backend]]:
        return [self._strike(call, each) for each in failures if each.failure.kind in _MANNERS]

    def _strike(self, call: Call, failed: FailedAttempt) -> Strike[Backend]:
        backend, manner = failed.backend, _MANNERS[failed.failure.kind]
        found, events = backend.diagnosis, failed.events if call.request.intent.stream else 0
        stopped_before = manner is Manner.HUNG or (found and found.cause.endswith("_timeout"))
        age = max(failed.outlived, 0) if stopped_before else failed.age
        young = RECENTLY_ARRIVED if found and found.scope is Scope.REQUEST else JUST_ARRIVED
        is_early = events < EVENTS_TO_PASS if call.request.intent.stream else age < young
        death, arrived_at = self.of(backend, failed.deaths_before), failed.at - failed.age
        return Strike(death, arrived_at, failed.at, age, events, is_early, manner, evidence_for(death))


def evidence_for(death: Death[Backend]) -> Evidence | None:
    """None once its engine can no longer prove alive."""
    return death.backend.evidence if death.backend.deaths == death.run else None
