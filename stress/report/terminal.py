"""Terminal output in which users' text stays text, and a closed terminal stops nothing."""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from io import TextIOWrapper

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from stress.units import printable

LOG_WIDTH = 120
STYLES = {"pass": "green", "fail": "red", "error": "red", "warn": "yellow", "interrupted": "yellow"}


def text(content: str, style: str = "") -> Text:
    return Text(printable(content), style)


def table(columns: Sequence[str], rows: Iterable[Sequence[str | Text]], left: int = 1) -> Table:
    """The first `left` columns hold words, and the rest hold figures."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, name in enumerate(columns):
        is_word = position < left
        result.add_column(
            text(name), justify="left" if is_word else "right", overflow="fold", no_wrap=not is_word
        )
    for row in rows:
        result.add_row(*(text(cell) if isinstance(cell, str) else cell for cell in row))
    return result


def labelled(lines: Iterable[tuple[str, str]], indent: int = 0) -> Table:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(style="dim", no_wrap=True, min_width=8 + indent)
    grid.add_column(overflow="fold")
    for label, content in lines:
        grid.add_row(text(" " * indent + label), text(content))
    return grid


def show(*parts: RenderableType, error: bool = False) -> None:
    """Plain strings are never wrapped, so that paths can be copied. Nor, in a log, is Text."""
    stream = sys.stderr if error else sys.stdout
    if not isinstance(stream, TextIOWrapper):  # closed before we started
        return
    console = Console(file=stream, width=None if stream.isatty() else LOG_WIDTH)
    try:
        stream.reconfigure(errors="backslashreplace")
        with console.capture() as capture:
            for part in parts:
                is_line = isinstance(part, str) or (isinstance(part, Text) and not stream.isatty())
                console.print(text(part) if isinstance(part, str) else part, soft_wrap=is_line)
        stream.write("".join(line.rstrip() + "\n" for line in capture.get().splitlines()))
        stream.flush()
    except OSError:
        # Nobody reads any more. The run goes on, and Python's last flush must not fail either.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
