"""The objects of a running Lifeline, for the features that are built on top of them."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from proxy.config import Live
from proxy.control.admin.routes import Routes
from proxy.control.endpoints import Endpoints
from proxy.control.fleet.roster import Roster
from proxy.control.incidents.recorder import IncidentRecorder
from proxy.control.reloading import Reloader
from proxy.link.fleet import Fleet
from proxy.link.link import Link
from proxy.link.worker import Worker
from proxy.runtime.logs import Logs
from proxy.runtime.metrics import Metrics

Job = Callable[[], Coroutine[Any, Any, None]]


@dataclass(frozen=True, slots=True)
class Parts:
    live: Live
    logs: Logs
    session: aiohttp.ClientSession
    fleet: Fleet
    roster: Roster
    incidents: IncidentRecorder
    metrics: Metrics
    link: Link
    worker: Worker
    endpoints: Endpoints
    reloader: Reloader
    # Each starts once the ports are open, and is cancelled once the last request has ended.
    # After an exception it is called again.
    jobs: list[Job] = field(default_factory=list)
    admin_routes: Routes = field(default_factory=Routes)
