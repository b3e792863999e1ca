"""What control keeps, and `publisher.py` gives each worker a copy of."""

from proxy.engine.client import EngineClient
from proxy.link.directory import Directory
from proxy.link.fleet import Fleet
from proxy.link.quarantine import Quarantine


class Published:
    def __init__(self, fleet: Fleet, client: EngineClient) -> None:
        self.fleet = fleet
        self.directory = Directory(fleet, client)
        self.quarantine = Quarantine()
