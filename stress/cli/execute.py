"""Carry a job to its end, whatever signals arrive, while something else shows it."""

import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from stress.api import Job, fetch_runtimes
from stress.schema.plan import Plan
from stress.schema.report import Report
from stress.storage.folder import RunFolder

Viewer = Callable[[Job], None]
SAME_SIGNAL_S = 0.05  # `timeout` and shells signal a process and then its whole group
LOST_TERMINAL_S = 2.0
HANGUP = getattr(signal, "SIGHUP", None)


def execute(job: Job, view: Viewer | None = None, more_to_come: bool = False) -> Report:
    handlers_before = stop_on_signals(job)
    job.start()
    if view:
        watch(job, view)
    job.wait()
    # After the last job ours stay, so that a late signal cannot take the verdict along.
    for number, handler in handlers_before.items() if more_to_come else ():
        signal.signal(number, handler)
    return job.report()


def stop_on_signals(job: Job) -> dict[int, Any]:
    """Returns the handlers that were there before."""
    received: dict[int, float] = {}

    def on_signal(number: int, _: object) -> None:
        last, received[number] = received.get(number), time.monotonic()
        if last is None or (number != HANGUP and received[number] - last > SAME_SIGNAL_S):
            job.run.stop(number)

    numbers = [signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGBREAK", None)]
    if HANGUP and signal.getsignal(HANGUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(HANGUP)
    return {number: signal.signal(number, on_signal) for number in numbers if number}


def watch(job: Job, view: Viewer) -> None:
    viewed = threading.Event()

    def leave_if_stranded() -> None:
        """A dashboard can wait for ever on a terminal that is gone."""
        if not job.result.exception() and not viewed.wait(LOST_TERMINAL_S) and not os.isatty(1):
            os._exit(job.result.result().exit_code)

    threading.Thread(target=leave_if_stranded, daemon=True).start()
    try:
        view(job)
    except Exception:  # a fault in showing a soak must not end it
        traceback.print_exc()
    viewed.set()


def announce(line: str) -> None:
    from stress.cli.console import show

    show(line, error=True)


def run_quietly(plan: Plan, out: str | None) -> Report:
    fetch_runtimes(plan, announce)
    return execute(Job(plan, RunFolder(out)))


def describe(plan: Plan) -> Report:
    """Load the models on the CPU and choose their samples, with no run and no folder."""
    fetch_runtimes(plan, announce)
    return execute(Job(plan.choosing_only(), None), more_to_come=True)
