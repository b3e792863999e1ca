"""A Triton cache directory for one replica, so that replicas do not race on its files."""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from proxy.control.supervise.stored import StoredCopy
from proxy.runtime.descriptor_store import DescriptorStore

MARKER = ".lifeline"
_MAX_WITH_ONE_NAME = 64


class TritonCache:
    """Kept between runs of Lifeline, since compiling takes minutes. A lock keeps a second Lifeline out."""

    def __init__(self, state_dir: Path | None, name: str, store: DescriptorStore | None = None) -> None:
        self.directory: Path | None = None
        self.stored = StoredCopy(store, "triton")  # Of the lock.
        # Not `triton`: an engine that was started in `state_dir` would import the folder.
        self._root = state_dir and state_dir.absolute() / "triton-caches"
        self._name = name.replace(":", "_")  # Compilers read a colon as the end of a path.
        self._lock: int | None = None  # None for a temporary directory.

    def claim(self) -> Path:
        """Raises OSError."""
        if self.directory is None:
            with suppress(OSError):
                self.directory = self._claim_lasting()
        if self.directory is None:
            self.directory = Path(tempfile.mkdtemp(prefix="lifeline-triton-"))
            (self.directory / MARKER).touch()
        return self.directory

    def adopt(self, directory: Path, lock: str | None) -> None:
        """`lock` is its name in the store. A directory whose lock is lost may be another's by now."""
        self._lock = self.stored.take(lock)
        if lock is None or self._lock is not None:
            self.directory = directory

    def clear(self) -> bool:
        """Blocks. Touches only a directory that Lifeline made, and follows no link out of it."""
        if self.directory is None or not _is_ours(self.directory):
            return False
        try:
            for entry in self.directory.iterdir():
                if entry.is_dir() and not entry.is_symlink():
                    shutil.rmtree(entry)
                elif entry.name != MARKER:
                    entry.unlink()
        except OSError:
            return False
        return True

    def release(self) -> None:
        if self._lock is not None:
            # At once: a successor may ask for it before the store has closed its copy.
            fcntl.flock(self._lock, fcntl.LOCK_UN)
            os.close(self._lock)
            self.stored.forget()
        elif self.directory is not None:
            shutil.rmtree(self.directory, ignore_errors=True)
        self.directory = self._lock = None

    def _claim_lasting(self) -> Path | None:
        if self._root is None:
            return None
        self._root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._root.mkdir(mode=0o700, exist_ok=True)
        for number in range(_MAX_WITH_ONE_NAME):
            directory = self._root / (f"{self._name}+{number}" if number else self._name)
            with suppress(FileExistsError):
                directory.mkdir(mode=0o700)
                (directory / MARKER).touch()
            if _is_ours(directory) and self._take_lock(directory):
                return directory
        return None

    def _take_lock(self, directory: Path) -> bool:
        lock = os.open(directory / MARKER, os.O_RDWR)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.stored.keep(lock)
        except OSError:
            os.close(lock)
            return False
        self._lock = lock
        return True


def _is_ours(directory: Path) -> bool:
    return not os.path.islink(directory) and os.path.isfile(directory / MARKER)  # noqa: PTH113, PTH114
