"""Gathers the fleet's status, and announces each change in the state that a backend shows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from time import monotonic

from proxy import __version__
from proxy.control.admin.advice import actions_for, advice_for, condition_of, reason_for, summarise
from proxy.control.admin.controls import Controls
from proxy.control.admin.crew import Crew
from proxy.control.admin.events import Events
from proxy.control.admin.restarts import Restarts
from proxy.control.admin.shapes import (
    BackendStatus,
    IncidentSummary,
    Reloaded,
    StateEvent,
    Status,
    Traffic,
    now,
)
from proxy.control.admin.starts import Starts
from proxy.control.incidents.archive import Archive
from proxy.diagnose.incident import Incident
from proxy.link.backend import Backend, Change
from proxy.link.counters import RequestCounters
from proxy.link.fleet import Notice
from proxy.link.per_backend import PerBackend
from proxy.policy.state import DOWN, UP, State

RECENT_INCIDENTS = 5
MODELS_SHOWN = 100


@dataclass(frozen=True, slots=True)
class Sources:
    counters: RequestCounters
    archive: Archive
    load: Callable[[], tuple[int, int, int]]  # Requests in flight, held and queued.
    quarantined: Callable[[], int]
    last_reload: Callable[[], Reloaded | None]
    redact: Callable[[str], str]


@dataclass(slots=True)
class _Shown:
    state: State | None = None
    since: datetime = field(default_factory=now)
    deaths: int = 0


class Reporter:
    def __init__(
        self,
        crew: Crew,
        controls: Controls,
        restarts: Restarts,
        starts: Starts,
        events: Events,
        sources: Sources,
    ) -> None:
        self._crew = crew
        self._controls = controls
        self._restarts = restarts
        self._starts = starts
        self._events = events
        self._sources = sources
        self._started_at = now()
        self._shown = PerBackend(_Shown)
        crew.fleet.subscribe(self._on_change)
        crew.fleet.subscribe_to_notices(self._on_notice)

    def status(self) -> Status:
        crew, sources = self._crew, self._sources
        traffic = Traffic(*sources.load(), **sources.counters.totals())
        incidents = sources.archive.of_this_run()
        latest = _latest_by_backend(incidents)
        backends = [self._describe(backend, latest) for backend in crew.fleet.backends]
        can_serve = crew.fleet.is_serving()
        return Status(
            version=__version__,
            at=now(),
            started_at=self._started_at,
            condition=condition_of(backends, can_serve=can_serve, is_stopping=crew.is_stopping()),
            summary=summarise(backends, traffic),
            paused_since=self._controls.paused_since,
            restart_mode=crew.live.settings.restart.mode,
            requests=traffic,
            quarantined=sources.quarantined(),
            backends=backends,
            incidents=[IncidentSummary.of(incident) for incident in incidents[:RECENT_INCIDENTS]],
            restarts=self._restarts.recent(),
            last_reload=sources.last_reload(),
        )

    def backend(self, backend: Backend) -> BackendStatus:
        return self._describe(backend, _latest_by_backend(self._sources.archive.of_this_run()))

    def _describe(self, backend: Backend, latest: dict[str, Incident]) -> BackendStatus:
        crew, shown, incident = self._crew, self._shown[backend], latest.get(backend.name)
        supervisor, only_observes = crew.supervisor_of(backend), crew.live.settings.restart.mode == "observe"
        may_restart = supervisor is not None and not self._restarts.has_ahead(backend)
        return BackendStatus(
            name=backend.name,
            url=backend.url,
            state=backend.shown_state,
            reason=self._sources.redact(reason_for(backend)),
            since=shown.since,
            models=list(crew.directory.models_of(backend))[:MODELS_SHOWN],
            in_flight=len(backend.leases),
            max_concurrent=backend.max_concurrent,
            weight=backend.weight,
            driver=supervisor.driver.name if supervisor else None,
            driver_error=self._driver_error(backend),
            pid=supervisor.driver.pid if supervisor else None,
            drains=list(backend.drains),
            fallbacks=list(backend.fallbacks),
            deaths=shown.deaths,
            loading=self._starts.loading(backend),
            ready_in=_ready_in(backend),
            incident=IncidentSummary.of(incident) if incident else None,
            advice=advice_for(backend, has_driver=supervisor is not None, only_observes=only_observes),
            actions=actions_for(backend, may_restart=may_restart),
        )

    def _driver_error(self, backend: Backend) -> str | None:
        supervisor = self._crew.supervisor_of(backend)
        error = supervisor.trouble if supervisor and backend.state in DOWN else None
        return error and self._sources.redact(error)

    def _on_change(self, change: Change) -> None:
        self._shown[change.backend].deaths += change.is_death
        self._announce(change.backend, change.backend.shown_state, reason_for(change.backend))

    def _on_notice(self, backend: Backend, notice: Notice) -> None:
        if notice is Notice.JOINED:  # What a sidecar reports is shown without a change of state here.
            backend.sidecar_changed.watch(partial(self._review, backend))
        if notice is Notice.LEFT:
            self._announce(backend, None, "it has left the fleet")
        else:
            self._review(backend)

    def _review(self, backend: Backend) -> None:
        if backend in self._crew.fleet.backends:
            self._announce(backend, backend.shown_state, reason_for(backend))

    def _announce(self, backend: Backend, state: State | None, reason: str) -> None:
        shown = self._shown[backend]
        if state is not shown.state:
            event = StateEvent(now(), backend.name, state, shown.state, self._sources.redact(reason))
            shown.state, shown.since = state, event.at
            self._events.publish("state", event)


def _latest_by_backend(incidents: list[Incident]) -> dict[str, Incident]:
    return {incident.backend: incident for incident in reversed(incidents)}


def _ready_in(backend: Backend) -> float | None:
    if backend.expected_at is None or backend.state in UP or not backend.is_recovering:
        return None
    seconds = backend.expected_at - monotonic()
    return round(seconds, 1) if seconds > 0 else None
