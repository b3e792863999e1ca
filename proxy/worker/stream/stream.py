"""A stream that may outlive its engines. It plans each leg, and remembers which methods have failed."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, Protocol

from proxy.apis.codec import Document
from proxy.apis.failures import EngineError, Failure, FailureKind, parse_object
from proxy.apis.http import Request
from proxy.apis.intent import Intent
from proxy.apis.nesting import UNREADABLE
from proxy.apis.routes import Route
from proxy.config import Live
from proxy.engine.client import EngineClient, NoReplyError
from proxy.engine.features import Features
from proxy.link.backend import Backend
from proxy.runtime.metrics import Metrics
from proxy.runtime.yielding import yield_if_large
from proxy.worker.features import FeatureCache
from proxy.worker.stream.ask import Api, Ask
from proxy.worker.stream.block_legs import MessagesLeg, ResponsesLeg
from proxy.worker.stream.choices_leg import ChoicesLeg, Plan
from proxy.worker.stream.continuation import Continuer
from proxy.worker.stream.extras import Extras
from proxy.worker.stream.leg import Leg, RecordingLeg, Terms
from proxy.worker.stream.methods import BEST, Method, Mode, Shape, safe_methods
from proxy.worker.stream.record import Record
from proxy.worker.stream.relay import Memory, Relay
from proxy.worker.stream.transcript import MismatchError

# How long the asking of an engine's features may delay a new stream, and one that needs them to go on.
FIRST_LEG_PATIENCE, RESUME_PATIENCE = 2.0, 60.0
CONSULT_TIMEOUT = 10.0
CONSULT_RETRIES = 4
_APIS = {api.value: api for api in Api}
_REQUEST_ID = re.compile(rb"(?im)^(x-request-id: .*?)\r$")


class Client(Protocol):
    """The request that a stream answers."""

    @property
    def route(self) -> Route: ...
    @property
    def intent(self) -> Intent: ...
    @property
    def resume_mode(self) -> Mode | None: ...

    def authorization_for(self, backend: Backend) -> str | None: ...


# Is told the method, the outcome, a detail, and the gap that the client saw.
OnResume = Callable[[str, str, str, float | None], None]


class Streams:
    def __init__(
        self, live: Live, feature_cache: FeatureCache, client: EngineClient, metrics: Metrics
    ) -> None:
        self.live = live
        self.feature_cache = feature_cache
        self.client = client

    def follow(self, client: Client, request: Request, memory: Memory, on_resume: OnResume) -> "Stream":
        """For any request: an engine may answer with events although none were asked for."""
        intent, settings = client.intent, self.live.settings
        api, mode = _APIS.get(client.route.label), client.resume_mode or Mode(settings.resume.mode)
        relay = partial(Relay, intent.codec, memory=memory, limit=settings.limits.max_answer_buffer)
        if not intent.stream:
            why = "It was passed on as it came."
        elif api is None or not intent.repeatable:
            why = "Streams of this kind cannot be resumed."
        elif mode is Mode.OFF:
            why = "Resuming is off."
        else:
            with suppress(*UNREADABLE):
                if not intent.is_unwieldy:
                    return _ResumableStream(self, client, Ask(api, request), mode, relay, on_resume)
            why = "Its request has too many values, or ones that Lifeline cannot read."
        return Stream(request, relay, why)


class Stream:
    """One that is passed on as it came, and cannot be resumed."""

    def __init__(self, request: Request, relay: Callable[[Leg], Relay], why: str) -> None:
        self._request = request
        self._relay = relay
        self._why = why

    def why_it_cannot_go_on(self) -> str | None:
        """Only meaningful once the client has part of the answer."""
        return self._why

    def could_go_on_at(self, backend: Backend) -> bool:
        return False

    async def next_leg(self, backend: Backend, *, has_begun: bool) -> Relay | None:
        """None if this backend has no safe way to go on. Raises NoReplyError."""
        request = self._request
        return self._relay(Leg(lambda: request))

    def takes_blame(
        self, relay: Relay, backend: Backend, failure: Failure | None, body: bytes | None
    ) -> bool:
        """Whether Lifeline's own request was at fault. `body` is that of an answer that was no stream."""
        return False

    def note_break(self, relay: Relay) -> None:
        """Its engine failed it."""

    def note_loss(self) -> None:
        """The client has part of the answer, and will get an error."""

    def close(self) -> None:
        pass


class _ResumableStream(Stream):
    def __init__(
        self,
        resumer: Streams,
        call: Client,
        ask: Ask,
        mode: Mode,
        relay: Callable[[Leg], Relay],
        on_resume: OnResume,
    ) -> None:
        self._resumer = resumer
        self._call = call
        self._ask = ask
        self._relay = relay
        self._on_resume = on_resume
        settings = resumer.live.settings
        max_kept, max_held = settings.resume.max_kept, settings.limits.max_answer_buffer // 2
        self._terms = Terms(Record(), mode, max_kept, max_held, self._on_first_output)
        self._legs = 0
        self._failed_consults = 0
        self._mismatched: set[Method] = set()
        self._refused: set[tuple[Backend, Method]] = set()
        self._added: list[str] = []  # The fields that the latest leg has, and the client did not send.
        self._adds_fields = True
        self._was_rewound = False

    def why_it_cannot_go_on(self) -> str | None:
        if why := self._terms.record.why_lost:
            return why
        if self._terms.record.sent_at is None:
            return "It was passed on unread."
        if self._methods(BEST):
            return None
        if self._mismatched:
            return "Another engine did not repeat what had been sent."
        if self._terms.mode is Mode.HOLD:
            return "No way to resume it is safe."
        return "No way to resume it is safe. The header x-lifeline-resume: hold protects such requests."

    def could_go_on_at(self, backend: Backend) -> bool:
        engine = self._resumer.feature_cache.known(backend) or Features()
        return self.why_it_cannot_go_on() is None and bool(self._methods(engine, backend))

    async def next_leg(self, backend: Backend, *, has_begun: bool) -> Relay | None:
        leg = await self._plan_leg(backend, has_begun)
        return self._relay(leg) if leg else None

    def takes_blame(
        self, relay: Relay, backend: Backend, failure: Failure | None, body: bytes | None
    ) -> bool:
        is_refusal = failure.kind is FailureKind.REJECTED if failure else body is not None
        if relay.method is None:
            return is_refusal and body is not None and self.withdraws_fields_after(backend, body)
        mismatch = relay.mismatch
        if is_refusal and not relay.events:
            mismatch = MismatchError("the engine refused the request", engine_refused=True)
        if mismatch:
            self.note_mismatch(backend, relay.method, mismatch)
        return bool(mismatch)

    async def _plan_leg(self, backend: Backend, has_begun: bool) -> Leg | None:
        self._legs += 1
        if not has_begun:
            if self._legs > 1:
                self._terms = replace(self._terms, record=Record())
            engine = await self._features(backend, FIRST_LEG_PATIENCE) if self._adds_fields else None
            await yield_if_large(self._ask.request.body)
            leg = self._from_the_start(engine or Features(), None)
            await yield_if_large(self._ask.request.body)
            return leg
        engine = await self._features(backend, RESUME_PATIENCE) or Features()
        for method in self._methods(engine, backend):
            if method is Method.REPLAY:
                return self._from_the_start(engine, method)
            try:
                return await self._from_the_cut(backend, engine, method)
            except MismatchError as error:
                self.note_mismatch(backend, method, error)
            except UNREADABLE:
                self.note_mismatch(backend, method, MismatchError("the request cannot be rewritten"))
        return None

    def note_mismatch(self, backend: Backend, method: Method, error: MismatchError) -> None:
        if error.engine_refused:
            self._refused.add((backend, method))
        else:
            self._mismatched.add(method)
        self._report(method, "refused" if error.engine_refused else "mismatch", str(error))

    def note_break(self, relay: Relay) -> None:
        leg = relay.leg
        if leg.method is not None and not leg.has_output:
            self._report(leg.method, "interrupted")
        self._was_rewound |= isinstance(leg, RecordingLeg) and leg.holds_output

    def note_loss(self) -> None:
        self._report(None, "lost")

    def close(self) -> None:
        """Breaks the cycle through its terms, which would keep the request in memory."""
        del self._terms

    def withdraws_fields_after(self, backend: Backend, refusal: bytes) -> bool:
        """Whether the engine refused what Lifeline added: another release took its place unnoticed."""
        message = EngineError.in_body(refusal).message
        if "extra_forbidden" not in message or not any(f"'{name}'" in message for name in self._added):
            return False
        self._adds_fields = False
        self._resumer.feature_cache.forget(backend)
        return True

    def _methods(self, engine: Features, backend: Backend | None = None) -> list[Method]:
        methods = safe_methods(self._ask, Shape.of(self._terms.record), engine)
        return [m for m in methods if m not in self._mismatched and (backend, m) not in self._refused]

    async def _features(self, backend: Backend, patience: float) -> Features | None:
        if not self._ask.can_be_continued:
            return None
        return await self._resumer.feature_cache.features(
            backend, self._call.authorization_for(backend), patience
        )

    def _from_the_start(self, engine: Features, method: Method | None) -> Leg:
        ask, terms = self._ask, self._terms
        if ask.api is Api.MESSAGES:
            return MessagesLeg(ask, terms, self._request_with({}, method), method)
        if ask.api is Api.RESPONSES:
            # A stored response must be found under the id that the client has.
            changes = {"request_id": terms.record.identity.get("id")} if method else {}
            return ResponsesLeg(ask, terms, self._request_with(changes, method), method)
        extras = Extras.choose(ask, engine)
        self._added = list(fields := extras.fields(ask))
        return ChoicesLeg(ask, terms, Plan(self._request_with(fields, method), engine, extras, method))

    async def _from_the_cut(self, backend: Backend, engine: Features, method: Method) -> Leg:
        ask = self._ask
        continuer = Continuer(ask, self._terms.record, engine, partial(self._consult, backend))
        continuation = await (continuer.by_tokens() if method is Method.TOKENS else continuer.by_text())
        extras, joint = Extras.choose(ask, engine), continuation.joint
        build = self._request_with(continuation.changes | extras.fields(ask), method, joint.is_redressed)
        return ChoicesLeg(ask, self._terms, Plan(build, engine, extras, method, joint))

    def _request_with(
        self, changes: dict[str, Any], method: Method | None, as_completion: bool = False
    ) -> Callable[[], Request]:
        request = self._ask.request
        if method is not None:
            changes = changes | {"model": self._model()} if self._model() else changes
            # Before 0.14, an engine refuses an id that it still has.
            headers = _REQUEST_ID.sub(rb"\1-%d\r" % self._legs, request.headers)
            request = replace(request, headers=headers)
        if as_completion:
            request = replace(request, target=request.target.replace(b"/chat/", b"/", 1))
        return lambda: request.with_body(self._ask.body_with(changes)) if changes else request

    def _model(self) -> Any:
        return self._ask.model or self._terms.record.identity.get("model")

    async def _consult(self, backend: Backend, path: str, fields: Document) -> Document:
        client, body = self._resumer.client, {"model": self._model(), **fields}
        authorization = self._call.authorization_for(backend)
        reply = await client.ask_as(authorization, backend, path, CONSULT_TIMEOUT, body)
        if reply.status >= 500 or reply.status == 429:
            self._failed_consults += 1
            if self._failed_consults <= CONSULT_RETRIES:
                raise NoReplyError(f"got {reply.status} from {path}")
        if reply.status != 200:
            raise MismatchError(f"{path} answered {reply.status}", engine_refused=True)
        return parse_object(reply.body) or {}

    def _on_first_output(self, leg: RecordingLeg) -> None:
        sent_at = self._terms.record.sent_at
        if leg.method is not None:
            self._report(leg.method, "ok", gap=sent_at and monotonic() - sent_at)
        elif self._was_rewound:
            self._report(Method.HOLD, "ok")

    def _report(
        self, method: Method | None, outcome: str, detail: str = "", gap: float | None = None
    ) -> None:
        self._on_resume(method or "none", outcome, detail, gap)
