"""Serves one port with aiohttp."""

import asyncio
import errno
import logging
import os
import resource
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Self

from aiohttp import web

from proxy.config import Live
from proxy.config.values import authority
from proxy.runtime.acceptor import Acceptor
from proxy.runtime.descriptors import Connections, Descriptors
from proxy.runtime.sockets import WRITE_BUFFER

BACKLOG = 4096
MAX_HEADER = 64 * 1024
MAX_OPEN_FILES = 1 << 20
CLOSE_TIMEOUT = 0.5
MAX_UNSENT = 128 * 1024
_NEVER = 1e9

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class ListenError(Exception):
    def __init__(self, host: str, port: int, cause: OSError) -> None:
        self.port_is_taken = cause.errno == errno.EADDRINUSE
        # The event loop's own text repeats the address. A resolver's error has a negative number.
        reason = os.strerror(cause.errno) if cause.errno and cause.errno > 0 else cause.strerror
        reason = "the port is in use" if self.port_is_taken else reason
        super().__init__(f"cannot listen on {authority(host, port)}: {reason}")


class _NewestContext(ssl.SSLContext):
    """Hands each connection to the context that is in force.

    A swap during the handshake would keep the first context's sessions. Those are resumed with no
    certificate shown, so a client would outlast the removal of its authority.
    """

    _newest: Callable[[], ssl.SSLContext | None]

    @classmethod
    def of(cls, newest: Callable[[], ssl.SSLContext | None]) -> Self:
        context = cls(ssl.PROTOCOL_TLS_SERVER)
        context._newest = newest
        return context

    def wrap_bio(self, *args: Any, **kwargs: Any) -> ssl.SSLObject:
        context = self._newest()
        assert context is not None  # A reload cannot turn TLS off.
        return context.wrap_bio(*args, **kwargs)


class Listener:
    def __init__(
        self,
        service: Handler | web.Application,
        logger: logging.Logger,
        live: Live,
        tls: Callable[[], ssl.SSLContext | None],
        descriptors: Descriptors,
        connections: Connections,
    ) -> None:
        self.host, self.port = "", 0
        self._live = live
        self._tls = tls
        self._descriptors = descriptors
        self._connections = connections
        self._acceptors: list[Acceptor] = []
        self._idle_check: asyncio.TimerHandle | None = None
        options: dict[str, Any] = {
            "handler_cancellation": True,  # A client that leaves must stop its generation.
            "keepalive_timeout": _NEVER,  # It is fixed at the start, and limits.idle_timeout is not.
            "auto_decompress": False,
            "access_log": None,
            "logger": logger,
            "max_line_size": MAX_HEADER,
            "max_field_size": MAX_HEADER,
        }
        self._runner: web.BaseRunner
        if isinstance(service, web.Application):
            service.middlewares.insert(0, web.middleware(partial(self._while_busy)))
            self._runner = web.AppRunner(service, shutdown_timeout=CLOSE_TIMEOUT, **options)
        else:
            server = web.Server(partial(self._while_busy, handler=service), **options)
            self._runner = web.ServerRunner(server, shutdown_timeout=CLOSE_TIMEOUT)

    @property
    def url(self) -> str:
        return f"{'https' if self._tls() else 'http'}://{authority(self.host, self.port)}"

    async def open(self, host: str, port: int) -> None:
        try:
            sockets = await _bind(host, port)
        except OSError as error:
            raise ListenError(host, port, error) from None
        await self._runner.setup()
        serve = partial(self._serve, self._tls() and _NewestContext.of(self._tls))
        for listening in sockets:  # Connections inherit these.
            listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # The kernel would otherwise keep megabytes for each slow reader.
            with suppress(OSError):
                listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, MAX_UNSENT)
            self._acceptors.append(Acceptor(listening, self._descriptors, self._connections, serve))
        self.host, self.port = host, sockets[0].getsockname()[1]
        self._close_idle_connections()

    async def close(self) -> None:
        while self._acceptors:
            self._acceptors.pop().close()
        if self._idle_check is not None:
            self._idle_check.cancel()
            await self._runner.cleanup()

    async def _serve(self, context: ssl.SSLContext | None, client: socket.socket) -> None:
        assert self._runner.server is not None
        transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
            self._runner.server, client, ssl=context
        )
        if not transport.is_closing():  # TLS would keep eight times as much as TCP does.
            transport.set_write_buffer_limits(WRITE_BUFFER)
            if found := self._connections.find(transport):
                found.note_transport(transport)

    async def _while_busy(self, request: Any, handler: Handler) -> web.StreamResponse:
        client = self._connections.find(request.transport)
        if client is None:
            return await handler(request)
        client.set_idle(False)
        try:
            return await handler(request)
        finally:
            client.set_idle(True)

    def _close_idle_connections(self) -> None:
        """A connection is idle until a request's head is whole, so this covers slow handshakes and heads."""
        timeout = self._live.settings.limits.idle_timeout
        delay = min(timeout / 10, 1)
        self._idle_check = asyncio.get_running_loop().call_later(delay, self._close_idle_connections)
        self._connections.hang_up_on_idle(timeout)


async def _bind(host: str, port: int) -> list[socket.socket]:
    found = await asyncio.get_running_loop().getaddrinfo(
        host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
    )
    families = {address: family for family, _, _, _, address in found}
    # vLLM on :: also takes IPv4 clients.
    both = host == "::" and socket.has_dualstack_ipv6()
    sockets: list[socket.socket] = []
    with ExitStack() as on_failure:
        for address, family in families.items():
            try:
                listening = socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)
            except OSError as error:
                if error.errno != errno.EAFNOSUPPORT or len(families) == 1:
                    raise
            else:  # `localhost` can have an IPv6 address under a kernel without IPv6.
                sockets.append(on_failure.enter_context(listening))
        on_failure.pop_all()
    return sockets


def raise_open_file_limit() -> None:
    """The usual soft limit of 1,024 would be a hidden cap of 500 streams."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
