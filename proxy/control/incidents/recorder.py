"""Turns each death into an incident, and tells the disk, the log, the metrics and the webhook."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

import aiohttp

from proxy.config import Settings
from proxy.control.incidents.archive import Archive
from proxy.control.incidents.inquest import Inquest
from proxy.control.incidents.stacks import dump_stacks, find_py_spy
from proxy.control.incidents.webhook import Webhook
from proxy.diagnose.catalogue import load_catalogue
from proxy.diagnose.incident import NAME_BYTES, STACK_BYTES, Incident, Stack, Suspect, clip
from proxy.diagnose.store import IncidentStore, default_state_dir
from proxy.link.backend import Backend, Change
from proxy.link.fleet import Fleet, Notice
from proxy.link.incidents import Encounter, Result
from proxy.policy.sidecar import describe, diagnosis_in
from proxy.policy.state import UP
from proxy.runtime.isolation import contained, keep_running, notify
from proxy.runtime.logs import Logs
from proxy.runtime.metrics import Metrics


class IncidentRecorder:
    def __init__(self, settings: Settings, fleet: Fleet, logs: Logs, session: aiohttp.ClientSession) -> None:
        """Build it before the fleet's other listeners, so that they find a death's cause on the backend."""
        self._logs = logs
        self._catalogue = load_catalogue(settings.diagnose.causes)
        self.line_listeners: list[Callable[[Backend, str], None]] = []
        self._inquests: dict[Backend, Inquest] = {}
        # A series that first appears at 1 has no increase for an alert to see.
        self.counts = dict.fromkeys(self._catalogue, 0)
        state_dir, limit = settings.state_dir or default_state_dir(os.environ), settings.incidents.max_count
        self.archive = Archive(IncidentStore(state_dir, limit) if state_dir else None, limit, logs.log)
        url = settings.incidents.webhook.get_secret_value() if settings.incidents.webhook else None
        if url:
            logs.keep_secret(url)  # Engines inherit the environment, and some print it.
        self.incident_listeners: list[Callable[[Backend, Incident], None]] = []  # Told once it is settled.
        self.webhook = Webhook(url, session, logs.log)
        fleet.subscribe(self._on_change)
        fleet.subscribe_to_notices(self._on_notice)

    def publish(self, metrics: Metrics) -> None:
        metrics.totals("incidents", "Deaths and failed starts, by cause.", "cause", self.counts)
        metrics.total("incident_save_failures", "Failed writes to state_dir.", lambda: self.archive.failures)
        metrics.total(
            "incident_webhook_failures",
            "Incidents that the webhook never took.",
            lambda: self.webhook.failures,
        )

    @asynccontextmanager
    async def at_work(self) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(keep_running(job)) for job in (self.archive.run, self.webhook.run)]
        try:
            yield
        finally:
            for inquest in self._inquests.values():
                inquest.settle()
            await asyncio.gather(self.archive.flush(), self.webhook.flush())
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    # The supervisor calls these four. A bug in the records must not keep an engine from its restart.

    def saw_line(self, backend: Backend, line: str) -> None:
        with contained():
            self._inquest(backend).saw_line(line)
        notify(self.line_listeners, backend, line)

    def saw_exit(self, backend: Backend, code: int) -> None:
        with contained():
            self._inquest(backend).saw_exit(code)

    def note(self, backend: Backend, event: str) -> None:
        with contained():
            self._inquest(backend).note(event)

    async def before_kill(self, backend: Backend, pid: int | None) -> None:
        with contained():
            inquest = self._inquest(backend)
            incident = inquest.casebook.latest
            await inquest.await_last_words(is_child=pid is not None)
            if incident and incident.hung and pid is not None and not incident.stacks:
                await self._add_stacks(inquest, incident, pid)
            inquest.settle()
            await self.archive.flush()

    def note_suspect(
        self, backend: Backend, request_id: str, fingerprint: str, verdict: str, key: str | None = None
    ) -> None:
        """Call it again when the verdict changes. The death need not be confirmed yet."""
        suspect = Suspect(*(clip(text, NAME_BYTES) for text in (request_id, fingerprint, verdict)))
        suspect.key = key
        self._inquest(backend).casebook.note_suspect(suspect)
        for inquest in self._inquests.values():
            inquest.casebook.revise_suspect(suspect)

    def count_request(self, result: Result, encounters: list[Encounter]) -> None:
        """Credits a request to the last death that it met."""
        for encounter in reversed(encounters):
            if inquest := self._inquests.get(encounter.backend):
                inquest.casebook.count_request(result, encounter)

    def count_wait(self, result: Result, backends: list[Backend], since: float) -> None:
        """Credits a request that found none of these backends ready to the latest of their incidents."""
        casebooks = [self._inquests[each].casebook for each in backends if each in self._inquests]
        for casebook in sorted(casebooks, key=lambda each: each.latest.id if each.latest else "")[::-1]:
            casebook.count_wait(result, since)

    def _inquest(self, backend: Backend) -> Inquest:
        if backend not in self._inquests:
            self._inquests[backend] = Inquest(
                backend,
                self._catalogue,
                self._logs.redact,
                self.archive.put,
                partial(self._announce, backend),
            )
        return self._inquests[backend]

    def _on_change(self, change: Change) -> None:
        self._inquest(change.backend).on_change(change)

    def _on_notice(self, backend: Backend, notice: Notice) -> None:
        if notice is Notice.JOINED:
            backend.sidecar_changed.watch(partial(self._on_report, backend))
        elif notice is Notice.FORGOTTEN:
            self._inquests.pop(backend, None)

    def _on_report(self, backend: Backend) -> None:
        if (report := backend.sidecar) is None:
            return
        inquest = self._inquest(backend)
        # One that still serves may be telling of one of its other engines.
        found = None if report.state == "ready" else diagnosis_in(report)
        inquest.saw_report(found, on_purpose=report.on_purpose and not report.is_in_service)
        if report.is_down and backend.state not in UP:
            inquest.note(describe(report))

    async def _add_stacks(self, inquest: Inquest, incident: Incident, pid: int) -> None:
        if (py_spy := find_py_spy()) is None:
            inquest.note("no stack dumps: py-spy is not installed")
            return
        stacks = await dump_stacks(py_spy, pid)
        incident.stacks = [
            Stack(each.pid, clip(self._logs.redact(each.dump), STACK_BYTES)) for each in stacks
        ]
        self.archive.put(incident)

    def _announce(self, backend: Backend, incident: Incident) -> None:
        self.counts[incident.cause] = self.counts.get(incident.cause, 0) + 1
        self._logs.log.error(
            "incident",
            backend=incident.backend,
            cause=incident.cause,
            title=incident.title,
            remedy=incident.remedy,
            noticed=incident.noticed,
            kind=incident.kind,
            incident=incident.id,
        )
        self.webhook.send(incident)
        notify(self.incident_listeners, backend, incident)
