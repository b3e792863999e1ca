"""The settings in force. Whatever reads them here at each use follows a reload."""

import pickle
from dataclasses import dataclass, field, replace

from proxy.config.credentials import Credentials, with_contexts
from proxy.config.settings import Settings


@dataclass(slots=True)
class Live:
    settings: Settings
    credentials: Credentials = field(default_factory=Credentials)

    def update(self, settings: Settings, credentials: Credentials) -> None:
        self.settings, self.credentials = settings, credentials

    def pack(self) -> bytes:
        """For another of this Lifeline's processes that runs the same code. It holds secrets."""
        credentials = replace(self.credentials, tls=None, admin_tls=None, backend_tls=None)
        return pickle.dumps((self.settings, credentials))

    def unpack(self, packed: bytes) -> None:
        settings, credentials = pickle.loads(packed)
        self.update(settings, with_contexts(credentials, settings))
