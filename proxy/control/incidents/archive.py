"""Keeps this run's incidents in memory, and has them written to disk without the event loop waiting."""

import asyncio
from collections.abc import Callable

from structlog.typing import FilteringBoundLogger

from proxy.diagnose.incident import Incident
from proxy.diagnose.store import IncidentStore
from proxy.runtime.isolation import notify
from proxy.runtime.notifier import Notifier
from proxy.runtime.threads import in_thread

FLUSH_TIMEOUT = 2.0
READ_TIMEOUT = 5.0
BATCH_WINDOW = 0.1  # Hundreds of rescued requests end within moments, and each changes a count.
RETRY_AFTER = 30.0


class Archive:
    def __init__(self, store: IncidentStore | None, max_count: int, log: FilteringBoundLogger) -> None:
        self.failures = 0
        self._listeners: list[Callable[[Incident], None]] = []
        self._store = store
        self._max_count = max_count
        self._log = log
        self._incidents: dict[str, Incident] = {}
        self._unsaved: set[str] = set()
        self._changes = self._tried = 0
        self._is_failing = self._is_urgent = False
        self._changed = Notifier()

    def subscribe(self, listener: Callable[[Incident], None]) -> None:
        """It is told of each change."""
        self._listeners.append(listener)

    def put(self, incident: Incident) -> None:
        """Call it again after each change."""
        self._incidents[incident.id] = incident
        self._unsaved.add(incident.id)
        if len(self._incidents) > self._max_count:
            self._unsaved.discard(self._incidents.pop(min(self._incidents)).id)
        self._changes += 1
        self._changed.fire()
        notify(self._listeners, incident)

    def of_this_run(self) -> list[Incident]:
        """Newest first."""
        return [self._incidents[name] for name in sorted(self._incidents, reverse=True)]

    async def find(self, incident_id: str) -> Incident | None:
        if incident_id in self._incidents or not (store := self._store):
            return self._incidents.get(incident_id)
        try:
            async with asyncio.timeout(READ_TIMEOUT):
                return await in_thread(lambda: store.load(incident_id))
        except TimeoutError:
            return None

    async def flush(self) -> None:
        """Returns once all changes so far are on disk, or the disk has failed or is too slow."""
        wanted = self._changes
        if self._tried < wanted:
            self._is_urgent = True
            self._changed.fire()
            await self._changed.until(lambda: self._tried >= wanted, FLUSH_TIMEOUT)

    async def incidents(self) -> list[Incident]:
        """Newest first: this run's, and those on disk if it answers in time."""
        found: list[Incident | None] = []
        if store := self._store:
            reading = in_thread(lambda: [store.load(name) for name in store.ids()[: self._max_count]])
            try:
                async with asyncio.timeout(READ_TIMEOUT):
                    found = await reading
            except TimeoutError:
                self._log.warning("cannot read incidents", directory=str(store.directory), reason="too slow")
        by_id = {incident.id: incident for incident in found if incident} | self._incidents
        return [by_id[name] for name in sorted(by_id, reverse=True)[: self._max_count]]

    async def run(self) -> None:
        """Until cancelled."""
        while True:
            await self._changed.until(
                lambda: self._tried < self._changes, RETRY_AFTER if self._unsaved else None
            )
            changes, self._is_urgent = self._changes, False
            await self._write_unsaved()
            self._tried = changes
            self._changed.fire()
            await self._changed.until(
                lambda: self._is_urgent, RETRY_AFTER if self._is_failing else BATCH_WINDOW
            )

    async def _write_unsaved(self) -> None:
        for name in sorted(self._unsaved, reverse=True):
            if name not in self._unsaved:
                continue
            self._unsaved.remove(name)
            try:
                await self._write(self._incidents[name])
            except OSError as error:
                self._unsaved |= {name} & self._incidents.keys()
                self._note_failure(error)
                return
            self._is_failing = False

    async def _write(self, incident: Incident) -> None:
        store, data = self._store, incident.encode()
        if store is None:
            raise OSError("this user has no home directory")
        await in_thread(lambda: store.save(incident.id, data))

    def _note_failure(self, error: OSError) -> None:
        self.failures += 1
        if not self._is_failing:
            self._log.warning(
                "cannot save incidents; they stay in memory. Check state_dir",
                directory=self._store and str(self._store.directory),
                reason=error.strerror or str(error),
            )
        self._is_failing = True
