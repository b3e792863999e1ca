"""The three probes of one backend: /health, the engine's stats, and a canary request."""

import math
import re
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Any

from proxy.apis.choices import CHOICES
from proxy.apis.codec import EMBEDDINGS
from proxy.apis.failures import FailureKind, parse_object
from proxy.apis.hop import read_report
from proxy.apis.routes import Task
from proxy.config import HealthSettings
from proxy.engine.client import UNAUTHORIZED, EngineClient, NoReplyError, Reply
from proxy.engine.features import base_model
from proxy.link.backend import Backend
from proxy.policy.evidence import Canary, EngineStats, Health
from proxy.policy.sidecar import describe, health_behind
from proxy.policy.state import UP

_STATS_SERIES = re.compile(
    rb"\nvllm:(prompt_tokens_total|generation_tokens_total|(?:kv|gpu)_cache_usage_perc|engine_sleep_state"
    rb"|num_requests_running)(\{[^\n]*\})? ([0-9.e+-]+)"
)
_NO_KV_CACHE = re.compile(rb'\nvllm:cache_config_info\{[^\n]*\bnum_gpu_blocks="None"')
_CANARY_FORMS: dict[Task, tuple[str, dict[str, Any]]] = {
    Task.GENERATE: ("/v1/completions", {"prompt": "ping", "max_tokens": 1, "temperature": 0}),
    Task.EMBED: ("/v1/embeddings", {"input": "ping"}),
    Task.OTHER: ("/pooling", {"input": "ping"}),
}
_CANARY_OF_FAILURE = {
    FailureKind.DEAD: Canary.LOST,
    FailureKind.ABORTED: Canary.LOST,
    FailureKind.PAUSED: Canary.ASLEEP,
    FailureKind.ERROR: Canary.ERROR,
}
_CANARY_OF_REASON = {
    "engine_dead": Canary.LOST,
    "sleeping": Canary.ASLEEP,
    "probe_timeout": Canary.UNANSWERED,
}


class Probes:
    """Lasts for one life of an engine, since the next may be another release with other routes."""

    def __init__(self, backend: Backend, client: EngineClient, settings: HealthSettings) -> None:
        self.lacks_key = False  # The engine has refused a canary with Lifeline's own key.
        self._backend = backend
        self._client = client
        self._settings = settings
        self._absent: set[str] = set()
        self._first_error_at = math.inf
        self._patience = settings.hung_after

    async def health(self) -> tuple[Health, str]:
        try:
            reply = await self._client.ask(self._backend, "/health", self._settings.timeout)
        except NoReplyError as error:
            if error.local:
                return Health.UNKNOWN, "Lifeline is out of descriptors or memory"
            self._backend.report_sidecar(None)
            unreachable = Health.NO_ROUTE if error.no_route else Health.UNREACHABLE
            return Health.SILENT if error.timed_out else unreachable, f"/health {error}"
        health = {2: Health.OK, 5: Health.FAILING}.get(reply.status // 100, Health.ODD)
        report = read_report(parse_object(reply.body))
        self._backend.report_sidecar(report)
        if report is None:
            return health, f"/health answered {reply.status}"
        return health_behind(report, health), describe(report)

    async def stats(self) -> EngineStats | None:
        try:
            reply = await self._ask_if_present("/metrics", self._settings.timeout)
        except NoReplyError:
            return None
        stats = parse_stats(reply.body if reply and reply.status == 200 else b"")
        return replace(stats, asleep=stats.asleep or await self._says_it_sleeps())

    async def canary(self) -> Canary:
        # A request can crash a sleeping engine of an older release.
        if await self._says_it_sleeps():
            return Canary.ASLEEP
        if self._backend.state in UP:
            self._patience = self._settings.hung_after
        try:
            canary = await self._ask_for_one_token()
            return await self._ask_health_generate() if canary is Canary.INCONCLUSIVE else canary
        except NoReplyError as error:
            # Hanging up makes the engine drop its work, so a slow new engine would never finish one.
            if error.timed_out and self._backend.evidence.is_new:
                self._patience = max(self._patience, min(2 * self._patience, self._settings.startup_timeout))
            return Canary.INCONCLUSIVE if error.local else Canary.UNANSWERED

    async def _says_it_sleeps(self) -> bool:
        if sidecar := self._backend.sidecar:
            return sidecar.state == "sleeping"
        for name in ("is_sleeping", "is_paused"):
            with suppress(NoReplyError):
                reply = await self._ask_if_present(f"/{name}", self._settings.timeout)
                if reply and (parse_object(reply.body) or {}).get(name) is True:
                    return True
        return False

    async def _ask_health_generate(self) -> Canary:
        """It needs no key and suits any model. But a deadlocked scheduler passes it, so only a 503 counts."""
        reply = await self._ask_if_present("/health_generate", self._patience)
        failure = parse_object(reply.body) if reply and reply.status == 503 else None
        return _CANARY_OF_REASON.get(str((failure or {}).get("reason")), Canary.INCONCLUSIVE)

    async def _ask_for_one_token(self) -> Canary:
        backend = self._backend
        listing = await self._ask_with_a_key("/v1/models")
        model, _ = base_model(listing)
        if model is None or listing.status != 200:
            return Canary.INCONCLUSIVE
        for task in await self._likely_tasks():
            path, fields = _CANARY_FORMS[task]
            reply = await self._ask_with_a_key(path, {"model": model, **fields})
            failure = (EMBEDDINGS if task is Task.EMBED else CHOICES).read_body(reply.status, reply.body)
            if failure is not None and failure.relayed is not None:
                backend.report_sidecar(failure.relayed.engine)
            if failure is None and reply.status == 200:
                backend.task = backend.canary_task = task
                return Canary.FINISHED
            if failure is not None and failure.claims_death:
                return Canary.LOST
            if failure is not None and failure.kind is not FailureKind.REJECTED:
                canary = _CANARY_OF_FAILURE.get(failure.kind, Canary.INCONCLUSIVE)
                return self._weigh_error(task) if canary is Canary.ERROR else canary
        return Canary.INCONCLUSIVE

    async def _ask_with_a_key(self, path: str, body: dict[str, Any] | None = None) -> Reply:
        """Lifeline's own, or else that of a client whom the engine keeps waiting."""
        backend = self._backend
        reply = await self._client.ask(backend, path, self._patience, body)
        if reply.status not in UNAUTHORIZED:
            return reply
        self.lacks_key = True
        if (borrowed := backend.borrowed_key.authorization) is None:
            return reply
        return await self._client.ask_as(borrowed, backend, path, self._patience, body)

    async def _likely_tasks(self) -> list[Task]:
        """A request of the wrong kind can kill an old engine, so the first guess must be right."""
        # One that has finished before goes first: a stray embedding says nothing of generation.
        if known := [task for task in (self._backend.canary_task, self._backend.task) if task]:
            return list(dict.fromkeys(known))
        with suppress(NoReplyError):
            reply = await self._ask_if_present("/metrics", self._settings.timeout)
            # Those releases give an embedding model no KV cache.
            if reply and _NO_KV_CACHE.search(b"\n" + reply.body):
                return [Task.EMBED, Task.GENERATE, Task.OTHER]
        return list(_CANARY_FORMS)

    def _weigh_error(self, task: Task) -> Canary:
        """A model may fail every canary and still serve. Then only its clients' failures give one weight."""
        if task is self._backend.canary_task:
            return Canary.ERROR
        evidence = self._backend.evidence
        self._first_error_at = min(self._first_error_at, monotonic())
        clients_fail = evidence.must_generate or evidence.suspected_at > evidence.progress_at
        serves_anyway = evidence.progress_at > self._first_error_at
        return Canary.ERROR if clients_fail and not serves_anyway else Canary.INCONCLUSIVE

    async def _ask_if_present(self, path: str, timeout: float) -> Reply | None:
        if path in self._absent:
            return None
        reply = await self._client.ask(self._backend, path, timeout)
        if reply.status in (404, 405):
            self._absent.add(path)
        return reply


def parse_stats(exposition: bytes) -> EngineStats:
    counters, has_generated, asleep, is_running = [], False, False, False
    for name, labels, text in _STATS_SERIES.findall(b"\n" + exposition):
        with suppress(ValueError):
            value = float(text)
            if name == b"engine_sleep_state":
                asleep |= b'sleep_state="awake"' in labels and value == 0
            elif name == b"num_requests_running":
                is_running |= value > 0
            else:
                counters.append(value)
                has_generated |= name.endswith(b"_total") and value > 0
    return EngineStats(tuple(counters) or None, has_generated, asleep, is_running)
