"""Turns an engine's output into lines. Every line is evidence, but only so many are worth logging."""

import asyncio
import os
import re
from collections import deque
from collections.abc import Callable, Iterable
from time import monotonic

from proxy.control.fleet.backend import ManagedBackend
from proxy.runtime.isolation import contained

MAX_LINE = 16 * 1024
MAX_BACKLOG = 5000
_LINES_PER_TURN, _TURN = 200, 0.02
# The same loop relays tokens, so a reader that has worked for this long lets others have a turn.
LONGEST_READ, REST = 0.002, 0.001
_PROBE_ACCESS_LINE = re.compile(
    r'"GET /(health|health_generate|metrics|is_sleeping|is_paused|v1/models) HTTP/1\.1" \d{3}[\w ]*$'
)
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LINE_END = re.compile(rb"[\r\n]")
_URL = re.compile(r"\w+://\S+")
_HINT_OF_SECRET = re.compile(r"key|token|secret|passw|bearer|authorization", re.IGNORECASE)

OnLine = Callable[[str], None]


class LineSplitter:
    def __init__(self, on_line: OnLine) -> None:
        self._on_line = on_line
        self._partial = b""

    def feed(self, data: bytes) -> None:
        # Progress bars end their lines with a carriage return alone.
        *lines, partial = (self._partial + data).replace(b"\r", b"\n").split(b"\n")
        # Cut, not split: the rest of a logged prompt would no longer be recognised as one.
        self._partial = partial[:MAX_LINE]
        for line in lines:
            text = line[:MAX_LINE].decode(errors="replace")
            if text := (_ESCAPE_SEQUENCE.sub("", text) if "\x1b" in text else text).rstrip():
                self._on_line(text)

    def end(self) -> None:
        self.feed(b"\n")


class KeptLines:
    """The lines of what a keeper passes on. That may have gaps, and may repeat what another reader had."""

    def __init__(self, on_line: OnLine, on_old_line: OnLine) -> None:
        self._on_line, self._on_old_line = on_line, on_old_line
        self._lines = LineSplitter(self._pass_on)
        self._offset = 0
        self._is_old = self._lacks_start = False

    def feed(self, offset: int, data: bytes, *, again: bool) -> None:
        missing, self._offset, self._is_old = offset - self._offset, offset + len(data), again
        if missing:
            self._lacks_start = True
            self._lines.end()
            if not again:
                self._on_line("[lines skipped: the engine wrote them while Lifeline was not reading]")
        if self._lacks_start:
            # The rest of a logged prompt would not be recognised as one.
            if (line_end := _LINE_END.search(data)) is None:
                return
            data, self._lacks_start = data[line_end.end() :], False
        self._lines.feed(data)

    def end(self, *, again: bool) -> None:
        self._is_old = again
        self._lines.end()

    def _pass_on(self, line: str) -> None:
        (self._on_old_line if self._is_old else self._on_line)(line)


class LineReader(asyncio.Protocol):
    """Reads a pipe and loses no line: the cause of a death can be anywhere in a flood."""

    def __init__(self, on_line: OnLine) -> None:
        self.ended = asyncio.Event()
        self._lines = LineSplitter(on_line)

    def connection_made(self, transport: asyncio.ReadTransport) -> None:  # type: ignore[override]
        self._pipe = transport

    def data_received(self, data: bytes) -> None:
        started = monotonic()
        with contained():  # An exception would close the pipe, and the engine would die of that.
            self._lines.feed(data)
        if monotonic() - started > LONGEST_READ:
            self._pipe.pause_reading()
            asyncio.get_running_loop().call_later(REST, self._resume)

    def connection_lost(self, exc: Exception | None) -> None:
        with contained():
            self._lines.end()
        self.ended.set()

    def _resume(self) -> None:
        if not self._pipe.is_closing():
            self._pipe.resume_reading()


async def open_pipe(on_line: OnLine) -> tuple[int, asyncio.ReadTransport, LineReader]:
    """The caller closes the writing end, which comes first."""
    # uvloop's own pipes are sockets, on which a child could not open /dev/stdout.
    reading, writing = os.pipe()
    try:
        return writing, *await read_pipe(reading, on_line)
    except BaseException:
        os.close(writing)
        raise


async def read_pipe(reading: int, on_line: OnLine) -> tuple[asyncio.ReadTransport, LineReader]:
    loop = asyncio.get_running_loop()
    # uvloop closes the descriptor and then the file. In between, a thread may have been given that number.
    file = os.fdopen(reading, "rb", buffering=0, closefd=isinstance(loop, asyncio.BaseEventLoop))
    return await loop.connect_read_pipe(lambda: LineReader(on_line), file)


class PacedLines:
    """Logging a line costs far more than reading it, so a flood is paced, and loses its oldest lines."""

    def __init__(self, show: OnLine) -> None:
        self._show = show
        self._backlog: deque[str] = deque(maxlen=MAX_BACKLOG)
        self._skipped = 0
        self._allowance = _LINES_PER_TURN
        self._next_turn: asyncio.TimerHandle | None = None

    def add(self, line: str) -> None:
        self._skipped += len(self._backlog) == MAX_BACKLOG
        self._backlog.append(line)
        if self._allowance:
            self._pass_on()

    def flush(self) -> None:
        self._allowance += len(self._backlog)
        self._pass_on()

    def _pass_on(self) -> None:
        if self._skipped:
            self._show(f"[{self._skipped} lines skipped: the engine writes too fast to log]")
            self._skipped = 0
        while self._backlog and self._allowance:
            self._allowance -= 1
            self._show(self._backlog.popleft())
        if not self._allowance and self._next_turn is None:
            self._next_turn = asyncio.get_running_loop().call_later(_TURN, self._take_turn)

    def _take_turn(self) -> None:
        self._next_turn, self._allowance = None, _LINES_PER_TURN
        self._pass_on()


class EngineOutput:
    """Where the lines of one backend go, whatever their source."""

    def __init__(
        self,
        backend: ManagedBackend,
        read: OnLine,
        show: OnLine | None = None,
        read_old: OnLine | None = None,
    ) -> None:
        self._backend = backend
        self._read, self._read_old = read, read_old or read
        self._shown = PacedLines(show) if show else None
        self._last_line, self._last_at = "", 0.0

    def take(self, line: str) -> None:
        if _is_probe(line):
            return
        self._backend.evidence.record_log_line(now := monotonic())
        if self._is_news(line, now):
            self._read(line)
        if self._shown:
            self._shown.add(line)

    def take_old(self, line: str) -> None:
        """One that an earlier control process has shown. It is no sign of life, but may explain a death."""
        if not _is_probe(line) and self._is_news(line, monotonic()):
            self._read_old(line)

    def flush(self) -> None:
        if self._shown:
            self._shown.flush()

    def _is_news(self, line: str, now: float) -> bool:
        # A loop that prints one line for ever has nothing new to say.
        if is_news := line != self._last_line or now - self._last_at > _TURN:
            self._last_line, self._last_at = line, now
        return is_news


def _is_probe(line: str) -> bool:
    """vLLM logs each of Lifeline's probes, one a second."""
    return '"GET /' in line and _PROBE_ACCESS_LINE.search(line) is not None


class LastLine:
    """The last line of a helper program, as the end of a message. Programs echo their arguments in errors."""

    def __init__(self, arguments: Iterable[str]) -> None:
        self._line = ""
        self._secrets = [word for word in arguments if _HINT_OF_SECRET.search(word)]

    def take(self, line: str) -> None:
        self._line = line

    def __str__(self) -> str:
        line = self._line
        for secret in self._secrets:
            line = line.replace(secret, "[removed]")
        return line and f": {_URL.sub('[removed]', line)[:300]}"
