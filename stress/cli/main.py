"""The entry point: pick the command, and turn bad input into one message."""

import atexit
import gc
import importlib
import os
import signal
import sys
from contextlib import suppress
from difflib import get_close_matches
from typing import TYPE_CHECKING

from stress.schema.errors import InputError, own_fault
from stress.schema.units import printable

if TYPE_CHECKING:
    from collections.abc import Callable

    from stress.api import Job
    from stress.schema.report import Snapshot

# Each command's module has a `main`. They are imported on demand, so that a run starts quickly.
COMMANDS = {name: name for name in ("audit", "capacity", "compare", "show", "inspect", "replay")}
COMMANDS |= {"interference": "interference"}
COMMANDS |= {"perf": "compat.perf", "mldev": "compat.mldev"}


def main() -> int:
    gc.set_threshold(50_000)  # at the default, imports spend a fifth of their time collecting
    atexit.register(gc.freeze)  # and so does the exit
    try:
        return dispatch(sys.argv[1:])
    except Exception as error:  # exit 1 must always mean that a model failed
        message = str(error) if isinstance(error, InputError) else own_fault(error)
        with suppress(OSError):  # not through the console: with no file handle left, none imports
            print(printable(f"modelstress: {message}"), file=sys.stderr, flush=True)
        return 2
    except KeyboardInterrupt:  # before a run has taken over the signals
        return 128 + signal.SIGINT


def dispatch(arguments: list[str]) -> int:
    command, rest = "".join(arguments[:1]), arguments[1:]
    if command in COMMANDS:
        run_command = importlib.import_module(f"stress.cli.{COMMANDS[command]}").main
        viewer = {"replay": dashboard, "show": watching_dashboard}.get(command)
        return int(run_command(rest, viewer) if viewer else run_command(rest))
    if command.isalpha() and not os.path.exists(command):
        for meant in get_close_matches(command, ("demo", *COMMANDS), n=1):
            if meant != command:
                raise InputError(f"{command}: no such file or command. Did you mean {meant!r}?")
    from stress.cli.run import demo, run_models

    return demo(rest, dashboard) if command == "demo" else run_models(arguments, dashboard)


def dashboard(job: "Job") -> None:
    from stress.cli.headless import print_progress
    from tui.app import Dashboard

    gc.freeze()  # a collection that walks all of Textual's modules would hold up a key
    Dashboard(job.run.snapshot, job.run, job.is_over).run()
    print_progress(job)  # if the dashboard broke, the run goes on without it


def watching_dashboard(snapshot: "Callable[[], Snapshot]") -> None:
    from tui.app import Dashboard

    Dashboard(snapshot).run()
