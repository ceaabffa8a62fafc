"""Pieces of terminal output in which users' text stays text."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from stress.schema.units import printable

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
