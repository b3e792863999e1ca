"""What is known about one life of one engine. Times are monotonic; a probe is dated by its start."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

NEVER = -math.inf


class Health(Enum):
    UNKNOWN = auto()
    OK = auto()
    FAILING = auto()  # 5xx: the engine's own word.
    UNREACHABLE = auto()  # Refused or reset.
    NO_ROUTE = auto()  # The network failed, so the engine may be well.
    SILENT = auto()  # No answer in time.
    ODD = auto()  # Any other status: probably the wrong address or key.


class Canary(Enum):
    """How a request of Lifeline's own ended. No client can shape these answers."""

    NONE = auto()
    FINISHED = auto()
    LOST = auto()  # Aborted, or answered with a dead engine's message.
    ERROR = auto()
    UNANSWERED = auto()
    ASLEEP = auto()
    INCONCLUSIVE = auto()  # Refused, busy, or of a form that this model may not take.


@dataclass(frozen=True, slots=True)
class EngineStats:
    """The engine's own account of itself."""

    counters: tuple[float, ...] | None = None  # None without engine metrics.
    has_generated: bool = False
    asleep: bool = False
    is_running: bool = False  # It has requests in its batch.


@dataclass(slots=True)
class Evidence:
    born_at: float
    # Silence counts from here at the earliest: Lifeline may have been paused, or the engine asleep.
    watching_since: float = NEVER
    output_at: float = NEVER
    # After a death that /health did not show, only a finished request proves a return.
    must_generate: bool = False
    # A new engine can pass /health and die of any request, so a canary goes before the first client.
    is_new: bool = False
    # A driver may return before the old engine is gone. Until this time, failures may still be that one's.
    lingers_until: float | None = None

    health: Health = Health.UNKNOWN
    health_detail: str = ""
    health_at: float = NEVER
    health_failures: int = 0
    unhealthy_since: float = NEVER
    healthy_since: float = NEVER  # The start of the latest run of good answers.
    healthy_at: float = NEVER

    canary: Canary = Canary.NONE
    canary_at: float = NEVER
    canary_ended_at: float = NEVER
    canary_failures: int = 0  # In a row, with no progress between them.
    canary_pending_since: float | None = None  # The oldest canary that has had no answer, or only errors.
    # The start of the silence that a canary was sent to explain, until one does.
    canary_owed_since: float | None = None

    stats: EngineStats = EngineStats()
    stats_at: float = NEVER

    progress_at: float = NEVER
    backlog_at: float = NEVER  # The last progress that came from a stream whose reader had held it back.
    live_before_backlog: float = NEVER
    has_served: bool = False  # Whether a client has had output, as against a probe.
    stalled_at: float = NEVER  # When a silence was last seen to be more than a long queue.
    # The start of a stall with requests in the engine's batch. No client can hold a working batch still.
    stuck_since: float | None = None
    down_since: float | None = None  # The last progress, for as long as the engine is stalled.
    work: int = 0
    answering: int = 0  # The part of `work` that is in mid-answer.
    work_changed_at: float = NEVER  # When `work` last left or reached zero.

    suspected_at: float = NEVER
    death_claimed_at: float = NEVER
    health_wanted_at: float = NEVER
    canary_wanted_at: float = NEVER

    def add_work(self, change: int, answering: bool, now: float) -> None:
        if not self.work or not self.work + change:
            self.work_changed_at = now
        self.work += change
        self.answering += change if answering else 0

    @property
    def live_at(self) -> float:
        """The last progress that shows the engine alive. What waited in a socket may have outlasted it."""
        return self.live_before_backlog if self.progress_at == self.backlog_at else self.progress_at

    def record_backlog(self, now: float) -> None:
        self.live_before_backlog = self.live_at
        self.progress_at = self.backlog_at = now

    def silence(self, now: float) -> float:
        """For how long the engine has owed something and shown no progress."""
        return now - self.silent_since(now)

    def silent_since(self, now: float) -> float:
        since = self.work_changed_at if self.work else now
        for owed_since in (self.canary_owed_since, self.stuck_since if self.is_stuck else None):
            if owed_since is not None:
                since = min(since, owed_since)
        return max(since, self.progress_at, self.watching_since)

    @property
    def is_stuck(self) -> bool:
        """Whether the batch that stalled has yet to move, although its clients may have left."""
        return self.stuck_since is not None and self.stuck_since >= self.progress_at

    def successor(self, now: float, *, is_new: bool, must_generate: bool = False) -> "Evidence":
        """For the next life. The engine that answers then may still be the stuck one."""
        stuck_since = now if self.is_stuck else None
        return Evidence(born_at=now, is_new=is_new, must_generate=must_generate, stuck_since=stuck_since)

    def discount(self, start: float, end: float) -> None:
        """Lifeline saw nothing between these times, so they add nothing to the engine's silence."""
        was_stalled = self.stalled_at > start - self.silence(start)
        self.watching_since = end - max(self.silence(start), 0)
        if was_stalled:
            self.stalled_at = end
        if self.canary_pending_since is not None:
            self.canary_pending_since = min(self.canary_pending_since + end - start, end)

    @property
    def asleep(self) -> bool:
        return self.stats.asleep or self.canary is Canary.ASLEEP

    def record_stall(self, now: float) -> None:
        self.stalled_at, since = now, self.silent_since(now)
        if self.stats.is_running and self.stats_at > since:
            self.stuck_since = since

    def record_health(self, health: Health, detail: str, started: float) -> None:
        failed = health in (Health.FAILING, Health.UNREACHABLE, Health.NO_ROUTE)
        if health is Health.OK and self.healthy_since <= self.unhealthy_since:
            self.healthy_since = started
        if health is Health.OK:
            self.healthy_at = started
        self.is_new |= health is Health.UNREACHABLE
        if failed and not self.health_failures:
            self.unhealthy_since = started
        self.health_failures = self.health_failures + 1 if failed else 0
        self.health, self.health_detail, self.health_at = health, detail, started

    def record_canary_sent(self, now: float) -> None:
        self.canary_owed_since = now - self.silence(now)
        if self.canary_pending_since is None:
            self.canary_pending_since = now

    def record_canary(self, canary: Canary, started: float, now: float) -> None:
        failed = canary in (Canary.LOST, Canary.ERROR)
        earlier_failures = self.canary_failures if self.progress_at < self.canary_at else 0
        self.canary_failures = earlier_failures + 1 if failed else 0
        if canary is Canary.FINISHED:
            self.progress_at = now
        if not (failed or canary is Canary.UNANSWERED) or self.progress_at > started:
            self.canary_owed_since = self.canary_pending_since = None
        self.canary, self.canary_at, self.canary_ended_at = canary, started, now

    def record_stats(self, stats: EngineStats, started: float) -> None:
        # A difference from a reading older than the last progress would only repeat that news.
        comparable = self.stats_at >= self.progress_at and None not in (
            stats.counters,
            self.stats.counters,
        )
        if comparable and stats.counters != self.stats.counters:
            self.progress_at = started
        if not stats.is_running:
            self.stuck_since = None
        self.stats, self.stats_at = stats, started

    def record_no_stats(self, started: float) -> None:
        """A reading that failed says nothing of sleep, and leaves no counters to judge silence by."""
        self.stats, self.stats_at = replace(self.stats, counters=None), started
