"""What a command prints while it works, and when it is done."""

import argparse
import sys
from contextlib import suppress
from functools import partial

from stress.api import Job
from stress.cli.execute import Viewer
from stress.cli.headless import print_progress
from stress.schema.report import Report
from stress.schema.units import printable

LINE_EVERY_S = 5.0


def progress_lines(args: argparse.Namespace) -> Viewer | None:
    """With --json, standard output holds the report alone."""
    return None if args.quiet else partial(print_progress, to_stderr=args.json)


def progress_bar(args: argparse.Namespace) -> Viewer | None:
    """For a command that has no dashboard."""
    if args.quiet:
        return None
    return (
        show_bar
        if sys.stderr.isatty() and not args.no_tui
        else partial(show_steps, to_stderr=args.json)
    )


def show_bar(job: Job) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    from stress.report.summary import activity

    columns = (BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    words = TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, words, console=Console(stderr=True), transient=True, refresh_per_second=2
    ) as bar:
        task = bar.add_task("starting", total=1)
        while not job.is_over(0.5):
            snapshot = job.run.snapshot()
            bar.update(
                task, completed=snapshot.progress or 0, description=printable(activity(snapshot))
            )


def show_steps(job: Job, to_stderr: bool) -> None:
    from stress.cli.console import show
    from stress.report.summary import step_line

    while not job.is_over(LINE_EVERY_S):
        show(step_line(job.run.snapshot()), error=to_stderr)


def conclude(report: Report, args: argparse.Namespace) -> int:
    from stress.cli.console import show
    from stress.report.summary import summary, verdict_line
    from stress.storage.formats import to_json

    if args.json:
        write_bytes(to_json(report))
    if args.json or args.quiet:
        show(verdict_line(report), error=args.json)
    else:
        show(*summary(report))
    return report.exit_code


def write_bytes(content: bytes) -> None:
    """JSON is UTF-8 whatever the terminal's encoding, and a reader that has left stops nothing."""
    with suppress(OSError), open(1, "wb", closefd=False) as stream:
        stream.write(content)
