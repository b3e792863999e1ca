"""Decides when a dead engine starts again. No I/O."""

from dataclasses import dataclass, replace

from proxy.config import RestartSettings
from proxy.diagnose.diagnosis import Diagnosis, Scope

STABLE_AFTER = 60.0  # An engine that served for this long starts with a clean record.


@dataclass(frozen=True, slots=True)
class History:
    ever_served: bool = False
    short_lives: int = 0  # Deaths since the engine last ran stably.
    failed_starts: int = 0  # Starts in a row that never served.
    config_cause: str | None = None  # What ended the last of them, if its scope is `config`.
    config_repeated: bool = False

    def after_serving(self, seconds: float) -> "History":
        return History(ever_served=True, short_lives=1 if seconds >= STABLE_AFTER else self.short_lives + 1)

    def after_failed_start(self, diagnosis: Diagnosis | None = None) -> "History":
        cause = diagnosis.cause if diagnosis and diagnosis.scope is Scope.CONFIG else None
        repeated = cause is not None and cause == self.config_cause
        return replace(
            self, failed_starts=self.failed_starts + 1, config_cause=cause, config_repeated=repeated
        )

    def with_another_chance(self) -> "History":
        """The engine's command has changed, so its failed starts say nothing of the next."""
        return History(self.ever_served, short_lives=max(self.short_lives, 1))


@dataclass(frozen=True, slots=True)
class Plan:
    delay: float
    failed: bool = False


def has_failed(history: History, settings: RestartSettings) -> bool:
    return history.config_repeated or history.failed_starts >= settings.max_failed_starts


def explain_failure(history: History, last_ending: str, diagnosis: Diagnosis | None) -> str:
    starts = f"{history.failed_starts} starts in a row never served; the last ended because {last_ending}"
    if diagnosis is None or diagnosis.cause == "unknown":
        return f"{starts}. See the engine's output"
    return f"{starts}. Cause: {diagnosis.title} ({diagnosis.cause}). Remedy: {diagnosis.remedy.rstrip('.')}"


def retry_delay(failed_calls: int, settings: RestartSettings, chance: float) -> float:
    """The wait before a driver's failed call is made again."""
    return min(settings.backoff * 2.0 ** min(failed_calls - 1, 30), settings.max_backoff) * (0.5 + chance / 2)


def plan_restart(
    history: History, settings: RestartSettings, chance: float, *, hopeless: bool = False
) -> Plan:
    """`chance` is uniform in [0, 1). It spreads out replicas that died together.

    Only starts that never served lead to `failed`, and clients cannot reach an engine that is starting.
    """
    jitter = 0.5 + chance / 2
    if hopeless or has_failed(history, settings):
        longest = settings.max_backoff if history.ever_served else settings.failed_backoff
        return Plan(min(longest, settings.failed_backoff) * jitter, failed=True)
    setbacks = history.short_lives + history.failed_starts
    if setbacks == 1 and history.ever_served:
        return Plan(min(settings.backoff, settings.max_backoff) * chance / 4)
    doublings = min(setbacks - 1 - history.ever_served, 30)
    return Plan(min(settings.backoff * 2.0**doublings, settings.max_backoff) * jitter)
