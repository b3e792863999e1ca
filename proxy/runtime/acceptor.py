"""Accepts a port's connections while there are descriptors for them. The rest wait in the listen backlog."""

import asyncio
import socket
from collections.abc import Awaitable, Callable

from proxy.runtime.descriptors import IDLE_GRACE, ClientSocket, Connections, Descriptors
from proxy.runtime.sockets import LOCAL_ERRNOS, silent_for

AT_ONCE = 64  # Then the streams have their turn.
LOOK_AGAIN_AFTER = 0.005


class Acceptor:
    """The event loop's own server cannot pause, and out of descriptors it drops all that wait."""

    def __init__(
        self,
        listening: socket.socket,
        descriptors: Descriptors,
        port: Connections,
        serve: Callable[[socket.socket], Awaitable[object]],
    ) -> None:
        self._listening = listening
        self._descriptors = descriptors
        self._port = port
        self._serve = serve
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._pause: asyncio.TimerHandle | None = None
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
        self._loop.add_reader(self._listening.fileno(), self._accept)

    def _accept(self) -> None:
        descriptors = self._descriptors
        descriptors.read_limit()
        if not descriptors.can_admit(self._port):
            self._wait_for_room()
            return
        for _ in range(AT_ONCE):
            try:
                accepted, _ = self._listening.accept()
            except OSError as error:  # Otherwise none is left, or one has failed while it waited.
                if error.errno in LOCAL_ERRNOS:
                    self._wait_for_room()
                return
            if descriptors.is_crowded and silent_for(accepted) >= IDLE_GRACE:
                accepted.close()  # Or each such connection would keep those behind it waiting.
                continue
            task = self._loop.create_task(self._open(descriptors.admit(self._port, accepted)))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)
            if not descriptors.can_admit(self._port):
                return

    def _wait_for_room(self) -> None:
        self._loop.remove_reader(self._listening.fileno())
        self._pause = self._loop.call_later(LOOK_AGAIN_AFTER, self._listen)
        self._descriptors.note_crowd()

    async def _open(self, client: ClientSocket) -> None:
        try:
            await self._serve(client)
        except OSError:  # The client has left, or failed its TLS handshake.
            client.hang_up()
