"""All that control and workers share."""

from proxy.config import Live
from proxy.engine.client import EngineClient
from proxy.link.counters import RequestCounters
from proxy.link.directory import Directory
from proxy.link.fleet import Fleet
from proxy.link.quarantine import Quarantine
from proxy.runtime.metrics import Metrics


class Link:
    def __init__(self, live: Live, fleet: Fleet, client: EngineClient, metrics: Metrics) -> None:
        self.fleet = fleet
        self.directory = Directory(self.fleet, client, lambda: live.settings.routing.refresh_interval)
        self.quarantine = Quarantine()
        self.counters = RequestCounters(metrics)
