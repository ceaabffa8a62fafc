"""Print, so that a closed terminal stops nothing."""

import os
import sys
from contextlib import suppress
from io import TextIOWrapper

from rich.console import Console, RenderableType
from rich.text import Text

from stress.report.terminal import text

LOG_WIDTH = 120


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
