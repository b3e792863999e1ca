"""The live event stream. A reader that falls behind is dropped, and holds up nothing."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from aiohttp import web

from proxy.control.admin.replies import Code, RefusalError, encode
from proxy.control.admin.shapes import ActionEvent, IncidentSummary, StateEvent, Status
from proxy.diagnose.incident import Incident
from proxy.runtime.notifier import Notifier

TYPES = {"status": Status, "state": StateEvent, "incident": IncidentSummary, "action": ActionEvent}
MAX_READERS = 64
MAX_BACKLOG = 1024 * 1024
WRITE_TIMEOUT = 10.0
KEEPALIVE = 15.0
STATUS_EVERY, STATUS_SPACING = 1.0, 0.2


@dataclass(eq=False, slots=True)
class _Reader:
    types: frozenset[str]
    hang_up: Callable[[], None]
    backlog: bytearray = field(default_factory=bytearray)
    status: bytes = b""  # Only the newest is worth sending.
    changed: Notifier = field(default_factory=Notifier)


class Events:
    def __init__(self) -> None:
        self._readers: set[_Reader] = set()
        self._changed_incidents: dict[str, Incident] = {}
        self._is_status_stale = False
        self._changed = Notifier()

    def publish(self, kind: str, event: object) -> None:
        if readers := self._readers_of(kind):
            frame = _frame(kind, event)
            for reader in readers:
                reader.backlog += frame
                reader.changed.fire()
                if len(reader.backlog) > MAX_BACKLOG:
                    self._readers.discard(reader)
                    reader.hang_up()
        self.note_change()

    def note_incident(self, incident: Incident) -> None:
        """Each rescued request changes one, so they go out in batches."""
        if self._readers:
            self._changed_incidents[incident.id] = incident
            self.note_change()

    def hang_up(self) -> None:
        """Each reader must come back, and pass the guard again."""
        for reader in list(self._readers):
            reader.hang_up()

    def note_change(self) -> None:
        self._is_status_stale = True
        self._changed.fire()

    async def run(self, status: Callable[[], Status], refresh: Callable[[], Awaitable[None]]) -> None:
        """Until cancelled."""
        while True:
            await self._changed.until(lambda: self._is_status_stale, STATUS_EVERY if self._readers else None)
            changed, self._changed_incidents = self._changed_incidents, {}
            for incident in changed.values():
                self.publish("incident", IncidentSummary.of(incident))
            self._is_status_stale = False
            if self._readers_of("status"):
                await refresh()
                frame = _frame("status", status())
                for reader in self._readers_of("status"):
                    reader.status = frame
                    reader.changed.fire()
            await asyncio.sleep(STATUS_SPACING)

    async def stream(self, request: web.BaseRequest, status: Callable[[], Status]) -> web.StreamResponse:
        types = frozenset(",".join(request.query.getall("types", TYPES)).replace(" ", "").split(","))
        if not types <= TYPES.keys():
            raise RefusalError(Code.BAD_REQUEST, f"types takes any of {','.join(TYPES)}.")
        if len(self._readers) >= MAX_READERS:
            raise RefusalError(Code.TOO_MANY_READERS, f"The stream already has {MAX_READERS} readers.")
        response = web.StreamResponse(
            headers={"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}
        )
        if request.method == "HEAD" or request.transport is None:
            return response
        reader = _Reader(types, request.transport.abort)
        reader.status = _frame("status", status()) if "status" in types else b": connected\n\n"
        self._readers.add(reader)
        self.note_change()
        try:
            await response.prepare(request)
            await _pass_on(reader, response)
        except (TimeoutError, ConnectionError):
            reader.hang_up()
        finally:
            self._readers.discard(reader)
        return response

    def _readers_of(self, kind: str) -> list[_Reader]:
        return [reader for reader in self._readers if kind in reader.types]


async def _pass_on(reader: _Reader, response: web.StreamResponse) -> None:
    while True:
        await reader.changed.until(lambda: reader.backlog or reader.status, KEEPALIVE)
        data = bytes(reader.backlog) + reader.status
        reader.backlog, reader.status = bytearray(), b""
        async with asyncio.timeout(WRITE_TIMEOUT):
            await response.write(data or b": keepalive\n\n")


def _frame(kind: str, event: object) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (kind.encode(), encode(event))
