"""Checks clients' keys, and counts the requests that each has open."""

from collections import Counter

from multidict import CIMultiDictProxy

from proxy.apis.errors import Code, ProxyError
from proxy.config import Live
from proxy.config.credentials import Client, digest

CREDENTIAL_HEADERS = frozenset({b"authorization", b"x-api-key"})


class Keys:
    def __init__(self, live: Live) -> None:
        self._live = live
        self._open: Counter[str] = Counter()

    def identify(self, headers: CIMultiDictProxy[str]) -> Client | None:
        """None if no key is needed. Raises ProxyError."""
        clients = self._live.credentials.clients
        if not clients:
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        for key in given:
            if client := clients.get(digest(key.strip())):
                return client
        problem = "This API key is not valid." if any(given) else "This request has no API key."
        advice = "Send one as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise ProxyError(Code.UNAUTHORIZED, f"{problem} {advice}")

    def enter(self, client: Client) -> None:
        """Raises ProxyError. Either way, the caller must `leave`."""
        self._open[client.name] += 1
        if (limit := client.max_concurrent) is not None and self._open[client.name] > limit:
            message = f"This API key has too many requests open (access.keys.max_concurrent is {limit})."
            raise ProxyError(Code.OVERLOADED, message, 1)

    def leave(self, client: Client) -> None:
        self._open[client.name] -= 1
        if not self._open[client.name]:
            del self._open[client.name]
