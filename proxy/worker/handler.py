"""The handler of the API: every request ends in an answer or a structured error, and is recorded once."""

import asyncio
from typing import Any

from aiohttp import web

from proxy.apis.errors import Code, ProxyError, internal_error
from proxy.apis.failures import EngineError
from proxy.apis.hop import Report
from proxy.apis.routes import REALTIME
from proxy.config import Live
from proxy.link.reporter import HopReporter
from proxy.runtime.descriptors import Descriptors
from proxy.runtime.notifier import Notifier
from proxy.worker.access.cors import Cors
from proxy.worker.admission import Admission
from proxy.worker.buffers import Buffers
from proxy.worker.call import Call
from proxy.worker.dispatch import Dispatcher
from proxy.worker.downstream import JSON, Answer, Downstream
from proxy.worker.giving_up import fields_for_a_hop
from proxy.worker.incoming import Incoming
from proxy.worker.realtime import Realtime
from proxy.worker.recorder import Recorder
from proxy.worker.routing.router import Router
from proxy.worker.tracing.tracer import Tracer

LAST_WORDS_TIMEOUT = 1.0
_PREFLIGHT_ANSWER = Answer(200, [(b"Content-Type", b"text/plain; charset=utf-8")], b"OK")
# Another model may do better than these. It would not help against the client's own mistake.
_GROUNDS_TO_FALL_BACK = frozenset(
    {Code.ENGINE_DEAD, Code.ENGINE_STALLED, Code.ENGINE_ERROR, Code.ENGINE_RESTARTING, Code.ENGINE_FAILED}
    | {Code.NO_HEALTHY_BACKEND, Code.OVERLOADED, Code.MODEL_NOT_FOUND}
)


class Gateway:
    def __init__(
        self,
        live: Live,
        router: Router,
        dispatcher: Dispatcher,
        realtime: Realtime,
        cors: Cors,
        reporter: HopReporter,
        recorder: Recorder,
        tracer: Tracer | None,
        buffers: Buffers,
        descriptors: Descriptors,
    ) -> None:
        self.draining = False
        self.in_flight = 0
        self.door = Admission(live)
        self.cors = cors
        self._live = live
        self._router = router
        self._reporter = reporter
        self._dispatcher = dispatcher
        self._realtime = realtime
        self._recorder = recorder
        self._tracer = tracer
        self._buffers = buffers
        self._descriptors = descriptors
        self._serving: set[asyncio.Task[Any] | None] = set()
        self._is_ending = False
        self._loop = asyncio.get_running_loop()
        self._idle = Notifier()

    async def handle(self, request: Incoming) -> web.StreamResponse:
        call = self.door.open_call(request.head)
        client = Downstream(request, call, self._live.settings, self.cors, self._buffers, self._descriptors)
        self.in_flight += 1
        try:
            try:
                if self._tracer is not None:
                    self._tracer.begin_request(call, request.head.headers)
                self._deliver(call, client, await self._serve(call, client, request))
            except ProxyError as error:
                if not self.draining:
                    await self.cors.prepare(request.head)
                self._fail(call, client, error)
            except Exception as error:  # noqa: BLE001 - even a bug here must not be an opaque 500.
                self._recorder.crashed(call, error)
                self._fail(call, client, internal_error())
            return await client.finish()
        finally:
            client.close()
            self.door.close_call(call)
            # SDKs hang up as soon as they read the last event.
            if call.ended and call.outcome == "client_closed":
                call.outcome = "ok" if call.status < 400 else "client_error"
            self._recorder.finished(call)
            self.in_flight -= 1
            if self.draining:
                self._idle.fire()
            if self._tracer is not None:
                self._tracer.end_request(call)

    def report(self) -> Report:
        return self._reporter.report(is_stopping=self.draining)

    async def drain(self, timeout: float) -> None:
        """Refuses new requests, and waits for those in flight."""
        self.draining = True
        await self._idle.until(lambda: not self.in_flight, timeout)

    async def end_all(self) -> None:
        """Ends what is still in flight with `shutting_down`."""
        if not self._is_ending:
            self._is_ending = True
            for task in filter(None, self._serving):
                task.cancel()
        await self.drain(LAST_WORDS_TIMEOUT)

    def reopen(self) -> None:
        """After a drain that no exit has followed."""
        self.draining = self._is_ending = False

    async def _serve(self, call: Call, client: Downstream, request: Incoming) -> Answer | None:
        if self.draining:
            raise ProxyError(Code.SHUTTING_DOWN, "Lifeline is shutting down.", 1)
        if self.in_flight > self._descriptors.max_clients:
            message = "Lifeline has as many requests as its limit on open files allows."
            raise ProxyError(Code.OVERLOADED, message, 1)
        self._serving.add(task := asyncio.current_task(self._loop))
        client.task = task
        try:
            await self.door.admit(call, request)
            if call.intent.stream:
                client.expect_events()
            if answer := await self._router.route(call):
                await self.cors.prepare(request.head)
                return answer
            if call.is_preflight:
                return await self._answer_preflight(call, client)
            if call.route is REALTIME:
                return await self._realtime.serve(call, request, client)
            try:
                return await self._dispatcher.dispatch(call, client)
            except ProxyError as error:
                await self._fall_back(call, error)
            return await self._dispatcher.dispatch(call, client)
        except asyncio.CancelledError:
            if task is None or not (self._is_ending or client.interruption) or task.uncancel():
                raise
            if client.interruption:
                raise client.interruption from None
            if call.ended:
                return None
            message = "Lifeline shut down before the answer was complete."
            raise ProxyError(Code.SHUTTING_DOWN, message, 1, call.is_safe_to_repeat) from None
        finally:
            self._serving.discard(task)
            client.task = None

    async def _fall_back(self, call: Call, error: ProxyError) -> None:
        """Raises ProxyError if the request cannot."""
        if error.code not in _GROUNDS_TO_FALL_BACK or not self._router.can_fall_back(call):
            await self._router.explain_absence(call)
            raise error
        self._router.fall_back(call)
        self._recorder.fell_back(call, error.code.label)

    async def _answer_preflight(self, call: Call, client: Downstream) -> Answer | None:
        """If this failed, a browser would never send the request that could be held."""
        try:
            return (
                await self._dispatcher.dispatch(call, client)
                if self.cors.follows_engines
                else _PREFLIGHT_ANSWER
            )
        except ProxyError:
            return _PREFLIGHT_ANSWER

    def _deliver(self, call: Call, client: Downstream, answer: Answer | None) -> None:
        call.ended = True
        if answer is None:
            return
        if client.response is None:
            client.answer(answer)
        elif answer.status < 400:
            raise ProxyError(Code.ENGINE_ERROR, "The engine answered a streamed request without a stream.")
        else:
            # Keep-alives have spent the status, so the engine's refusal goes out as an event.
            error = EngineError.in_body(answer.body)
            fields = {"message": error.message, "param": None, "code": answer.status, "request_id": call.id}
            client.send_events(call.intent.codec.error_event(answer.status, fields, client.last_write))
            call.outcome = "client_error"

    def _fail(self, call: Call, client: Downstream, error: ProxyError) -> None:
        call.outcome = error.code.label
        codec, status = call.intent.codec, error.code.status
        fields = error.fields(call.id, call.attempts_so_far())
        if call.is_hop:
            fields |= fields_for_a_hop(call, error, self.report())
        if client.response is None:
            client.answer(Answer(status, JSON, codec.error_body(status, fields)), error.headers())
        elif client.carries_events:
            client.send_events(codec.error_event(status, fields, client.last_write))
        elif not client.is_closed:
            client.cut()
