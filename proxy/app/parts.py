"""The objects of a running Lifeline, for the features that are built on top of them."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from proxy.admin.routes import Routes
from proxy.app.reloading import Reloader
from proxy.app.request_path import RequestPath
from proxy.app.roster import Roster
from proxy.config import Live
from proxy.fleet.fleet import Fleet
from proxy.observe.coroner import Coroner
from proxy.observe.endpoints import Endpoints
from proxy.observe.logs import Logs
from proxy.observe.metrics import Metrics

Job = Callable[[], Coroutine[Any, Any, None]]


@dataclass(frozen=True, slots=True)
class Parts:
    live: Live
    logs: Logs
    session: aiohttp.ClientSession
    fleet: Fleet
    roster: Roster
    coroner: Coroner
    metrics: Metrics
    path: RequestPath
    endpoints: Endpoints
    reloader: Reloader
    # Each starts once the ports are open, and is cancelled once the last request has ended.
    # After an exception it is called again.
    jobs: list[Job] = field(default_factory=list)
    admin_routes: Routes = field(default_factory=Routes)
