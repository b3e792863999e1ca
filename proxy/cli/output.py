"""What the operators' commands print. Text from an engine or a client is never obeyed by the terminal."""

import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from enum import IntEnum
from typing import Any

import typer
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

Json = dict[str, Any]

# Controls, line separators, marks that reorder text, and halves of characters.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNWRAPPED = 4000  # For a pipe, where each row must stay one line.


class Exit(IntEnum):
    FAILED = 1
    USAGE = 2
    UNREACHED = 3
    DENIED = 4
    UNFINISHED = 5
    INTERRUPTED = 130


class CommandError(Exception):
    def __init__(self, message: str, code: Exit = Exit.FAILED) -> None:
        super().__init__(message)
        self.code = code


@contextmanager
def errors_as_exit_codes() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace", line_buffering=True)
    try:
        yield
    except CommandError as error:
        for line in str(error).split("\n"):
            print(harmless(f"lifeline: {line}"), file=sys.stderr)
        raise typer.Exit(error.code) from None
    except BrokenPipeError:  # As after `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def harmless(value: object) -> str:
    return _UNSAFE.sub(" ", "" if value is None else str(value))


def text(value: object, style: str = "") -> Text:
    """A plain string would be read as markup."""
    return Text(harmless(value), style)


def say(line: str = "") -> None:
    print(harmless(line))


def say_json(value: object, indent: int | None = 2) -> None:
    print(json.dumps(value, indent=indent))


def show(renderable: RenderableType, *, wrap: bool = True) -> None:
    console = Console(width=None if wrap and sys.stdout.isatty() else _UNWRAPPED)
    with console.capture() as captured:
        console.print(renderable)
    for line in captured.get().removesuffix("\n").split("\n"):
        print(line.rstrip(" "))


def table(headers: Iterable[str], rows: Iterable[Iterable[object]], wrapped: Iterable[str] = ()) -> Table:
    made = Table(box=None, pad_edge=False)
    for header in headers:
        made.add_column(header.upper(), no_wrap=header not in wrapped, overflow="fold")
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return made


def facts(rows: Iterable[tuple[str, object]]) -> Table:
    made = Table.grid(padding=(0, 2))
    made.add_column(no_wrap=True, style="dim")
    made.add_column(overflow="fold")
    for label, value in rows:
        made.add_row(text(label), text(value))
    return made


def duration(seconds: float) -> str:
    whole = max(round(seconds), 0)
    for size, unit, part, smaller in ((86400, "d", 3600, "h"), (3600, "h", 60, "m"), (60, "m", 1, "s")):
        if whole >= size:
            return f"{whole // size}{unit}{whole % size // part:02}{smaller}"
    return f"{whole}s"


def since(then: str, now: str) -> str:
    """Both are Lifeline's times, so this machine's clock does not matter."""
    return duration((datetime.fromisoformat(now) - datetime.fromisoformat(then)).total_seconds())


def local_time(time: str) -> str:
    return f"{datetime.fromisoformat(time).astimezone():%Y-%m-%d %H:%M:%S}"
