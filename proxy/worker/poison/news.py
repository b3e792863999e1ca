"""What workers tell each other of their suspects.

Two releases hear each other during an upgrade. So a class keeps its name, and a new field has a default.
"""

from msgspec import Struct

from proxy.diagnose.diagnosis import Diagnosis
from proxy.policy.poison import Manner, Verdict

DeathId = tuple[int, int]  # Its backend's column, and its run.


class News(Struct, kw_only=True):
    """`NewsExchange.tell` fills these in."""

    worker: int = 0
    told_at: float = 0


class StrikeFacts(Struct):
    """See `Strike`."""

    death: DeathId
    arrived_at: float
    at: float
    age: float
    events: int
    is_early: bool
    seen_as: Manner


class AskForSuspects(News):
    """The sender is new, or may have missed something."""


class AllTold(News):
    """It ends the answer to that."""


class PastDeath(News):
    """See `Death`."""

    death: DeathId
    command: str
    confirmed_at: float
    diagnosis: Diagnosis | None
    incident: str | None
    is_explained: bool


class FailedLate(News):
    fingerprint: str
    strike: StrikeFacts | None  # None once the request has been answered.


class SuspectStruck(News):
    fingerprint: str
    route: str
    request_id: str
    key_name: str | None
    owner: int
    strikes: list[StrikeFacts]


class SuspectCopies(News):
    """Those at the sender."""

    fingerprint: str
    may_go_to: list[int] | None  # None if no client waits for one there.
    backend: int | None = None  # See `Place`.
    passes_at: float | None = None
    sent_at: float | None = None


class DeathJudged(News):
    death: DeathId
    accused: str | None
    rivals: list[str]


class TurnTaken(News):
    death: DeathId
    fingerprint: str


class SuspectClosed(News):
    fingerprint: str
    verdict: Verdict
    up_to: float  # The verdict says nothing of a later strike.
    explains: list[DeathId]
