"""What the page can do in `lifeline demo` alone: stream an answer, and break the engine that writes it."""

import os
import signal
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from time import monotonic
from typing import Any

import aiohttp
import msgspec
from aiohttp import web

from proxy.control.admin.replies import Code, RefusalError
from proxy.control.fleet.replicas import Replicas
from proxy.control.workers import Workers
from proxy.policy.state import UP

QUESTION = {
    "model": "simulated",
    "messages": [{"role": "user", "content": "Tell me a long story."}],
    "temperature": 0,
    "max_tokens": 400,
    "ignore_eos": True,
}
_ORDERS = {
    "freeze": {"fault": "hang"},
    "crash": {"fault": "die", "cause": "RuntimeError: CUDA error: an illegal memory access was encountered"},
}
_ANSWER_TIMEOUT = aiohttp.ClientTimeout(total=600)
_ORDER_TIMEOUT = aiohttp.ClientTimeout(total=10)


class Demo:
    def __init__(self, replicas: Replicas, workers: Workers, url: str) -> None:
        """`url` is that of the main port."""
        self._replicas = replicas
        self._workers = workers
        self._url = url

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        """Events of `text` with the engine that wrote it, then one of `end` or `error`."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        with suppress(ConnectionResetError):
            async with aclosing(self._events()) as events:
                async for kind, data in events:
                    await response.write(b"event: %s\ndata: %s\n\n" % (kind, msgspec.json.encode(data)))
        return response

    async def break_engine(self, name: str, how: str) -> web.Response:
        if (replica := self._replicas.find(name)) is None or how not in ("kill", *_ORDERS):
            raise RefusalError(Code.NOT_FOUND, "There is no such engine, or no such way to break one.")
        backend, pid = replica.backend, replica.supervisor.driver.pid if replica.supervisor else None
        if backend.state not in UP or pid is None:
            raise RefusalError(Code.CONFLICT, f"{name} is down already.")
        self._workers.excuse_death(backend)
        await self._workers.catch_up()
        try:
            if how == "kill":
                os.kill(pid, signal.SIGKILL)
            else:
                async with aiohttp.ClientSession(timeout=_ORDER_TIMEOUT, raise_for_status=True) as http:
                    (await http.post(f"{backend.url}/sim/fault", json=_ORDERS[how])).release()
        except (OSError, aiohttp.ClientError):
            raise RefusalError(Code.CONFLICT, f"{name} is down already.") from None
        return web.json_response({"detail": f"{name} is broken."})

    async def _events(self) -> AsyncGenerator[tuple[bytes, dict[str, Any]], None]:
        """Asks through the main port like any client, once."""
        body = QUESTION | {"stream": True}
        failure, heard_at = "The stream was cut.", monotonic()
        backend, attempt = None, None
        try:
            async with (
                aiohttp.ClientSession(timeout=_ANSWER_TIMEOUT) as http,
                http.post(f"{self._url}/v1/chat/completions", json=body) as stream,
            ):
                async for chunk in _chunks(stream):
                    if chunk is None:
                        yield b"end", {}
                        return
                    if "error" in chunk:
                        failure = chunk["error"]["message"]
                        break
                    # The stream itself shows no trace of a resume.
                    if found := await self._workers.locate(stream.headers["x-request-id"]):
                        backend, attempt = found
                    if text := "".join(each["delta"].get("content") or "" for each in chunk["choices"]):
                        gap, heard_at = monotonic() - heard_at, monotonic()
                        yield (
                            b"text",
                            {"text": text, "gap": round(gap, 3), "backend": backend, "attempt": attempt},
                        )
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            failure = f"The request failed ({type(error).__name__})."
        yield b"error", {"detail": failure}


async def _chunks(stream: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any] | None]:
    """None stands for the stream's proper end."""
    if stream.status != 200:
        yield msgspec.json.decode(await stream.read())
        return
    async for line in stream.content:
        if line.startswith(b"data:"):
            yield None if line[5:].strip() == b"[DONE]" else msgspec.json.decode(line[5:])
