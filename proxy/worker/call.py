"""One client request, and what has happened to it so far."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from time import monotonic

from proxy.apis.failures import Failure, FailureKind
from proxy.apis.http import Request
from proxy.apis.intent import Intent
from proxy.apis.routes import Route
from proxy.config.credentials import Client
from proxy.link.backend import VERDICT_WAIT, Backend
from proxy.link.pool import Pool
from proxy.policy.evidence import NEVER
from proxy.policy.health import Liveness, liveness
from proxy.policy.state import UP, State
from proxy.worker.routing.balancer import Place
from proxy.worker.stream import Mode

LARGE_BODY = 1024 * 1024


@dataclass(frozen=True, slots=True)
class Visit:
    """How far a request had come on an engine."""

    events: int = 0
    age: float = 0.0
    outlived: float = 0.0  # For how long after its arrival the engine was seen to make progress.


@dataclass(slots=True)
class FailedAttempt:
    """A failed attempt."""

    backend: Backend
    failure: Failure
    deaths_before: int
    at: float = field(default_factory=monotonic)
    visit: Visit = field(default_factory=Visit)

    @property
    def engine_died(self) -> bool:
        backend = self.backend
        return self.failure.kind is not FailureKind.DRAINED and (
            backend.deaths > self.deaths_before
            or backend.state not in UP
            or backend.evidence.health_failures > 0
        )

    @property
    def engine_lives(self) -> bool:
        return not self.engine_died and liveness(self.backend.evidence, self.at) is Liveness.ALIVE

    @property
    def was_acquitted(self) -> bool:
        return self.engine_lives or (self.backend.state is State.READY and not self.engine_died)

    def kind(self) -> FailureKind:
        """The failure in hindsight: probes since may have shown a death behind it, or that there was none."""
        kind = self.failure.kind
        if kind in (FailureKind.STALLED, FailureKind.BUSY):
            return kind
        if self.engine_died:
            return FailureKind.DEAD
        return FailureKind.ERROR if kind is FailureKind.DEAD and self.engine_lives else kind


@dataclass(slots=True, eq=False)
class Call:
    id: str
    route: Route
    intent: Intent
    request: Request
    root: str = ""  # The root path that it came under. `request` has only the rest.
    started: float = field(default_factory=monotonic)
    authorization: str | None = field(default=None, repr=False)
    resume_mode: Mode | None = None  # The client's choice, if it made one.
    client: Client | None = None
    id_suffix: bytes = b""  # At the engine, it marks the stored responses of this client.
    borrows_keys: bool = False  # It goes to each backend with that backend's key.
    line: str = "?"  # Whose turn in the queue it takes.
    is_hop: bool = False  # Its sender is another Lifeline, which does the retrying, holding and resuming.
    is_preflight: bool = False
    body_size: int = 0

    model: str | None = None  # After aliases and a fallback.
    fallback: str | None = None
    pinned: Pool | None = None
    may_go_anywhere: bool = False  # No backend lists its model, and one is to say so itself.
    find_pool: Callable[["Call"], Pool] = lambda _: Pool()
    place: Place | None = None

    backend: Backend | None = None  # The one that has it now, or had it last.
    attempts: int = 0
    free_attempts: int = 0  # Those that do not count against `retry.max_attempts`.
    setbacks: list[FailedAttempt] = field(default_factory=list)
    turned_away: list[Backend] = field(default_factory=list)  # Since the last attempt, at no cost of one.
    unfit: set[Backend] = field(default_factory=set)  # They lack its model, or a safe way to resume it.
    preferred: Backend | None = None  # It goes nowhere else while this one is available.
    went_to_broken_engine: bool = False  # As a suspect, so that this failure says nothing of it.
    fingerprint: str = ""  # Computed only once it has failed, or while some request is under suspicion.
    crowded_out: int = 0  # Failures for an engine's want of descriptors, which cost no attempt.
    waiting_since: float | None = None
    queued_since: float | None = None
    was_held: bool = False
    awaits_engine: bool = False  # It was held or its engine failed it, and no engine has taken it up since.
    saw_recovery_at: float = NEVER  # When it last saw an engine on its way back.
    first_output_at: float | None = None  # Once set, the client has part of the answer.
    ended: bool = False  # The whole answer was handed to the client's connection.
    status: int = 0
    outcome: str = "client_closed"

    @property
    def age(self) -> float:
        return monotonic() - self.started

    @property
    def pool(self) -> Pool:
        """The backends that could serve it, as things stand now."""
        return self.find_pool(self)

    @property
    def key_name(self) -> str | None:
        return self.client.name if self.client else None

    @property
    def may_wait(self) -> bool:
        return self.route.holds and not (self.is_hop or self.is_preflight)

    @property
    def is_safe_to_repeat(self) -> bool:
        return self.intent.repeatable or not self.attempts

    async def give_way(self) -> None:
        """Lets other streams go on between two passes over a large body."""
        if self.body_size > LARGE_BODY:
            await asyncio.sleep(0)

    def fit_backends(self) -> list[Backend]:
        available = self.pool.available()
        fit = [backend for backend in available if backend not in self.unfit] if self.unfit else available
        return [self.preferred] if self.preferred and self.preferred in fit else fit

    def authorization_for(self, backend: Backend) -> str | None:
        return backend.authorization if self.borrows_keys else self.authorization

    def request_for(self, backend: Backend, request: Request) -> Request:
        if self.root:
            request = replace(request, target=self.root.encode() + request.target)
        if not (self.borrows_keys and backend.authorization):
            return request
        line = b"Authorization: %s\r\n" % backend.authorization.encode()
        return replace(request, headers=request.headers + line)

    def note_setback(self, setback: FailedAttempt) -> None:
        self.setbacks.append(setback)
        self.awaits_engine |= setback.failure.kind is not FailureKind.BUSY
        self.free_attempts += setback.failure.kind in (FailureKind.BUSY, FailureKind.DRAINED)
        self.turned_away, self.waiting_since, self.queued_since = [], None, None

    def awaits_verdict_on(self, backend: Backend) -> bool:
        """Whether its last failure there is still unexplained. A slow death must cost only one attempt."""
        last, evidence = self.setbacks[-1] if self.setbacks else None, backend.evidence
        if last is None or last.backend is not backend or backend.state is not State.SUSPECT:
            return False
        is_same_trouble = backend.deaths == last.deaths_before and evidence.suspected_at <= last.at
        asked_at = evidence.canary_pending_since
        return is_same_trouble and asked_at is not None and monotonic() - asked_at > VERDICT_WAIT

    def turn_away(self, backend: Backend) -> None:
        self.awaits_engine = True
        self.turned_away = [*(other for other in self.turned_away if other is not backend), backend]

    def attempts_so_far(self) -> list[dict[str, str]]:
        return [{"backend": setback.backend.name, "failure": setback.kind()} for setback in self.setbacks]
