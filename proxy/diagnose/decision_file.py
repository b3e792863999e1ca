"""One Lifeline's quarantine and fallbacks, on disk. Every call blocks. Lifelines may share the directory."""

import hashlib
from pathlib import Path
from typing import Annotated

import msgspec

from proxy.diagnose.store import write_atomically

VERSION = 1  # Adding a field with a default needs no new version.
_MAX_BYTES = 8 * 1024 * 1024

_Time = Annotated[float, msgspec.Meta(ge=0)]  # Seconds since 1970.


class UnreadableError(Exception):
    """The message says why."""


class StoredEntry(msgspec.Struct):
    """A request in quarantine, without its body."""

    fingerprint: str
    route: str
    request_id: str
    cause: str
    incident: str | None
    since: _Time
    until: _Time
    commands: list[str]  # Digests.
    refused: Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class StoredFallback(msgspec.Struct):
    cause: str
    served_with: str | None  # A digest of its settings, if the engine has served with it.


class StoredBackend(msgspec.Struct):
    name: str
    command: str  # A digest of the command as it was written.
    fallbacks: list[StoredFallback]  # In the order in which they came into force.


class Stored(msgspec.Struct):
    version: int = VERSION
    quarantine: list[StoredEntry] = []
    backends: list[StoredBackend] = []


class _AnyVersion(msgspec.Struct):
    version: int


class DecisionFile:
    def __init__(self, state_dir: Path, owner: str) -> None:
        """`owner` tells this Lifeline from the others, and is the same at its next start."""
        self.path = state_dir / "decisions" / f"{digest(owner)[:24]}.json"

    def load(self) -> Stored:
        """Raises UnreadableError."""
        try:
            if not self.path.is_file():
                return Stored()
            with self.path.open("rb") as file:
                data = file.read(_MAX_BYTES)
            if (version := msgspec.json.decode(data, type=_AnyVersion).version) != VERSION:
                raise UnreadableError(f"its version is {version}, and this release reads {VERSION}")
            return msgspec.json.decode(data, type=Stored)
        except OSError as error:
            raise UnreadableError(error.strerror) from None
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise UnreadableError(f"it is damaged: {error}") from None

    def save(self, stored: Stored) -> None:
        """With nothing to keep there is no file. Raises OSError."""
        if stored.quarantine or stored.backends:
            self.path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.path.parent.mkdir(0o700, exist_ok=True)
            write_atomically(self.path, msgspec.json.encode(stored) + b"\n")
        elif self.path.exists():
            self.path.unlink()


def digest(value: object) -> str:
    """For what may hold a secret."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()
