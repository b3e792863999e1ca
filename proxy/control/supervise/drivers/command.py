"""Restarts an engine by running a program: systemctl, ssh or anything else."""

import asyncio
import os
import signal
from collections.abc import Sequence
from contextlib import suppress

from proxy.control.supervise.drivers.base import Driver, DriverError, Order
from proxy.control.supervise.output import LastLine, LineReader, open_pipe, read_pipe
from proxy.control.supervise.process import LAST_OUTPUT_TIMEOUT, describe_exit
from proxy.engine.command_line import CommandLine
from proxy.runtime.descriptor_store import DescriptorStore


class CommandDriver(Driver):
    name = "command"

    def __init__(self, argv: Sequence[str], timeout: float, store: DescriptorStore, name: str) -> None:
        """The store has the last command's pipe under that name, so that it outlasts this control."""
        super().__init__()
        self.lingers = self._timeout = timeout
        self._command = CommandLine(argv, {})
        self._pipe: asyncio.ReadTransport | None = None
        self._store, self._name = store, name
        self._earlier_pipe = store.take(name)

    async def launch(self) -> None:
        earlier, self._earlier_pipe = self._earlier_pipe, None
        if earlier is not None:
            self._pipe, _ = await read_pipe(earlier, lambda _: None)

    async def close(self, timeout: float) -> None:
        self._store.forget(self._name)
        await self.launch()  # It may leave before its launch.
        if self._pipe is not None:
            self._pipe.close()

    async def _restart(self, order: Order) -> bool:
        argv = [_fill(word, order) for word in self._command.argv]
        env = {name: _fill(value, order) for name, value in self._command.env.items()}
        last_line = LastLine([*argv, *env.values()])
        try:
            process, reader = await self._spawn(argv, env, last_line)
        except OSError as error:
            raise DriverError(f"cannot run {argv[0]}: {error.strerror}") from None
        try:
            async with asyncio.timeout(self._timeout):
                code = await process.wait()
        except TimeoutError:
            raise DriverError(f"{argv[0]} did not end in {self._timeout:g}s{last_line}") from None
        finally:
            # What a finished command leaves running is spared: it may be the engine.
            if process.returncode is None:
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
        if code != 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(LAST_OUTPUT_TIMEOUT):
                    await reader.ended.wait()
            raise DriverError(f"{argv[0]} failed: {describe_exit(code)}{last_line}")
        return True

    async def _spawn(
        self, argv: list[str], env: dict[str, str], last_line: LastLine
    ) -> tuple[asyncio.subprocess.Process, LineReader]:
        # The pipe stays open until the next order: an engine that inherits it would die of a closed one.
        await self.close(0)
        writing, self._pipe, reader = await open_pipe(last_line.take)
        try:
            self._store.keep(self._name, self._pipe.get_extra_info("pipe").fileno())
            process = await asyncio.create_subprocess_exec(
                *argv,
                env={**os.environ, **env},
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.DEVNULL,
                stderr=writing,
                start_new_session=True,
            )
        finally:
            os.close(writing)
        return process, reader


def _fill(text: str, order: Order) -> str:
    """The reason is left out on purpose: these three are safe inside a shell string."""
    for name in ("backend", "incarnation", "cause"):
        text = text.replace(f"{{{name}}}", getattr(order, name))
    return text
