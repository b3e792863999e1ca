"""How long an engine's last starts took, on disk. Every call blocks. Lifelines may share the directory."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec

from proxy.diagnose.store import write_atomically

VERSION = 1  # Adding a field with a default needs no new version.
KEPT_STARTS, KEPT_ENGINES = 5, 1000
_MAX_BYTES = 4096


class _Record(msgspec.Struct):
    version: int
    seconds: list[Annotated[float, msgspec.Meta(ge=0, le=7 * 86400)]]


class StartTimes:
    """Starts that are alike share a key. It may hold a secret, so only its digest is written."""

    def __init__(self, state_dir: Path) -> None:
        self._directory = state_dir / "start-times"

    def load(self, key: str) -> list[float]:
        """Oldest first. Empty if the file is missing, damaged or of another version."""
        path = self._path(key)
        with suppress(OSError, ValueError, msgspec.DecodeError, RecursionError):
            if path.is_file():
                with path.open("rb") as file:
                    record = msgspec.json.decode(file.read(_MAX_BYTES), type=_Record)
                return record.seconds[-KEPT_STARTS:] if record.version == VERSION else []
        return []

    def save(self, key: str, seconds: list[float]) -> None:
        """Raises OSError."""
        self._directory.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._directory.mkdir(0o700, exist_ok=True)
        write_atomically(self._path(key), msgspec.json.encode(_Record(VERSION, seconds)) + b"\n")
        self._prune()

    def _path(self, key: str) -> Path:
        digest = hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()
        return self._directory / f"{digest[:24]}.json"

    def _prune(self) -> None:
        paths = list(self._directory.iterdir())
        if len(paths) > KEPT_ENGINES:
            with suppress(OSError):
                for path in sorted(paths, key=lambda path: path.stat().st_mtime)[:-KEPT_ENGINES]:
                    path.unlink()
