"""The settings in force. Whatever reads them here at each use follows a reload."""

from dataclasses import dataclass, field

from proxy.config.credentials import Credentials
from proxy.config.settings import Settings


@dataclass(slots=True)
class Live:
    settings: Settings
    credentials: Credentials = field(default_factory=Credentials)

    def update(self, settings: Settings, credentials: Credentials) -> None:
        self.settings, self.credentials = settings, credentials
