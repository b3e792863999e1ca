"""Accepts a port's connections while there are descriptors for them. The rest wait in the listen backlog."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Protocol

from proxy.runtime.connections import IDLE_GRACE, ClientSocket
from proxy.runtime.descriptors import Descriptors
from proxy.runtime.sockets import LOCAL_ERRNOS, is_readable, silent_for

AT_ONCE = 64  # Then the streams have their turn.
LOOK_AGAIN_AFTER = 0.005
STEP_ASIDE_FOR = 0.001


class PeerAcceptors(Protocol):
    """The other processes that accept from the same sockets. See `proxy.worker.shared.accepting`."""

    def publish(self) -> None: ...

    def note_look(self, now: float) -> None: ...

    def is_for_another(self, waited: float, now: float) -> bool: ...

    def has_had_its_turn(self, taken: int, now: float) -> bool: ...


def accept(listening: socket.socket) -> tuple[socket.socket, int]:
    """A connection, and the count of bytes that have been read from it."""
    return listening.accept()[0], 0


class Acceptor:
    """The event loop's own server cannot pause, and out of descriptors it drops all that wait."""

    def __init__(
        self,
        listening: socket.socket,
        descriptors: Descriptors,
        serve: Callable[[socket.socket], Awaitable[object]],
        peers: PeerAcceptors | None = None,
        take: Callable[[socket.socket], tuple[socket.socket, int]] = accept,
    ) -> None:
        self._listening = listening
        self._descriptors = descriptors
        self._serve = serve
        self._peers = peers
        self._take = take
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._pause: asyncio.TimerHandle | None = None
        self._aside_since: float | None = None  # While connections wait that it has left to its peers.
        listening.setblocking(False)
        self._listen()

    def stop(self) -> None:
        """The connections that it has accepted go on."""
        if self._pause is not None:
            self._pause.cancel()
        if self._listening.fileno() >= 0:
            self._loop.remove_reader(self._listening.fileno())
            self._listening.close()

    def close(self) -> None:
        self.stop()
        for task in self._opening:
            task.cancel()

    def _listen(self) -> None:
        self._loop.add_reader(self._listening.fileno(), self._on_readable)

    def _look_again(self) -> None:
        self._listen()
        if is_readable(self._listening):
            self._on_readable()
        else:
            self._aside_since = None

    def _on_readable(self) -> None:
        self._descriptors.read_limit()
        if self._steps_aside():
            self._pause_for(STEP_ASIDE_FOR)
        elif self._descriptors.can_admit():
            self._accept()
        else:
            self._wait_for_room()

    def _steps_aside(self) -> bool:
        if (peers := self._peers) is None:
            return False
        peers.publish()  # The limit may have changed.
        now = monotonic()
        since, self._aside_since = self._aside_since or now, None
        if peers.is_for_another(now - since, now):
            peers.note_look(now)
            self._aside_since = since
        return self._aside_since is not None

    def _accept(self) -> None:
        descriptors, peers = self._descriptors, self._peers
        for taken in range(1, AT_ONCE + 1):
            try:
                accepted, served_bytes = self._take(self._listening)
            except OSError as error:  # Otherwise none is left, or one has failed while it waited.
                if error.errno in LOCAL_ERRNOS:
                    self._wait_for_room()
                return
            if descriptors.is_crowded and silent_for(accepted) >= IDLE_GRACE:
                accepted.close()  # Or each such connection would keep those behind it waiting.
                continue
            task = self._loop.create_task(self._open(descriptors.admit(accepted, served_bytes)))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)
            if peers is not None:
                peers.note_look(now := monotonic())  # Not before: nobody may wait for one that cannot accept.
                if peers.has_had_its_turn(taken, now):
                    return
            if not descriptors.can_admit():
                return

    def _wait_for_room(self) -> None:
        self._pause_for(LOOK_AGAIN_AFTER)
        self._descriptors.note_crowd()

    def _pause_for(self, seconds: float) -> None:
        self._loop.remove_reader(self._listening.fileno())
        self._pause = self._loop.call_later(seconds, self._look_again)

    async def _open(self, client: ClientSocket) -> None:
        try:
            await self._serve(client)
        except OSError:  # The client has left, or failed its TLS handshake.
            client.hang_up()
