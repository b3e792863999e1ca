"""The paths that Lifeline answers itself, on both ports."""

import asyncio
from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp import web

from proxy.config import Live
from proxy.control.sidecar import Sidecar
from proxy.engine.client import HOP_HEADER, EngineClient, NoReplyError
from proxy.engine.metrics import merge
from proxy.link.backend import Backend
from proxy.link.fleet import Fleet
from proxy.link.worker import Worker
from proxy.policy.state import UP
from proxy.runtime.metrics import Metrics

PATHS = ("/metrics", "/livez", "/readyz", "/health", "/livez/engine")
SCRAPE_TIMEOUT = 2.0
_EXPOSITION = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(frozen=True, slots=True)
class Endpoints:
    _live: Live
    _fleet: Fleet
    _worker: Worker
    _metrics: Metrics
    _client: EngineClient
    _sidecar: Sidecar | None

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path not in PATHS:
            return web.json_response({"detail": "Not Found", "paths": PATHS}, status=404)
        if request.method not in ("GET", "HEAD"):
            return web.json_response(
                {"detail": "Method Not Allowed"}, status=405, headers={"Allow": "GET, HEAD"}
            )
        if request.path == "/metrics":
            engines = await self._scrape_engines(request.headers.get("authorization"))
            return web.Response(body=self._metrics.render() + engines, headers={"Content-Type": _EXPOSITION})
        if request.path == "/livez":
            return web.json_response({"status": "ok"})
        if request.path == "/livez/engine":
            return self._answer_for_engine()
        fleet = self._fleet
        is_hop = HOP_HEADER in request.headers and self._live.settings.access.allow_chaining
        able = self._is_able(request)
        status = "shutting_down" if self._worker.draining else "ok" if able else "unavailable"
        states = {backend.name: backend.shown_state for backend in fleet.backends}
        body: dict[str, Any] = {"status": status, "backends": states}
        if is_hop:
            body["engine"] = msgspec.to_builtins(self._worker.report())
        return web.json_response(body, status=200 if status == "ok" else 503)

    def _is_able(self, request: web.BaseRequest) -> bool:
        fleet = self._fleet
        if request.path == "/readyz":
            return bool(fleet.available()) or fleet.is_recovering()
        # Another Lifeline sees a stall by itself, and would take a 503 for a death.
        if HOP_HEADER in request.headers:
            return bool(fleet.available())
        # A sidecar's Service has other pods, so the pod leaves it at the first doubt.
        return bool(fleet.ready()) if self._sidecar else fleet.is_serving()

    def _answer_for_engine(self) -> web.Response:
        if self._sidecar is None:
            return web.json_response({"detail": "Only a sidecar answers this. Set sidecar.dir."}, status=404)
        if self._sidecar.engine_may_live():
            return web.json_response({"status": "ok"})
        return web.json_response({"status": "unavailable"}, status=503)

    async def _scrape_engines(self, authorization: str | None) -> bytes:
        """Their own series, so that dashboards made for vLLM keep working. The probe key is never lent."""
        if authorization and not (authorization.isascii() and authorization.isprintable()):
            authorization = None
        several = len(self._fleet.backends) > 1

        async def scrape(backend: Backend) -> tuple[str | None, str]:
            try:
                reply = await self._client.ask_as(authorization, backend, "/metrics", SCRAPE_TIMEOUT, None)
            except NoReplyError:
                return None, ""
            text = reply.body.decode(errors="replace") if reply.status == 200 else ""
            return backend.name if several else None, text

        # Several engines that others start are scraped directly, and would be counted twice.
        sources = [b for b in self._fleet.backends if b.state in UP and (b.supervised or not several)]
        return merge(await asyncio.gather(*map(scrape, sources)))
