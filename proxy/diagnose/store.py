"""Incidents on disk, one file each. Every call blocks. Several Lifelines may share the directory."""

import os
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from proxy.diagnose.incident import ID, MAX_BYTES, Incident, decode

_DRAFT = ".draft-"
_ABANDONED_AFTER = 3600.0  # A younger draft may be another Lifeline's.


def default_state_dir(environ: Mapping[str, str]) -> Path | None:
    """None for a user without a home, as in some containers."""
    home = environ.get("HOME") or os.path.expanduser("~")  # noqa: PTH111 - Path's own raises.
    for base in (Path(environ.get("XDG_STATE_HOME", "")), Path(home, ".local", "state")):
        if base.is_absolute():  # The XDG specification says to ignore a relative one.
            return base / "lifeline"
    return None


def write_atomically(path: Path, data: bytes) -> None:
    """A reader sees the old file or the new one, never a part. Raises OSError."""
    descriptor, draft = tempfile.mkstemp(prefix=_DRAFT, dir=path.parent)  # Its mode is 0600.
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


class IncidentStore:
    def __init__(self, state_dir: Path, max_count: int) -> None:
        self.directory = state_dir / "incidents"
        self._max_count = max_count

    def save(self, incident_id: str, data: bytes) -> None:
        """Raises OSError."""
        self._make_directory()
        write_atomically(self._path(incident_id), data)
        self._prune()

    def ids(self) -> list[str]:
        """Newest first."""
        try:
            paths = list(self.directory.iterdir())
        except OSError:
            return []
        return sorted((p.stem for p in paths if p.suffix == ".json" and ID.fullmatch(p.stem)), reverse=True)

    def load(self, incident_id: str) -> Incident | None:
        """None if there is no such incident, or it cannot be read."""
        path = self._path(incident_id)
        try:
            if not (ID.fullmatch(incident_id) and path.is_file()):
                return None
            with path.open("rb") as file:
                return decode(file.read(MAX_BYTES))
        except OSError:
            return None

    def _path(self, incident_id: str) -> Path:
        return self.directory / f"{incident_id}.json"

    def _make_directory(self) -> None:
        self.directory.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.directory.mkdir(0o700, exist_ok=True)
        with suppress(OSError):  # Some mounts have no modes, and a volume may have another owner.
            self.directory.chmod(self.directory.stat().st_mode & 0o700)

    def _prune(self) -> None:
        for incident_id in self.ids()[self._max_count :]:
            with suppress(OSError):
                self._path(incident_id).unlink()
        for draft in self.directory.glob(f"{_DRAFT}*"):
            with suppress(OSError):
                if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER:
                    draft.unlink()
