"""The sidecar's side of the shared volume. Every call blocks, and none is fatal once it is prepared."""

import fcntl
import json
import os
import re
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from proxy.config.sidecar import SidecarSettings
from proxy.control.supervise.pod import hooks

CONNECT_TIMEOUT = 1.0
_EXIT_RECORD = re.compile(r"(\w+) (-?[0-9]{1,3})")


@dataclass(frozen=True, slots=True)
class Run:
    """The latest start of the engine's container."""

    boot: str = ""  # Empty before the first.
    is_alive: bool | None = None  # None if nothing has shown either.
    last_exit: tuple[str, int] | None = None  # A boot id, perhaps an earlier one, and its exit code.
    wants_drain: bool = False


class Volume:
    def __init__(self, path: Path, settings: SidecarSettings) -> None:
        self.path = path
        self.is_wrapped = settings.wrapper
        self._settings = settings

    def prepare(self, longest_drain: float) -> None:
        """Raises OSError."""
        limits = {"max_log": self._settings.max_log, "drain": longest_drain}
        self.write(hooks.LIMITS, json.dumps(limits))
        self.write(hooks.SCRIPT, Path(hooks.__file__).read_text(encoding="utf-8").rstrip())

    def read(self, name: str) -> str:
        return hooks.read(self.path / name)

    def write(self, name: str, text: str) -> None:
        """Raises OSError."""
        hooks.write(self.path / name, text)

    def remove(self, name: str) -> None:
        with suppress(OSError):
            (self.path / name).unlink()

    def look(self, before: Run) -> Run:
        boot, is_alive = self._look_at_lock(before) if self.is_wrapped else self._look_at_port(before)
        record = _EXIT_RECORD.fullmatch(self.read(hooks.EXIT))
        if record and record[1] == boot:
            is_alive = False
        last_exit = (record[1], int(record[2])) if record else None
        return Run(boot, is_alive, last_exit, bool(boot) and self.read(hooks.DRAIN) == boot)

    def _look_at_lock(self, before: Run) -> tuple[str, bool | None]:
        """An OOM kill takes the wrapper too, which then records no exit."""
        boot = ""
        try:
            with os.fdopen(os.open(self.path / hooks.BOOT, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:
                boot = (file.read(64) or b"").decode("ascii", "replace").strip()
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return boot, True
        except OSError:
            if not boot:  # Out of descriptors, perhaps, which says nothing of the engine.
                return before.boot, before.is_alive
        # Not every runtime shares locks between containers, so only one that was seen held can be missed.
        return boot, False if boot == before.boot and before.is_alive is not None else None

    def _look_at_port(self, before: Run) -> tuple[str, bool | None]:
        """Without the wrapper, a run lasts from the opening of the engine's port to its closing."""
        address = urlsplit(self._settings.engine)
        try:
            socket.create_connection((address.hostname, address.port or 0), CONNECT_TIMEOUT).close()
        except ConnectionRefusedError:
            return before.boot, False if before.boot else None
        except OSError:  # A frozen engine's backlog fills up.
            return before.boot, before.is_alive
        if before.is_alive:
            return before.boot, True
        boot = hooks.new_boot_id()
        with suppress(OSError):
            self.write(hooks.BOOT, boot)
        return boot, True
