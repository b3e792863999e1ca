"""Follows a log through a program that prints it, such as `journalctl -f`."""

import os
from collections.abc import Sequence

from proxy.control.supervise.output import OnLine
from proxy.control.supervise.process import CannotStartError, EngineProcess, describe_exit
from proxy.control.supervise.sources.base import SourceError
from proxy.engine.command_line import CommandLine


class CommandSource:
    def __init__(self, argv: Sequence[str], on_line: OnLine) -> None:
        self._command = CommandLine(argv, {})
        self._on_line = on_line

    async def follow(self) -> None:
        argv, env = self._command.argv, {**os.environ, **self._command.env}
        try:
            # Under a keeper, so that it ends even if Lifeline is killed.
            process = await EngineProcess.start(argv, env, None, self._on_line)
        except CannotStartError as error:
            raise SourceError(str(error)) from None
        try:
            code = await process.wait()
        finally:
            await process.stop(0)
        # Its last line is not quoted, since that may be a client's prompt.
        raise SourceError(f"{argv[0]} ended: {describe_exit(code)}")
