"""Calls to the API server, each with a deadline and a bound. The client library's errors stop here."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from enum import Enum
from typing import Any, TypeVar

import aiohttp
import msgspec

from proxy import __version__
from proxy.config import ConfigError
from proxy.control.kube.credentials import Credentials
from proxy.control.kube.objects import Status

CALL_TIMEOUT = 10.0
MAX_ANSWER, MAX_REFUSAL = 64 * 1024 * 1024, 64 * 1024

Shape = TypeVar("Shape")
Query = Mapping[str, str | int]


class Resource(Enum):
    """Each with its path under a namespace."""

    PODS = "/api/v1", "pods", ""
    LOG = "/api/v1", "pods", "/log"
    EVICTION = "/api/v1", "pods", "/eviction"
    LEASES = "/apis/coordination.k8s.io/v1", "leases", ""
    EVENTS = "/apis/events.k8s.io/v1", "events", ""

    @property
    def label(self) -> str:
        return self.value[1] + self.value[2]

    def path(self, *, named: bool) -> str:
        group, plural, part = self.value
        return f"{group}/namespaces/{{namespace}}/{plural}{'/{name}' if named else ''}{part}"


class ApiError(Exception):
    """The message is for the log. `status` is None if no answer came, or none that could be read."""

    def __init__(self, message: str, status: int | None = None, causes: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.status = status
        self.causes = causes


class Api:
    def __init__(self, credentials: Credentials) -> None:
        self.failures = {resource.label: 0 for resource in Resource}
        self._credentials = credentials
        self._client: Any = None
        self._skew = timedelta()

    @property
    def namespace(self) -> str:
        return self._credentials.namespace

    def now(self) -> datetime:
        """By the API server's clock, which is the only one that all of its clients share."""
        return datetime.now(UTC) + self._skew

    async def open(self) -> None:
        """Contacts nothing. Raises ConfigError."""
        await self._credentials.refresh()
        old, self._client = self._client, self._credentials.new_client()
        self._client.user_agent = f"lifeline/{__version__}"
        if old is not None:
            await old.close()

    async def close(self) -> None:
        await self._client.close()

    async def get(
        self, resource: Resource, shape: type[Shape], name: str = "", query: Query | None = None
    ) -> Shape:
        async with self.exchange("GET", resource, name, query) as response:
            return decode(await read_bounded(response, MAX_ANSWER), shape)

    async def send(self, method: str, resource: Resource, name: str, body: dict[str, Any]) -> None:
        async with self.exchange(method, resource, name, body=body) as response:
            await read_bounded(response, MAX_ANSWER)

    @asynccontextmanager
    async def exchange(
        self,
        method: str,
        resource: Resource,
        name: str = "",
        query: Query | None = None,
        body: dict[str, Any] | None = None,
        timeout: float = CALL_TIMEOUT,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A successful answer, to be read before the timeout. Raises ApiError."""
        with suppress(ConfigError):  # The old token may still be good, and the server will say if it is not.
            await self._credentials.refresh()
        try:
            async with asyncio.timeout(timeout):
                # The typed calls would build models of whole pods, on the loop that relays tokens.
                response = await self._client.call_api(
                    resource.path(named=bool(name)),
                    method,
                    path_params={"namespace": self.namespace, "name": name},
                    query_params=list((query or {}).items()),
                    header_params={"Accept": "application/json, */*"},
                    body=body,
                    auth_settings=["BearerToken"],
                    _preload_content=False,
                )
                async with response:
                    self._read_clock(response)
                    if response.status >= 300:
                        raise await self._refusal(response)
                    yield response
        except (ApiError, aiohttp.ClientError, OSError, ValueError) as error:
            failure = await self._explain(error)
            # These three are answers that callers ask for.
            self.failures[resource.label] += failure.status not in (404, 409, 410)
            raise failure from None

    async def _explain(self, error: Exception) -> ApiError:
        if isinstance(error, ApiError):
            return error
        if isinstance(error, TimeoutError):
            return ApiError("the API server did not answer in time")
        if isinstance(error, aiohttp.ClientSSLError):
            self._credentials.expire()  # The cluster's authority may have been replaced.
            with suppress(ConfigError):
                await self.open()
            return ApiError(f"TLS with the API server failed: {error.os_error}")
        if isinstance(error, aiohttp.ClientConnectorError):
            return ApiError(f"cannot connect to the API server: {error.strerror}")
        # Only the type: the rest may quote the request's headers.
        return ApiError(f"the exchange with the API server broke: {type(error).__name__}")

    async def _refusal(self, response: aiohttp.ClientResponse) -> ApiError:
        if response.status == 401:
            self._credentials.expire()
        try:
            status = decode(await read_bounded(response, MAX_REFUSAL), Status)
        except ApiError:
            status = Status()
        message = f"the API server answered {response.status}: {status.message[:400]}".rstrip(": ")
        return ApiError(message, response.status, tuple(cause.reason for cause in status.details.causes))

    def _read_clock(self, response: aiohttp.ClientResponse) -> None:
        with suppress(ValueError, TypeError):
            skew = parsedate_to_datetime(response.headers.get("Date", "")) - datetime.now(UTC)
            # The header has whole seconds only.
            self._skew = skew if abs(skew) > timedelta(seconds=2) else timedelta()


async def read_bounded(response: aiohttp.ClientResponse, limit: int) -> bytearray:
    body = bytearray()
    async for piece in response.content.iter_any():
        body += piece
        if len(body) > limit:
            raise ApiError(f"the API server's answer is larger than {limit} bytes")
    return body


def decode(data: bytes | bytearray | msgspec.Raw, shape: type[Shape]) -> Shape:
    try:
        return msgspec.json.decode(data, type=shape)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ApiError(f"the API server's answer cannot be read: {error}") from None


def micro_time(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%dT%H:%M:%S.%f}Z"
