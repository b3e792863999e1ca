"""The three calls that Lifeline makes to Docker's Engine API, on its Unix socket."""

import math
import re
import struct
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import msgspec

QUERY_TIMEOUT = 10.0
_MAX_REPLY = 4 * 1024 * 1024
_FRAME_HEADER = struct.Struct(">B3xI")
_PIECE = 64 * 1024


class DockerError(Exception):
    pass


class _State(msgspec.Struct, rename="pascal"):
    running: bool
    started_at: str
    restarting: bool = False
    exit_code: int = 0
    oom_killed: bool = msgspec.field(name="OOMKilled", default=False)


class _Config(msgspec.Struct, rename="pascal"):
    tty: bool = False


class Container(msgspec.Struct, rename="pascal"):
    id: str
    state: _State
    config: _Config

    @property
    def run(self) -> tuple[str, str]:
        """Changes at each start, and when the name passes to a new container."""
        return self.id, self.state.started_at

    @property
    def is_running(self) -> bool:
        # Docker also says Running while its restart policy waits.
        return self.state.running and not self.state.restarting


class DockerApi:
    def __init__(self, socket: Path) -> None:
        self._socket = socket
        self._prefix: str | None = None

    async def inspect(self, name: str) -> Container:
        async with self._call("GET", f"/containers/{name}/json", {}, QUERY_TIMEOUT) as response:
            body = await _read(response)
        try:
            return msgspec.json.decode(body, type=Container)
        except msgspec.DecodeError:
            raise DockerError(f"{self._socket} did not answer as Docker does") from None

    async def restart(self, container: Container, stop_timeout: float, timeout: float) -> None:
        """Returns once the container has started again. It starts one that had stopped, too."""
        query = {"t": math.ceil(stop_timeout)}
        async with self._call("POST", f"/containers/{container.id}/restart", query, stop_timeout + timeout):
            pass

    async def logs(
        self, container: Container, since: int, tail: int | None
    ) -> AsyncGenerator[tuple[int, bytes], None]:
        """Pieces of output, each with its stream, until the container stops. Entries start with a time."""
        query: dict[str, int] = dict.fromkeys(("follow", "stdout", "stderr", "timestamps"), 1)
        query |= {"since": since} if tail is None else {"since": since, "tail": tail}
        async with self._call("GET", f"/containers/{container.id}/logs", query, None) as response:
            content = response.content
            while container.config.tty and (piece := await content.read(_PIECE)):
                yield 1, piece
            while first := await content.read(1):
                stream, left = _FRAME_HEADER.unpack(first + await content.readexactly(_FRAME_HEADER.size - 1))
                while left:
                    piece = await content.readexactly(min(left, _PIECE))
                    left -= len(piece)
                    yield stream, piece

    @asynccontextmanager
    async def _call(
        self, method: str, path: str, query: dict[str, int], timeout: float | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        limit = aiohttp.ClientTimeout(total=timeout, connect=QUERY_TIMEOUT)
        connector = aiohttp.UnixConnector(str(self._socket))
        prefix, self._prefix = self._prefix, None  # After a failure the daemon may be another release.
        try:
            async with aiohttp.ClientSession("http://docker", connector=connector) as session:
                prefix = await _ask_version(session) if prefix is None else prefix
                async with session.request(
                    method, prefix + path, params=query, timeout=limit, allow_redirects=False
                ) as response:
                    if response.status >= 300:
                        raise DockerError(f"Docker answered {response.status}: {await _message(response)}")
                    self._prefix = prefix
                    yield response
        except TimeoutError:
            raise DockerError("Docker did not answer in time") from None
        except (aiohttp.ClientError, OSError, EOFError) as error:
            reason = getattr(error, "strerror", None) or type(error).__name__
            raise DockerError(f"cannot talk to Docker at {self._socket}: {reason}") from None


async def _ask_version(session: aiohttp.ClientSession) -> str:
    """No one version suits both old and new daemons, and these calls are the same in all."""
    limit = aiohttp.ClientTimeout(total=QUERY_TIMEOUT)
    async with session.get("/_ping", timeout=limit, allow_redirects=False) as response:
        version = response.headers.get("Api-Version", "")
    return f"/v{version}" if re.fullmatch(r"\d+\.\d+", version) else ""


async def _read(response: aiohttp.ClientResponse) -> bytes:
    body = b""
    while len(body) < _MAX_REPLY and (piece := await response.content.read(_PIECE)):
        body += piece
    return body


async def _message(response: aiohttp.ClientResponse) -> str:
    try:
        return str(msgspec.json.decode(await _read(response))["message"])[:300]
    except (msgspec.DecodeError, KeyError, TypeError):
        return str(response.reason)
