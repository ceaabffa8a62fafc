"""Carry a run to its reports, whatever signals arrive, while something else shows it."""

import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future

from stress.errors import InputError
from stress.plan import Plan
from stress.results import Report, Run
from stress.supervisor.folder import RunFolder
from stress.supervisor.run import Supervisor

Viewer = Callable[[Run, Future[Report]], None]
SAME_SIGNAL_S = 0.05  # `timeout` and shells signal a process and then its whole group
LOST_TERMINAL_S = 2.0


def execute(
    run: Run, folder: RunFolder | None, view: Viewer | None = None, more_to_come: bool = False
) -> Report:
    result: Future[Report] = Future()
    received: dict[int, float] = {}
    hangup = getattr(signal, "SIGHUP", None)
    viewed = threading.Event()

    def on_signal(number: int, _: object) -> None:
        last, received[number] = received.get(number), time.monotonic()
        if last is None or (number != hangup and received[number] - last > SAME_SIGNAL_S):
            run.stop(number)

    def work() -> None:
        try:
            report = run.run()
            report = write_reports(folder, report) if folder else report
        except BaseException as error:
            result.set_exception(error)
            return
        result.set_result(report)
        if view and not viewed.wait(LOST_TERMINAL_S) and not os.isatty(1):
            os._exit(report.exit_code)  # a dashboard can wait for ever on a terminal that is gone

    before = {}
    for name in ("SIGINT", "SIGTERM", "SIGBREAK", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and (number != hangup or signal.getsignal(number) != signal.SIG_IGN):  # nohup
            before[number] = signal.signal(number, on_signal)
    threading.Thread(target=work, daemon=True).start()
    try:
        if view:
            view(run, result)
    except Exception:  # a fault in showing a soak must not end it
        traceback.print_exc()
    viewed.set()
    while not wait(result, 0.2):  # on Windows, only a timed wait lets signals in
        pass
    # After the last run they stay, so that a late signal cannot take the verdict along.
    for number, handler in before.items() if more_to_come else ():
        signal.signal(number, handler)
    report = result.result()
    if report.verdict == "error" and not any(model.inferences for model in report.models):
        raise InputError(report.reason)
    return report


def run_quietly(plan: Plan, out: str | None) -> Report:
    folder = RunFolder(out)
    return execute(Supervisor(plan, folder), folder)


def describe(plan: Plan) -> Report:
    """Load the models on the CPU and choose their samples, with no run and no folder."""
    return execute(Supervisor(plan.choosing_only(), None), None, more_to_come=True)


def wait(result: Future[Report], seconds: float) -> bool:
    try:
        result.exception(seconds)
    except TimeoutError:
        return False
    return True


def write_reports(folder: RunFolder, report: Report) -> Report:
    from stress.report.html import to_html
    from stress.report.junit import to_junit
    from stress.report.stored import to_json

    return folder.finish(
        report, {"report.json": to_json, "junit.xml": to_junit, "report.html": to_html}
    )
