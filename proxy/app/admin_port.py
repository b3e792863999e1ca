"""Builds what the admin port serves."""

import os
import shlex
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from proxy.admin.api import Api
from proxy.admin.controls import Controls
from proxy.admin.crew import Crew
from proxy.admin.events import Events
from proxy.admin.guard import HOW_TO_ENABLE, Guard
from proxy.admin.port import AdminPort
from proxy.admin.restarts import Restarts
from proxy.admin.shapes import Reloaded, RestartOrder
from proxy.admin.starts import Starts
from proxy.admin.status import Reporter, Sources
from proxy.app.lineup import Lineup
from proxy.app.listeners import Handler
from proxy.app.page import add_status_page
from proxy.app.parts import Parts
from proxy.app.rollout import Rollout
from proxy.config import Settings
from proxy.diagnose.instances import Instance, advertise
from proxy.diagnose.start_times import StartTimes
from proxy.diagnose.store import default_state_dir
from proxy.fleet.backend import Backend
from proxy.fleet.engine_client import EngineClient
from proxy.supervise.supervisor import Supervisor


def build_admin_port(parts: Parts, lineup: Lineup) -> Handler:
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


def _build_api(parts: Parts, lineup: Lineup) -> Api:
    path, logs, archive = parts.path, parts.logs, parts.coroner.archive
    quarantine, state_dir = path.poison.quarantine, _state_dir(parts.live.settings)
    crew = Crew(
        parts.live, parts.fleet, path.directory, partial(_supervisor_of, parts), lambda: path.gateway.draining
    )
    events, controls = Events(), Controls(crew)
    store = StartTimes(state_dir) if state_dir else None
    starts = Starts(parts.fleet, crew.supervisor_of, partial(_recipe_of, parts), store, logs.log)
    restarts = Restarts(crew, EngineClient(parts.session), starts.expected, events.note_change, logs)
    rollout = Rollout(lineup, parts.roster, restarts, parts.reloader)
    sources = Sources(
        parts.metrics,
        archive,
        lambda: (path.gateway.in_flight, path.picker.held, len(path.picker.queue)),
        lambda: len(quarantine),
        partial(_last_reload, parts, rollout),
        logs.redact,
    )
    reporter = Reporter(crew, controls, restarts, starts, events, sources)
    archive.listeners.append(events.note_incident)
    parts.coroner.line_listeners.append(starts.saw_line)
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
