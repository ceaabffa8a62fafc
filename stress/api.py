"""Runs as functions. Nothing here prints or handles signals, so any thread may call it."""

import os
import re
import signal
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stress.planning.arguments import ModelArgument, plan_from_arguments
from stress.planning.audits import BUDGET_S, audit_plan
from stress.runtime.environments import interpreter_for
from stress.schema.errors import InputError
from stress.schema.plan import Plan
from stress.schema.report import Report, Run
from stress.storage.folder import RunFolder, new_folder
from stress.supervisor.run import Supervisor

if TYPE_CHECKING:
    from stress.cluster.connect import Cluster

WAKE_S = 0.2  # on Windows, only a timed wait lets signals in


def run(
    *models: ModelArgument, out: str | os.PathLike[str] | None = None, **options: Any
) -> Report:
    """Stress these models together, and return the report. A failure is a verdict, not an error.

    A model is the path of a file, a folder or a plan, or a dict with `path` and the other keys of
    a plan's [[model]]. The options are a plan's keys. `input` and `reference` also take an array,
    a dict of arrays, or an iterable of either. `out` names the run folder.

    Raises InputError, with the command line's message, if the run cannot start.
    """
    return carry_out(models, options, out, lambda plan: plan)


def audit(
    *models: ModelArgument, out: str | os.PathLike[str] | None = None, **options: Any
) -> Report:
    """The deep audit, with the arguments of `run`. `duration` is its budget."""
    options["duration"] = options.get("duration") or BUDGET_S
    return carry_out(
        models, options, out, lambda plan: audit_plan(plan, plan.duration_s or BUDGET_S)
    )


def carry_out(
    models: Sequence[ModelArgument],
    options: dict[str, Any],
    out: str | os.PathLike[str] | None,
    adapt: Callable[[Plan], Plan],
) -> Report:
    with tempfile.TemporaryDirectory(prefix="modelstress-") as scratch:
        plan = adapt(plan_from_arguments(models, options, Path(scratch)))
        if not isinstance(out, str | os.PathLike | None) or "\0" in str(out):
            raise InputError(f"out: expected the path of a folder, found {out!r}.")
        fetch_runtimes(plan, announce=lambda line: None)
        job = Job(plan, RunFolder(os.path.abspath(out or new_folder())))
        job.start()
        try:
            return job.report()
        except InputError as error:  # the user knows these files as arguments
            argument = rf"{re.escape(scratch)}\W\w+\W(\S+?)\.npz"
            raise InputError(re.sub(argument, r"\1", str(error))) from None
        except BaseException:  # Ctrl-C or a test's timeout must leave reports, and no engine
            job.run.stop(signal.SIGINT)
            job.wait()
            raise


def fetch_runtimes(plan: Plan, announce: Callable[[str], None]) -> None:
    """Before the run begins, so that Ctrl-C or a refusal leaves no run folder."""
    for runtime in plan.runtimes:
        interpreter_for(runtime, announce)


class Job:
    """A run on a thread of its own, carried through to its reports."""

    def __init__(
        self,
        plan: Plan,
        folder: RunFolder | None,
        cluster: "Cluster | None" = None,
        on_log: Callable[[str], None] | None = None,
    ) -> None:
        self.folder = folder
        self.result: Future[Report] = Future()
        self.run: Run
        if cluster and folder:
            from stress.cluster.controller import Controller

            self.run = Controller(plan, folder, cluster)
        else:
            self.run = Supervisor(plan, folder, on_log)

    def start(self) -> None:
        threading.Thread(target=self.work, daemon=True).start()

    def work(self) -> None:
        try:
            report = self.run.run()
            self.result.set_result(write_reports(self.folder, report) if self.folder else report)
        except BaseException as error:
            self.result.set_exception(error)

    def is_over(self, wait_s: float = 0.0) -> bool:
        return bool(futures.wait([self.result], wait_s).done)

    def wait(self) -> None:
        while not self.is_over(WAKE_S):
            pass

    def report(self) -> Report:
        self.wait()
        report = self.result.result()
        has_results = any(m.inferences or (m.audit and report.plan.audit_s) for m in report.models)
        if report.verdict == "error" and not has_results:
            raise InputError(report.reason)
        return report


def write_reports(folder: RunFolder, report: Report) -> Report:
    from stress.report.html import to_html
    from stress.report.junit import to_junit
    from stress.storage.formats import to_json

    return folder.finish(
        report, {"report.json": to_json, "junit.xml": to_junit, "report.html": to_html}
    )
