"""Builds what the admin port serves."""

import os
import shlex
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from proxy.config import Settings
from proxy.control.admin.api import Api
from proxy.control.admin.controls import Controls
from proxy.control.admin.crew import Crew
from proxy.control.admin.events import Events
from proxy.control.admin.guard import HOW_TO_ENABLE, Guard
from proxy.control.admin.port import AdminPort
from proxy.control.admin.restarts import Restarts
from proxy.control.admin.shapes import Reloaded, RestartOrder
from proxy.control.admin.starts import Starts
from proxy.control.admin.status import Reporter, Sources
from proxy.control.fleet.reconciler import Reconciler
from proxy.control.page.routes import add_status_page
from proxy.control.parts import Parts
from proxy.control.rollout import Rollout
from proxy.control.supervise.supervisor import Supervisor
from proxy.diagnose.instances import Instance, advertise
from proxy.diagnose.start_times import StartTimes
from proxy.diagnose.store import default_state_dir
from proxy.engine.client import EngineClient
from proxy.link.backend import Backend
from proxy.runtime.listener import Handler


def build_admin_port(parts: Parts, lineup: Reconciler) -> Handler:
    """Call it before any backend joins."""
    api = _build_api(parts, lineup)
    api.add_to(parts.admin_routes)
    guard = Guard(parts.live)
    parts.reloader.listeners.append(partial(guard.on_new_token, api.events.hang_up))
    if guard.is_shut:
        parts.logs.log.warning(HOW_TO_ENABLE)
    add_status_page(parts)
    return AdminPort(parts.admin_routes, guard, parts.endpoints, parts.logs.log).handle


def advertised(settings: Settings, url: str, admin_url: str) -> AbstractContextManager[None]:
    paths = settings.admin_token_file, settings.admin_tls.cert
    token_file, cert = (str(path.absolute()) if path else None for path in paths)
    return advertise(_state_dir(settings), Instance(url, admin_url, token_file, cert))


def _build_api(parts: Parts, lineup: Reconciler) -> Api:
    worker, logs, archive = parts.worker, parts.logs, parts.incidents.archive
    quarantine, state_dir = parts.link.quarantine, _state_dir(parts.live.settings)
    crew = Crew(
        parts.live, parts.fleet, parts.link.directory, partial(_supervisor_of, parts), lambda: worker.draining
    )
    events, controls = Events(), Controls(crew)
    store = StartTimes(state_dir) if state_dir else None
    starts = Starts(parts.fleet, crew.supervisor_of, partial(_recipe_of, parts), store, logs.log)
    restarts = Restarts(crew, EngineClient(parts.session), starts.expected, events.note_change, logs)
    rollout = Rollout(lineup, parts.roster, restarts, parts.reloader)
    sources = Sources(
        parts.link.counters,
        archive,
        lambda: (worker.in_flight, worker.held, worker.queued),
        lambda: len(quarantine),
        partial(_last_reload, parts, rollout),
        logs.redact,
    )
    reporter = Reporter(crew, controls, restarts, starts, events, sources)
    archive.listeners.append(events.note_incident)
    parts.incidents.line_listeners.append(starts.saw_line)
    parts.jobs.extend((starts.run, restarts.run, partial(events.run, reporter.status)))
    parts.metrics.gauge(
        "restarts_paused", "1 while automatic restarts are paused.", lambda: bool(controls.paused_since)
    )
    reload = partial(_reload, parts, rollout)
    return Api(crew, reporter, controls, restarts, events, archive, quarantine, reload, logs.always)


def _state_dir(settings: Settings) -> Path | None:
    return settings.state_dir or default_state_dir(os.environ)


def _supervisor_of(parts: Parts, backend: Backend) -> Supervisor | None:
    member = parts.roster.members.get(backend)
    return member.supervisor if member else None


def _recipe_of(parts: Parts, backend: Backend) -> str:
    """Without the variables, since replicas differ only in those."""
    member = parts.roster.members.get(backend)
    if member is None or not member.settings.command:
        return backend.identity
    return shlex.join([str(member.settings.cwd or ""), *member.settings.command])


async def _reload(parts: Parts, rollout: Rollout, order: RestartOrder) -> Reloaded:
    await parts.reloader.reload(partial(rollout.ask, order))
    reloaded = _last_reload(parts, rollout)
    assert reloaded is not None
    return reloaded


def _last_reload(parts: Parts, rollout: Rollout) -> Reloaded | None:
    at, last, outdated = parts.reloader.last_at, parts.reloader.last, parts.reloader.outdated
    if at is None:
        return None
    return Reloaded(
        at, last.changed, last.needs_restart, last.error, last.warnings, rollout.restart, outdated
    )
