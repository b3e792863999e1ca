"""How one engine's runs have ended, and what follows for the next: its back-off and its fallbacks."""

import random
from time import monotonic

from proxy.config import RestartSettings
from proxy.control.supervise.fallbacks import Fallbacks
from proxy.diagnose.diagnosis import Diagnosis
from proxy.link.backend import Backend
from proxy.policy.restart import History, Plan, explain_failure, has_failed, plan_restart


class TrackRecord:
    def __init__(self, backend: Backend, settings: RestartSettings) -> None:
        self.can_roll_back = False  # Its command has yet to serve, and an earlier one is at hand.
        self._backend = backend
        self._settings = settings
        self._fallbacks = Fallbacks(settings.fallbacks if backend.supervised else {})
        self._history = History()
        self._served_at: float | None = None

    def note_serving(self) -> None:
        self._served_at, self.can_roll_back = monotonic(), False
        self._fallbacks.note_serving()

    def note_planned_end(self) -> None:
        self._history = History(self._history.ever_served or self._served_at is not None)
        self._served_at = None

    def note_death(self, cause: str, diagnosis: Diagnosis | None) -> list[str]:
        """Returns a sentence for each fallback that this puts in force or withdraws."""
        if self._served_at is None:
            self._history = self._history.after_failed_start(diagnosis)
        else:
            self._history = self._history.after_serving(monotonic() - self._served_at)
        self._served_at = None
        if changes := self._revise_fallbacks(cause):
            self._history = self._history.with_another_chance()
        self._backend.fallbacks = self._fallbacks.in_force
        return changes

    def carry_on(self, earlier: "TrackRecord") -> None:
        """For a backend that returns to a command that has served, with the fallbacks that it had."""
        self._fallbacks, self._history = earlier._fallbacks, History(ever_served=True)
        self._backend.fallbacks = self._fallbacks.in_force

    def forget_failures(self) -> None:
        self._history = History(self._history.ever_served)

    def plan(self, *, hopeless: bool) -> Plan:
        if self.can_roll_back:  # `failed` would end the requests that are held for it.
            return Plan(self._settings.backoff)
        return plan_restart(self._history, self._settings, random.random(), hopeless=hopeless)

    def explain_failure(self, last_ending: str, diagnosis: Diagnosis | None) -> str:
        return explain_failure(self._history, last_ending, diagnosis)

    def _revise_fallbacks(self, cause: str) -> list[str]:
        if self._fallbacks.count_death(cause):
            return [f"the fallback for {cause} is in force"]
        # Clients can bring a fallback on, so one that does not start must not leave the engine `failed`.
        if self._history.ever_served and has_failed(self._history, self._settings):
            return [
                f"the fallback for {each} is withdrawn: the engine never served with it"
                for each in self._fallbacks.withdraw_unproven()
            ]
        return []
