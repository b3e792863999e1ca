"""The deaths that a request was present at, and whether they are enough to blame it. No I/O."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from proxy.diagnose.diagnosis import Diagnosis, Scope
from proxy.link.backend import Backend
from proxy.policy.evidence import Evidence
from proxy.policy.health import Liveness, liveness
from proxy.worker.call import Call

EVENTS_TO_PASS = 3  # A request can survive its prefill and kill the engine in its first step of decoding.
HEAD_START = 0.4
AT_ONCE = 0.5  # A SIGKILL comes from outside, so it points to a request only if it follows this closely.
MANY_DEATHS = 6
LIVES = (Liveness.ALIVE, Liveness.UNPROVEN)


class Manner(Enum):
    """How an engine failed. One request kills in one way."""

    HUNG = auto()
    KILLED = auto()  # It vanished without a word, as after a SIGKILL.
    CRASHED = auto()


class Verdict(StrEnum):
    SUSPECTED = "suspected"
    CLEARED = "cleared"
    UNTRIED = "untried"  # It waited too long for its turn, or its client never came back.
    QUARANTINED = "quarantined"


@dataclass(slots=True, eq=False)
class Death:
    """The end of one run of an engine. A request can fail long before it is confirmed."""

    backend: Backend
    command: str
    confirmed_at: float | None = None
    diagnosis: Diagnosis | None = None
    incident: str | None = None
    on_purpose: bool = False
    has_culprit: bool = False  # Such as a request that is now in quarantine, or a command that is gone.
    suspects: list["Suspect"] = field(default_factory=list)  # The open ones, in order of arrival.
    first_retry_at: float | None = None
    on_trial: "Suspect | None" = None
    is_judged: bool = False

    @property
    def is_explained(self) -> bool:
        found = self.diagnosis if self.confirmed_at else None
        is_own_fault = found and (found.scope is Scope.CONFIG or found.cause == "gpu_hardware_fault")
        return bool(self.on_purpose or self.has_culprit or is_own_fault)


@dataclass(frozen=True, slots=True, eq=False)
class Strike:
    death: Death
    arrived_at: float
    at: float
    age: float  # Of the request, when the engine stopped working.
    events: int = 0  # Of a stream.
    is_early: bool = True  # The engine had only just begun on it.
    seen_as: Manner = Manner.CRASHED  # By the request. The log and the exit may know better.
    evidence: Evidence | None = None  # Of an engine that may yet prove alive.

    @property
    def manner(self) -> Manner:
        found = self.death.diagnosis
        if self.seen_as is Manner.HUNG or found is None or found.cause == "unknown":
            return self.seen_as
        return Manner.KILLED if found.cause == "host_oom_kill" else Manner.CRASHED

    @property
    def stands(self) -> bool:
        lived_on = self.evidence is not None and liveness(self.evidence, self.at) in LIVES
        return not (lived_on or self.death.is_explained) and (
            self.is_early or self.manner is not Manner.KILLED
        )

    @property
    def survival_time(self) -> float:
        """An engine that lasts this long with the request has outlived it."""
        return 1.25 * self.age + 0.25

    def is_at_same_point(self, other: "Strike") -> bool:
        if min(self.events, other.events) >= EVENTS_TO_PASS:
            return abs(self.events - other.events) <= 1
        return self.age < other.survival_time and other.age < self.survival_time


@dataclass(slots=True, eq=False)
class Suspect:
    """A request with strikes, and every copy of it."""

    fingerprint: str
    route: str
    request_id: str
    key_name: str | None = None
    strikes: list[Strike] = field(default_factory=list)
    rivals: list["Suspect"] | None = None  # Once it is accused: those that may have done it instead.
    verdict: Verdict = Verdict.SUSPECTED
    calls: set[Call] = field(default_factory=set)  # The copies that clients now wait for.
    backend: Backend | None = None  # The one that has it now.
    passes_at: float | None = None  # If that one lives until then. Only for a request that is not streamed.

    @property
    def counted(self) -> list[Strike]:
        """The last strike that stands, and the earlier ones of the same manner."""
        standing = [strike for strike in self.strikes if strike.stands]
        return [strike for strike in standing if strike.manner is standing[-1].manner]


def accuse(death: Death, recent_deaths: Collection[Death]) -> None:
    """Gives `rivals` to the one among a death's suspects, if any, that has enough against it."""
    repeaters = {each: strikes for each in death.suspects if len(strikes := each.counted) > 1}
    # One that is not streamed may have passed its danger unseen.
    in_danger = [
        each for each, (*old, new) in repeaters.items() if any(new.age < s.survival_time for s in old)
    ]
    if not (candidates := in_danger or list(repeaters)):
        return
    accused = max(candidates, key=lambda each: (len(repeaters[each]), repeaters[each][0].arrived_at))
    if is_enough(repeaters[accused], recent_deaths, is_alone=len(candidates) == 1):
        came_later = death.suspects[death.suspects.index(accused) :]
        accused.rivals = list({*candidates, *came_later} - {accused})


def is_enough(strikes: list[Strike], recent_deaths: Collection[Death], *, is_alone: bool) -> bool:
    first, last = strikes[0], strikes[-1]
    if may_be_chance(strikes, recent_deaths):
        is_calm = _other_deaths(strikes, recent_deaths) <= MANY_DEATHS
        return len(strikes) >= (3 if is_calm and all(map(last.is_at_same_point, strikes)) else 4)
    # The others came after its head start, so a death that they caused would have come later.
    is_in_time = is_alone or last.age < first.age + HEAD_START / 2
    return len(strikes) > 2 or (first.is_early and last.is_early and is_in_time)


def may_be_chance(strikes: list[Strike], recent_deaths: Collection[Death]) -> bool:
    is_from_outside = any(strike.manner is Manner.KILLED and strike.age > AT_ONCE for strike in strikes)
    return is_from_outside or _other_deaths(strikes, recent_deaths) > 1


def _other_deaths(strikes: list[Strike], recent_deaths: Collection[Death]) -> int:
    return len(set(recent_deaths) - {strike.death for strike in strikes})
