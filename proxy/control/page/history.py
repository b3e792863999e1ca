"""The last hour, for a page that was opened only after the trouble began."""

import math
import time
from collections.abc import Callable

import msgspec
from aiohttp import web

from proxy.control.page.files import problem
from proxy.control.page.timeline import Timeline
from proxy.control.page.traffic import STEP, Traffic
from proxy.link.backend import Backend
from proxy.link.counters import LATENCY_BUCKETS, RequestCounters
from proxy.link.fleet import Fleet

WINDOW = 3600


class History:
    def __init__(self, fleet: Fleet, counters: RequestCounters, reason_for: Callable[[Backend], str]) -> None:
        self.traffic = Traffic(counters, WINDOW, time.time)
        self._timeline = Timeline(fleet, WINDOW, time.time, reason_for)

    async def handle(self, request: web.BaseRequest) -> web.Response:
        """A reader that passes the last answer's `now` as `since` gets only what is new."""
        try:
            since = float(request.query.get("since", 0))
        except ValueError:
            since = math.nan
        if not math.isfinite(since):
            return problem(400, "bad_request", "`since` must be a number of seconds since 1970.")
        history = {
            "now": time.time(),
            "step": STEP,
            "first_token_bounds": LATENCY_BUCKETS,
            # A step is closed by the first sample after its end, so it can grow for a moment longer.
            "traffic": self.traffic.since(since - STEP),
            "states": self._timeline.since(since),
        }
        return web.Response(body=msgspec.json.encode(history), content_type="application/json")
