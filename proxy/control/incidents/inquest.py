"""Follows one backend's runs, opens an incident when one ends, and settles its cause."""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from time import monotonic

from proxy.control.incidents.casebook import Casebook
from proxy.control.incidents.engine_run import EngineRun
from proxy.diagnose.catalogue import Catalogue
from proxy.diagnose.diagnosis import Diagnosis
from proxy.diagnose.incident import LINE_BYTES, MAX_EVIDENCE, NAME_BYTES, Incident, clip, new_id
from proxy.link.backend import Backend, Change
from proxy.policy.evidence import NEVER
from proxy.policy.state import UP, State

SETTLE_AFTER = 2.0  # The lines that explain a death can come after it is noticed.
LAST_WORDS_TIMEOUT, LONGEST_EXAMINATION = 1.0, 20.0
QUIET_PIPE, QUIET_SOURCE = 0.1, 0.5  # A file or a command lags more than a child's output.


class Inquest:
    def __init__(
        self,
        backend: Backend,
        catalogue: Catalogue,
        redact: Callable[[str], str],
        save: Callable[[Incident], None],
        announce: Callable[[Incident], None],
    ) -> None:
        self.casebook = Casebook(backend, save)
        self._backend = backend
        self._catalogue = catalogue
        self._redact = redact
        self._save = save
        self._announce = announce
        self._run = EngineRun(catalogue)
        self._evidence = backend.evidence  # The backend drops it before it announces a death.
        self._incident: Incident | None = None  # Set once this run has ended.
        self._settling: asyncio.TimerHandle | None = None
        self._is_retiring = False  # An operator is having the engine stopped.
        self._was_expected = False  # The end of this run is recorded, and alerts nobody.

    def saw_line(self, line: str) -> None:
        if self._is_retiring or (self._incident and self._settling is None):
            return  # Whatever follows a kill is its effect, and would be mistaken for the cause.
        if self._run.feed(line):
            self._review()

    def saw_exit(self, code: int) -> None:
        if self._run.exit_code is None:
            self._run.exit_code = code
            self._review()

    def saw_report(self, found: Diagnosis | None, *, on_purpose: bool) -> None:
        """From a sidecar, which reads the log in this Lifeline's place."""
        self._run.reported, self._run.was_reported_on_purpose = found, on_purpose
        self._review()
        if found and self._incident and self._settling is None:
            self._backend.diagnosis = found  # Its later starts are no incidents here.

    def note(self, sentence: str) -> None:
        self.casebook.note(self._redact(sentence))

    def on_change(self, change: Change) -> None:
        sentence = f"{change.new}: {change.reason}"
        self._is_retiring = change.is_planned_stop
        if self._is_retiring:
            self._run = EngineRun(self._catalogue)
            if change.old in UP:  # Requests that wait for it must not be told of an earlier death.
                self._backend.diagnosis = self._backend.incident = None
        elif self._incident is None and change.new in (State.DEAD, State.FAILED):
            self._open(change)
        elif change.new is State.STARTING or (change.new in UP and self._incident):
            self.settle()
            self._run, self._incident = EngineRun(self._catalogue), None
        if change.new in UP and change.old not in UP:
            self._evidence = self._backend.evidence
            self._run.mark_serving()
            self._backend.diagnosis = self._run.logged
            self.casebook.note_recovery(self._redact(sentence))
        else:
            self.note(sentence)

    async def await_last_words(self, *, is_child: bool) -> None:
        await self._backend.changed.until(lambda: not self._backend.is_examined, LONGEST_EXAMINATION)
        quiet, began = QUIET_PIPE if is_child else QUIET_SOURCE, monotonic()
        while self._settling and self._run.line_at > NEVER:
            until = min(max(self._run.line_at, began) + quiet, began + LAST_WORDS_TIMEOUT)
            if until <= monotonic():
                return
            await asyncio.sleep(until - monotonic())

    def settle(self) -> None:
        """From here on the cause does not change."""
        if self._settling and self._incident:
            self._settling.cancel()
            self._settling = None
            if not self._was_expected:
                self._announce(self._incident)

    def _settle_if_examined(self) -> None:
        if self._backend.is_examined:
            self._settling = asyncio.get_running_loop().call_later(SETTLE_AFTER, self._settle_if_examined)
        else:
            self.settle()

    def _open(self, change: Change) -> None:
        backend, at, now = self._backend, datetime.now(UTC), monotonic()
        down_since = (change.is_death and backend.down_since) or now
        self._incident = Incident(
            id=new_id(at),
            backend=clip(backend.name, NAME_BYTES),
            kind="death" if change.is_death else "failed_start",
            at=at - timedelta(seconds=now - down_since),
            noticed=clip(self._redact(change.reason), LINE_BYTES),
            hung=change.hung,
        )
        backend.incident, self._was_expected = self._incident.id, change.is_expected
        was_suspect = change.old is State.SUSPECT
        self.casebook.open(self._incident, self._evidence.suspected_at if was_suspect else now, down_since)
        self._settling = asyncio.get_running_loop().call_later(SETTLE_AFTER, self._settle_if_examined)
        self._run.drop_outlived(self._evidence.progress_at)
        backend.diagnosis = None
        self._review()

    def _review(self) -> None:
        backend, run, incident = self._backend, self._run, self._incident
        found = run.diagnosis()
        if incident is None:
            # A start keeps the last run's cause, for the errors of the requests that wait for it.
            backend.diagnosis = found or (None if backend.state in UP else backend.diagnosis)
            return
        if run.exit_code is not None:
            incident.exit_code, incident.signal = run.exit_code if run.exit_code >= 0 else None, run.signal
        if self._settling and found is None and backend.diagnosis:
            self.settle()  # The log has moved on to a run that someone else started.
        if self._settling:
            backend.diagnosis = found
            is_on_purpose = run.ended_on_purpose or (self._was_expected and found is None)
            backend.ended_on_purpose = incident.on_purpose = is_on_purpose
            self._describe(incident)
        self._save(incident)

    def _describe(self, incident: Incident) -> None:
        found = self._backend.diagnosis or self._catalogue.diagnose(
            "unknown", was_serving=self._run.has_served, evidence=()
        )
        incident.cause, incident.scope = clip(found.cause, NAME_BYTES), found.scope.value
        incident.title = clip(found.title, LINE_BYTES)
        incident.restart_helps = clip(found.restart_helps, LINE_BYTES)
        incident.remedy = clip(found.remedy, 4 * LINE_BYTES)
        incident.evidence = [clip(self._redact(line), LINE_BYTES) for line in found.evidence[-MAX_EVIDENCE:]]
