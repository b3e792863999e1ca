"""The door: names a request, checks its route and key, and reads its body."""

import os
import re

from proxy.apis import conversation
from proxy.apis.errors import Code, ProxyError, no_such_route
from proxy.apis.http import Request
from proxy.apis.intent import Intent, read_intent
from proxy.apis.request_head import RequestHead
from proxy.apis.routes import CONTROL, OWN, UNKNOWN, Route, RouteTable
from proxy.config import Live
from proxy.engine.client import HOP_HEADER
from proxy.worker.access.cors import is_preflight
from proxy.worker.access.keys import CREDENTIAL_HEADERS, Keys
from proxy.worker.access.ownership import claim_ids
from proxy.worker.call import Call
from proxy.worker.incoming import Incoming
from proxy.worker.stream import Mode
from proxy.worker.uploads import Uploads

_USABLE_ID = re.compile(r"[\x21-\x7e]{1,200}")
_SET_BY_LIFELINE = frozenset({b"host", b"expect", b"accept-encoding", HOP_HEADER.encode()})
_WITH_CREDENTIALS = _SET_BY_LIFELINE | CREDENTIAL_HEADERS
# A compressed answer could hide a death.
_OWN_LINES = b"Accept-Encoding: identity\r\n%s: 1\r\n" % HOP_HEADER.encode()


class Admission:
    def __init__(self, live: Live) -> None:
        self.uploads = Uploads(live)
        self._live = live
        self._keys = Keys(live)
        self._spare_ids: list[str] = []
        self._routes = RouteTable(live.settings.routes.allow)

    def apply_new_settings(self) -> None:
        self._routes = RouteTable(self._live.settings.routes.allow)

    def resolve(self, head: RequestHead) -> tuple[str, Route]:
        """Its supposed root path, and its route."""
        is_tunnel = head.method == "CONNECT"  # Its body has no end.
        return ("", CONTROL) if is_tunnel else self._routes.resolve(head.path)

    def open_call(self, head: RequestHead) -> Call:
        """Never fails, so that even a refusal has an id and the right codec."""
        root, route = self.resolve(head)
        given = head.request_id
        call_id = given if given and _USABLE_ID.fullmatch(given) else self._new_id()
        outgoing = Request(head.method, head.target[len(root) :], b"", b"")
        call = Call(call_id, route, Intent(route.codec, stream=False, repeatable=True), outgoing, root)
        call.is_hop = HOP_HEADER in head.headers and self.allows_chaining
        return call

    @property
    def allows_chaining(self) -> bool:
        """Whether a sender may say that it is a Lifeline, and so take over the retries."""
        return self._live.settings.access.allow_chaining

    async def admit(self, call: Call, request: Incoming) -> None:
        """Raises ProxyError. Either way, the caller must `close_call`."""
        if call.route is UNKNOWN or call.route is OWN:
            raise no_such_route()
        if call.route is CONTROL:
            raise ProxyError(
                Code.ROUTE_NOT_ALLOWED,
                "Lifeline forwards only vLLM's inference and information routes. "
                "An operator can add this path to the setting routes.allow.",
            )
        head = request.head
        call.is_preflight = is_preflight(head)
        if call.route.needs_key and not call.is_preflight:
            self._check_key(call, request)
        if mode := head.headers.get("x-lifeline-resume"):
            call.resume_mode = _resume_mode(mode)
        if call.is_hop:
            call.resume_mode = Mode.OFF
        call.request.headers = self._outgoing_headers(call, head)
        needs_no_body = call.is_preflight or not call.route.needs_key
        call.request.body = b"" if needs_no_body else await self.uploads.read(call, request)
        if call.client is not None:
            call.id_suffix = claim_ids(call.request, call.client)
        call.intent = read_intent(call.route, head.content_type, call.request.body)
        if call.intent.is_unreadable and "content-encoding" in head.headers:
            # What it unpacks to would escape every limit.
            raise ProxyError(Code.BAD_REQUEST, "The body cannot be read. Send it without Content-Encoding.")
        if session := head.headers.get(self._live.settings.routing.session_header):
            call.intent.conversation = conversation.named(session.encode(errors="surrogateescape"))

    def close_call(self, call: Call) -> None:
        self.uploads.release(call)
        if call.client is not None:
            self._keys.leave(call.client)

    def _new_id(self) -> str:
        if not self._spare_ids:  # One system call for many.
            self._spare_ids = os.urandom(16 * 256).hex(" ", 16).split()
        return self._spare_ids.pop()

    def _check_key(self, call: Call, request: Incoming) -> None:
        call.client = client = self._keys.identify(request.head.headers)
        call.borrows_keys = client is not None or self._live.settings.access.lend_backend_keys
        call.authorization = None if call.borrows_keys else request.head.authorization
        call.line = client.name if client else request.remote or "?"
        if client is not None:
            self._keys.enter(client)

    def _outgoing_headers(self, call: Call, head: RequestHead) -> bytes:
        """A key that Lifeline checks is for Lifeline alone."""
        is_guarded = call.borrows_keys or self._live.credentials.clients
        passed = head.lines_without(_WITH_CREDENTIALS if is_guarded else _SET_BY_LIFELINE)
        if head.request_id is not None:
            return passed + _OWN_LINES
        return b"%sX-Request-Id: %s\r\n%s" % (passed, call.id.encode(), _OWN_LINES)


def _resume_mode(header: str) -> Mode:
    try:
        return Mode(header.strip().lower())
    except ValueError:
        message = f"The header x-lifeline-resume must be one of: {', '.join(Mode)}."
        raise ProxyError(Code.BAD_REQUEST, message) from None
