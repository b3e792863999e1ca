"""Tables and styled text, drawn by rich."""

import sys
from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from proxy.cli.output import sanitize

_UNWRAPPED = 4000  # For a pipe, where each row must stay one line.


def text(value: object, style: str = "") -> Text:
    """A plain string would be read as markup."""
    return Text(sanitize(value), style)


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
