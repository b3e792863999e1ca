"""A stream that may outlive its engines. It plans each leg, and remembers which methods have failed."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Protocol

from proxy.apis.codec import LegContext, ResumableCodec
from proxy.apis.failures import EngineError, Failure, FailureKind, MismatchError, parse_object
from proxy.apis.features import Features
from proxy.apis.http import Request
from proxy.apis.intent import Intent
from proxy.apis.nesting import UNREADABLE
from proxy.apis.parsed_request import Document
from proxy.apis.routes import Route
from proxy.config import Live
from proxy.engine.client import EngineClient, NoReplyError
from proxy.link.backend import Backend
from proxy.runtime.metrics import Metrics
from proxy.runtime.yielding import yield_if_large
from proxy.worker.features import FeatureCache
from proxy.worker.stream.continuation import Continuation, ContinuationBuilder
from proxy.worker.stream.leg import Leg, ResumableLeg
from proxy.worker.stream.methods import Method, Mode, safe_methods
from proxy.worker.stream.record import ResumeRecord
from proxy.worker.stream.relay import Relay
from proxy.worker.stream.splicer import Splicer

# How long finding out an engine's features may delay a new stream, and one that needs them to go on.
FIRST_LEG_WAIT, RESUME_WAIT = 2.0, 60.0
TOKENIZER_TIMEOUT = 10.0
TOKENIZER_RETRIES = 4
# What cannot be resumed at the most capable engine cannot be resumed anywhere.
_BEST_ENGINE, _UNKNOWN_ENGINE = Features(counts=True, returns_ids=True, chat_takes_ids=True), Features()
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


class Memory(Protocol):
    """A request's part of the bound on all that is kept of answers."""

    def may_record(self) -> bool: ...
    def set_kept(self, size: int) -> None: ...


# Is told the method, the outcome and a detail.
OnResume = Callable[[str, str, str], None]


class Streams:
    def __init__(self, live: Live, features: FeatureCache, client: EngineClient, metrics: Metrics) -> None:
        self.live = live
        self.features = features
        self.client = client
        self._counts = {"fast": 0, "parsed": 0}
        metrics.totals("stream_events", "Engines' events, fast or parsed.", "handling", self._counts)

    def follow(self, client: Client, request: Request, memory: Memory, on_resume: OnResume) -> "Stream":
        """For any request: an engine may answer with events although none were asked for."""
        intent, codec = client.intent, client.intent.codec
        if not intent.stream:
            why = "It was passed on as it came."
        elif (
            not isinstance(codec, ResumableCodec) or codec.path != client.route.label or not intent.repeatable
        ):
            why = "Streams of this kind cannot be resumed."
        elif (mode := client.resume_mode or Mode(self.live.settings.resume.mode)) is Mode.OFF:
            why = "Resuming is off."
        else:
            with suppress(*UNREADABLE):
                if not intent.is_unwieldy:
                    return _ResumableStream(self, client, codec, request, memory, mode, on_resume)
            why = "Its request has too many values, or ones that Lifeline cannot read."
        return Stream(lambda: self.relay(Leg(codec, lambda: request), memory), why)

    def relay(self, leg: Leg, memory: Memory) -> Relay:
        return Relay(leg, memory.set_kept, self.live.settings.limits.max_answer_buffer, self._counts)


class Stream:
    """One that is passed on as it came, and cannot be resumed."""

    def __init__(self, new_relay: Callable[[], Relay], why: str) -> None:
        self._new_relay = new_relay
        self._why = why

    def why_it_cannot_go_on(self) -> str | None:
        """Only meaningful once the client has part of the answer."""
        return self._why

    def could_go_on_at(self, backend: Backend) -> bool:
        return False

    async def next_relay(self, backend: Backend, *, has_output: bool) -> Relay | None:
        """None if this backend has no safe way to go on. Raises NoReplyError."""
        return self._new_relay()

    def adapt_if_own_mistake(
        self, relay: Relay, backend: Backend, failure: Failure | None, body: bytes | None
    ) -> bool:
        """Whether Lifeline's own request was at fault. `body` is that of an answer that was no stream."""
        return False

    def note_break(self, relay: Relay) -> None:
        """Its engine failed it."""

    def note_loss(self) -> None:
        """The client has part of the answer, and will get an error."""


class _ResumableStream(Stream):
    def __init__(
        self,
        streams: Streams,
        client: Client,
        codec: ResumableCodec,
        request: Request,
        memory: Memory,
        mode: Mode,
        on_resume: OnResume,
    ) -> None:
        self._streams = streams
        self._client = client
        self._codec = codec
        self._request = codec.request_type(request)
        self._mode = mode
        self._memory = memory
        self._on_resume = on_resume
        self._record = ResumeRecord(streams.live.settings, memory.may_record)
        self._legs = 0
        self._failed_posts = 0
        self._mismatched: set[Method] = set()
        self._refused: set[tuple[Backend, Method]] = set()
        self._added: Document = {}  # The fields that the latest leg has, and the client did not send.
        self._adds_fields = True
        self._was_rewound = False

    def why_it_cannot_go_on(self) -> str | None:
        if why := self._record.why_lost:
            return why
        if not self._record.has_sent:
            return "It was passed on unread."
        if self._methods(_BEST_ENGINE):
            return None
        if self._mismatched:
            return "Another engine did not repeat what had been sent."
        if self._mode is Mode.HOLD:
            return "No way to resume it is safe."
        return "No way to resume it is safe. The header x-lifeline-resume: hold protects such requests."

    def could_go_on_at(self, backend: Backend) -> bool:
        engine = self._streams.features.known(backend) or _UNKNOWN_ENGINE
        return self.why_it_cannot_go_on() is None and bool(self._methods(engine, backend))

    async def next_relay(self, backend: Backend, *, has_output: bool) -> Relay | None:
        self._legs += 1
        return await (self._resume(backend) if has_output else self._begin(backend))

    def adapt_if_own_mistake(
        self, relay: Relay, backend: Backend, failure: Failure | None, body: bytes | None
    ) -> bool:
        is_refusal = failure.kind is FailureKind.REJECTED if failure else body is not None
        if relay.method is None:
            return is_refusal and body is not None and self._withdraws_fields_after(backend, body)
        mismatch = relay.mismatch
        if is_refusal and not relay.events:
            mismatch = MismatchError("the engine refused the request", engine_refused=True)
        if mismatch:
            self._note_mismatch(backend, relay.method, mismatch)
        return bool(mismatch)

    def note_break(self, relay: Relay) -> None:
        if relay.method is not None and not relay.has_output:
            self._on_resume(relay.method, "interrupted", "")
        self._was_rewound |= relay.leg.withholds_output

    def note_loss(self) -> None:
        self._on_resume("none", "lost", "")

    async def _begin(self, backend: Backend) -> Relay:
        if self._legs > 1:
            self._record = ResumeRecord(self._streams.live.settings, self._memory.may_record)
        engine = await self._features(backend, FIRST_LEG_WAIT) if self._adds_fields else _UNKNOWN_ENGINE
        await yield_if_large(self._request.request.body)
        relay = self._leg(engine)
        await yield_if_large(self._request.request.body)
        return relay

    async def _resume(self, backend: Backend) -> Relay | None:
        engine = await self._features(backend, RESUME_WAIT)
        builder = ContinuationBuilder(self._request, self._record, engine, partial(self._post, backend))
        for method in self._methods(engine, backend):
            if method is Method.REPLAY:
                return self._leg(engine, method)
            try:
                continuation = await (builder.by_tokens() if method is Method.TOKENS else builder.by_text())
                return self._leg(engine, method, continuation)
            except MismatchError as error:
                self._note_mismatch(backend, method, error)
            except UNREADABLE:
                self._note_mismatch(backend, method, MismatchError("the request cannot be rewritten"))
        return None

    def _leg(self, engine: Features, method: Method | None = None, rest: Continuation | None = None) -> Relay:
        """Without `rest`, it begins at the start."""
        parsed, record = self._request, self._record
        added, request = parsed.added_fields(engine), parsed.request
        changes = self._added = added.fields
        if method is not None:
            changes = (rest.changes if rest else parsed.replay_changes(record.notes)) | changes
            changes |= {"model": self._model} if self._model else {}
            # Before 0.14, an engine refuses an id that it still has.
            headers = _REQUEST_ID.sub(rb"\1-%d\r" % self._legs, request.headers)
            request = replace(request, headers=headers, target=rest.target if rest else request.target)

        def build_request() -> Request:
            return request.with_body(parsed.body_with(changes)) if changes else request

        context = LegContext(parsed, engine, added, record.notes.copy(), method is not None, rest is not None)
        splicer = Splicer(self._codec, record, context, rest.rewriter if rest else None)
        leg = ResumableLeg(splicer, build_request, self._mode, method, self._on_first_output)
        return self._streams.relay(leg, self._memory)

    @property
    def _model(self) -> object:
        return self._request.model or self._record.model or None

    def _methods(self, engine: Features, backend: Backend | None = None) -> list[Method]:
        methods = safe_methods(self._request, self._record.delivered(), engine)
        return [m for m in methods if m not in self._mismatched and (backend, m) not in self._refused]

    async def _features(self, backend: Backend, wait: float) -> Features:
        """A request that can only be replayed needs none, and so gets no added fields."""
        if not self._request.can_be_continued:
            return _UNKNOWN_ENGINE
        key = self._client.authorization_for(backend)
        return await self._streams.features.get(backend, key, wait) or _UNKNOWN_ENGINE

    async def _post(self, backend: Backend, path: str, fields: Document) -> Document:
        key, body = self._client.authorization_for(backend), {"model": self._model, **fields}
        reply = await self._streams.client.ask_as(key, backend, path, TOKENIZER_TIMEOUT, body)
        if reply.status >= 500 or reply.status == 429:
            self._failed_posts += 1
            if self._failed_posts <= TOKENIZER_RETRIES:
                raise NoReplyError(f"got {reply.status} from {path}")
        if reply.status != 200:
            raise MismatchError(f"{path} answered {reply.status}", engine_refused=True)
        return parse_object(reply.body) or {}

    def _withdraws_fields_after(self, backend: Backend, refusal: bytes) -> bool:
        """Whether the engine refused what Lifeline added: another release took its place unnoticed."""
        message = EngineError.in_body(refusal).message
        if "extra_forbidden" not in message or not any(f"'{name}'" in message for name in self._added):
            return False
        self._adds_fields = False
        self._streams.features.forget(backend)
        return True

    def _note_mismatch(self, backend: Backend, method: Method, error: MismatchError) -> None:
        if error.engine_refused:
            self._refused.add((backend, method))
        else:
            self._mismatched.add(method)
        self._on_resume(method, "refused" if error.engine_refused else "mismatch", str(error))

    def _on_first_output(self, method: Method | None) -> None:
        if method is not None:
            self._on_resume(method, "ok", "")
        elif self._was_rewound:
            self._on_resume(Method.HOLD, "ok", "")
