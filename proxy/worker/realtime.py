"""Carries the realtime WebSocket. A session lives in its engine, so it cannot outlive it."""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Any

import aiohttp
import msgspec
from aiohttp import WSCloseCode, WSMessage, WSMsgType, web
from yarl import URL

from proxy.apis.client_json import read_fields, read_text
from proxy.apis.errors import Code, ProxyError, internal_error
from proxy.apis.failures import EngineError, Failure, FailureKind, judge_error
from proxy.apis.http import header_text
from proxy.apis.intent import with_model
from proxy.apis.nesting import UNREADABLE
from proxy.config import Live
from proxy.engine.client import NoReplyError, host_header, server_hostname
from proxy.link.backend import Backend, Drain
from proxy.link.lease import Lease
from proxy.runtime.sockets import LOCAL_ERRNOS
from proxy.worker.call import Call, FailedAttempt
from proxy.worker.downstream import JSON, Answer, Downstream
from proxy.worker.giving_up import after_setback
from proxy.worker.incoming import FromAiohttp, Incoming
from proxy.worker.routing.router import Router
from proxy.worker.scheduler import Scheduler

MAX_MESSAGE = 16 * 1024 * 1024  # As in vLLM's server.
CLOSE_TIMEOUT = 1.0
PING_AFTER = 40.0  # The engine's own pings stop here. A client has half as long again to answer.
_LONGEST_UPDATE = 64 * 1024
_NO_SUCH_ROUTE = (403, 404)  # vLLM has the route only with a model that can use it.
_DATA = (WSMsgType.TEXT, WSMsgType.BINARY)
_ORDERLY = (WSCloseCode.OK, WSCloseCode.GOING_AWAY, WSCloseCode.POLICY_VIOLATION, WSCloseCode.MESSAGE_TOO_BIG)
_LOST = Failure(FailureKind.CUT, "the WebSocket closed")
_OF_THE_HANDSHAKE = ("sec-websocket-", "accept-encoding")

_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class _Line:
    """A session on one engine."""

    def __init__(self, backend: Backend, socket: aiohttp.ClientWebSocketResponse) -> None:
        self.backend = backend
        self.socket = socket
        self.deaths = backend.deaths
        self.failure: asyncio.Future[Failure] = asyncio.get_running_loop().create_future()
        # It has no task: a session may be silent for as long as its speaker is.
        self.lease = Lease(backend, self, None)

    def evict(self, failure: Failure) -> None:
        if not self.failure.done():
            self.failure.set_result(failure)

    def offer_move(self, reason: Failure) -> None:
        if reason.kind is FailureKind.DRAINED and Drain.LEAVING in self.backend.drains:
            self.evict(reason)


class Realtime:
    def __init__(self, live: Live, router: Router, picker: Scheduler, session: aiohttp.ClientSession) -> None:
        self.live = live
        self.router = router
        self.picker = picker
        self.session = session

    async def serve(self, call: Call, incoming: Incoming, client: Downstream) -> Answer | None:
        """The engine's refusal, or None once a session has ended. Raises ProxyError before one begins."""
        heartbeat = min(PING_AFTER, self.live.settings.limits.idle_timeout)
        socket = web.WebSocketResponse(
            timeout=CLOSE_TIMEOUT, heartbeat=heartbeat, compress=False, max_msg_size=MAX_MESSAGE
        )
        if not (isinstance(incoming, FromAiohttp) and socket.can_prepare(request := incoming.request)):
            raise ProxyError(Code.BAD_REQUEST, "This route takes only a WebSocket.")
        if model := request.query.get("model"):
            await self.router.ask_for(call, model)
        bridge = _Bridge(self, call, socket)
        try:
            await bridge.dial()
            client.upgrade(socket)
            await socket.prepare(request)
            await bridge.carry()
        except aiohttp.WSServerHandshakeError as error:
            return Answer(max(error.status, 400), JSON, b'{"detail":"The engine refused the WebSocket."}')
        finally:
            await bridge.hang_up()
        if bridge.client_has_stalled:
            call.outcome = "client_stalled"
            client.cut()
        return None


class _Bridge:
    def __init__(self, realtime: Realtime, call: Call, client: web.WebSocketResponse) -> None:
        self.client_has_stalled = False
        self._realtime = realtime
        self._settings = realtime.live.settings
        self._call = call
        self._client = client
        self._line: _Line | None = None

    async def dial(self) -> None:
        call, picker = self._call, self._realtime.picker
        while self._line is None:
            backend, slot = await picker.pick(call)
            call.backend = backend
            try:
                if await self._realtime.router.may_send(call, backend):
                    self._line = _Line(backend, await self._connect(backend))
                    call.attempts += 1
                else:
                    call.unfit.add(backend)
            except (aiohttp.ClientError, NoReplyError, OSError, TimeoutError) as error:
                self._note_refusal(backend, error)
            finally:
                if slot is not None:
                    slot.release()
                if self._line is None:
                    picker.leave(call, backend)

    async def carry(self) -> None:
        try:
            while (waiting := await self._relay()) is not None:
                await self._redial(waiting)
        except ProxyError as error:
            await self.hang_up()  # A client that is slow to hear it must not keep the seat.
            await self._fail(error)
        except asyncio.CancelledError:
            await _close(self._client, WSCloseCode.GOING_AWAY)
            raise
        except Exception:
            await self.hang_up()
            await self._fail(internal_error())
            raise

    async def hang_up(self) -> None:
        line, self._line = self._line, None
        if line is not None:
            line.lease.release()
            self._realtime.picker.leave(self._call, line.backend)
            await _close(line.socket, WSCloseCode.OK)

    def _note_refusal(self, backend: Backend, error: Exception) -> None:
        """Raises unless another try may do better."""
        call = self._call
        if isinstance(error, aiohttp.WSServerHandshakeError) and error.status < 500:
            call.unfit.add(backend)
            if error.status not in _NO_SUCH_ROUTE or call.unfit.issuperset(call.pool.backends):
                raise error
        elif getattr(error, "errno", None) in LOCAL_ERRNOS or getattr(error, "local", False):
            raise ProxyError(Code.OVERLOADED, "Lifeline has too many open connections.", 1)
        else:
            backend.report(Failure(FailureKind.UNREACHABLE, "no WebSocket could be opened"))
            call.turn_away(backend)

    async def _connect(self, backend: Backend) -> aiohttp.ClientWebSocketResponse:
        request = self._call.request_for(backend, self._call.request)
        lines = request.headers.split(b"\r\n")
        pairs = (header_text(line).split(": ", 1) for line in lines if line)
        headers = {name: value for name, value in pairs if not name.lower().startswith(_OF_THE_HANDSHAKE)}
        async with asyncio.timeout(self._settings.retry.connect_timeout):
            return await self._realtime.session.ws_connect(
                URL(backend.url + request.target.decode("latin-1"), encoded=True),
                headers=headers | host_header(backend),
                ssl=backend.tls or True,
                server_hostname=server_hostname(backend),
                max_msg_size=MAX_MESSAGE,
                timeout=aiohttp.ClientWSTimeout(ws_close=CLOSE_TIMEOUT),
            )

    async def _relay(self) -> str | None:
        """Returns the client's first message if that belongs on another engine. Raises ProxyError."""
        line = self._line
        assert line is not None
        tasks = [asyncio.create_task(self._carry_up(line)), asyncio.create_task(self._carry_down(line))]
        endings: list[asyncio.Future[Any]] = [*tasks, line.failure]
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        results = [task.result() for task in tasks if not task.cancelled()]
        if line.failure.done() and not self._client.closed:
            raise await self._explain(line)
        return next(filter(None, results), None)

    async def _carry_up(self, line: _Line) -> str | None:
        call = self._call
        while (message := await _receive(self._client)).type in _DATA:
            data = message.data
            if name := _model_in_update(data):
                if call.first_output_at is None:
                    await self._realtime.router.ask_for(call, name)
                model = self._realtime.live.settings.routing.aliases.get(name, name)
                data = with_model(data.encode(), model).decode()
                if call.first_output_at is None and line.backend not in call.pool.backends:
                    return data
            call.first_output_at = call.first_output_at or monotonic()
            if not await self._send(line.socket, data):
                line.evict(_LOST)
        return None

    async def _carry_down(self, line: _Line) -> None:
        while (message := await _receive(line.socket)).type in _DATA:
            if death := _death_in(message.data):
                line.evict(death)
                return
            if not await self._send(self._client, message.data):
                return
        if message.type is WSMsgType.CLOSE and message.data in _ORDERLY:
            await _close(self._client, message.data)
        else:
            line.evict(_LOST)

    async def _redial(self, first_message: str) -> None:
        await self.hang_up()
        self._call.unfit.clear()  # Or a model that has no such route would be waited for.
        try:
            await self.dial()
            assert self._line is not None
            await self._line.socket.receive(self._settings.retry.connect_timeout)  # A second greeting.
            await self._line.socket.send_str(first_message)
        except (aiohttp.ClientError, ConnectionError, TimeoutError):
            raise ProxyError(Code.ENGINE_ERROR, "The engine of this model refused the WebSocket.") from None
        self._call.first_output_at = monotonic()

    async def _send(self, socket: _Socket, data: str | bytes) -> bool:
        try:
            async with asyncio.timeout(self._settings.limits.send_timeout):
                await (socket.send_str(data) if isinstance(data, str) else socket.send_bytes(data))
        except (ConnectionError, TimeoutError) as error:
            self.client_has_stalled |= socket is self._client and isinstance(error, TimeoutError)
            return False
        return True

    async def _explain(self, line: _Line) -> ProxyError:
        backend, failure = line.backend, line.failure.result()
        if failure.kind is FailureKind.DRAINED:
            return ProxyError(Code.SHUTTING_DOWN, "The engine is leaving the fleet. Open a new session.")
        if backend.deaths == line.deaths:
            backend.report(failure)
        self._call.note_setback(FailedAttempt(backend, failure, line.deaths))
        await backend.await_verdict()
        return after_setback(self._call, "A realtime session cannot move.")

    async def _fail(self, error: ProxyError) -> None:
        call = self._call
        call.outcome = error.code.label
        # vLLM's own error event has the message under `error`.
        event = {"type": "error", "error": error.message, **error.fields(call.id, call.attempts_so_far())}
        await self._send(self._client, msgspec.json.encode(event).decode())
        code = WSCloseCode.SERVICE_RESTART if error.retryable else WSCloseCode.POLICY_VIOLATION
        await _close(self._client, code)


def _model_in_update(data: str | bytes) -> str | None:
    """vLLM's clients name their model only here, once the socket is open."""
    if not isinstance(data, str) or len(data) > _LONGEST_UPDATE or "session.update" not in data:
        return None
    try:
        event = read_fields(data.encode())
    except UNREADABLE:
        return None
    kind, model = (read_text(event.get(name, msgspec.Raw())) for name in ("type", "model"))
    return model if kind == "session.update" else None


def _death_in(message: str | bytes) -> Failure | None:
    """vLLM tells a session of its engine's death, and leaves the socket open."""
    if not isinstance(message, str) or '"processing_error"' not in message:
        return None
    failure = judge_error(EngineError.in_body(message.encode()), 500)
    return failure if failure and failure.claims_death else None


async def _receive(socket: _Socket) -> WSMessage:
    try:
        return await socket.receive()
    except ConnectionError:  # From the answer to a ping.
        return WSMessage(WSMsgType.CLOSED, None, None)


async def _close(socket: _Socket, code: int) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(CLOSE_TIMEOUT):
            await socket.close(code=code)
