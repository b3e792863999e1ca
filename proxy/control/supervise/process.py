"""One run of an engine command, held by a keeper process."""

import asyncio
import json
import os
import secrets
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from proxy.control.supervise.output import LineReader, open_pipe
from proxy.control.supervise.strays import MARK, kill_strays

SPAWN_TIMEOUT = 30.0
KILL_TIMEOUT = 30.0  # A process inside a GPU driver call can ignore even SIGKILL.
LAST_OUTPUT_TIMEOUT = 1.0
SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}
_KEEPER = Path(__file__).parents[2] / "root" / "keeper.py"


class CannotStartError(Exception):
    """The command could not be run at all."""


class ShortageError(CannotStartError):
    """The command may be fine: the machine is short of descriptors, memory or processes."""


def describe_exit(code: int | None) -> str:
    if code is None:
        return "its keeper process was killed"
    if code >= 0:
        return f"it exited with code {code}"
    return f"it was killed by {SIGNAL_NAMES.get(-code, f'signal {-code}')}"


class EngineProcess:
    def __init__(
        self,
        keeper: asyncio.subprocess.Process,
        channel: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        output: tuple[asyncio.ReadTransport, LineReader],
    ) -> None:
        self.pid = 0
        self.has_ended = False
        self._code: int | None = None
        self._keeper = keeper
        self._answers, self._orders = channel
        self._pipe, self._output = output
        self._mark = secrets.token_hex(8)

    @classmethod
    async def start(
        cls, argv: Sequence[str], env: Mapping[str, str], cwd: Path | None, on_line: Callable[[str], None]
    ) -> Self:
        try:
            process = await cls._start_keeper(on_line)
        except OSError as error:
            failure = CannotStartError if isinstance(error, FileNotFoundError) else ShortageError
            raise failure(f"its keeper process did not start: {error}") from None
        try:
            order = {"argv": list(argv), "env": {**env, MARK: process._mark}, "cwd": cwd and str(cwd)}
            process._orders.write(json.dumps(order).encode() + b"\n")
            answer: dict[str, Any] = {}
            with suppress(TimeoutError):
                async with asyncio.timeout(SPAWN_TIMEOUT):
                    answer = await process._read_answer()
            if "pid" not in answer:
                failure = ShortageError if answer.get("shortage", True) else CannotStartError
                raise failure(answer.get("error", "its keeper process did not answer"))
        except BaseException:
            await process.stop(0)
            raise
        process.pid = answer["pid"]
        return process

    @classmethod
    async def _start_keeper(cls, on_line: Callable[[str], None]) -> Self:
        with ExitStack() as theirs, ExitStack() as ours:
            our_socket, their_socket = socket.socketpair()
            theirs.enter_context(their_socket)
            channel = await asyncio.open_unix_connection(sock=our_socket)
            ours.callback(channel[1].close)
            writing, pipe, reader = await open_pipe(on_line)
            theirs.callback(os.close, writing)
            ours.callback(pipe.close)
            keeper = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", _KEEPER),
                stdin=their_socket.fileno(),
                stdout=writing,
                stderr=writing,
                # Out of reach of Ctrl-C, and of a kill aimed at Lifeline's process group.
                start_new_session=True,
            )
            ours.pop_all()
        return cls(keeper, channel, (pipe, reader))

    async def wait(self) -> int | None:
        """Waits for the command itself to end. Its code is negative for a signal, and None if it is lost."""
        if not self.has_ended:
            self._code = (await self._read_answer()).get("returncode")
            self.has_ended = True
        return self._code

    async def stop(self, timeout: float) -> bool:
        """SIGTERM, then SIGKILL, for the whole tree. Says whether it is gone."""
        try:
            if not self._orders.is_closing():
                self._orders.write(b"t")
            await self._await_keeper(timeout)
        finally:
            self._orders.close()
        await self._await_keeper(KILL_TIMEOUT)
        gone = self._keeper.returncode == 0
        if self._keeper.returncode:
            gone = await asyncio.to_thread(kill_strays, self.pid, self._mark, KILL_TIMEOUT)
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_OUTPUT_TIMEOUT):
                await self._output.ended.wait()
        self._pipe.close()
        return gone

    async def _await_keeper(self, timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._keeper.wait()

    async def _read_answer(self) -> dict[str, Any]:
        try:
            return dict(json.loads(await self._answers.readline()))
        except (OSError, ValueError):
            return {}
