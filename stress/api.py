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
from stress.planning.comparisons import require_two
from stress.planning.loads import SEARCH_S, require_streams
from stress.runtime.environments import interpreter_for
from stress.schema.errors import InputError
from stress.schema.plan import Plan
from stress.schema.report import Report, Run
from stress.storage.folder import RunFolder, new_folder
from stress.supervisor.run import Supervisor

if TYPE_CHECKING:
    from stress.cluster.connect import Cluster

Out = str | os.PathLike[str] | None
WAKE_S = 0.2  # on Windows, only a timed wait lets signals in


def run(*models: ModelArgument, out: Out = None, **options: Any) -> Report:
    """Stress these models together, and return the report. A failure is a verdict, not an error.

    A model is the path of a file, a folder or a plan, or a dict with `path` and the other keys of
    a plan's [[model]]. The options are a plan's keys. `input` and `reference` also take an array,
    a dict of arrays, or an iterable of either. `out` names the run folder.

    Raises InputError, with the command line's message, if the run cannot start.
    """
    return carry_out(models, options, out, lambda plan: Job(plan, open_folder(plan, out)))


def audit(*models: ModelArgument, out: Out = None, **options: Any) -> Report:
    """The deep audit, with the arguments of `run`. `duration` is its budget."""
    options["duration"] = options.get("duration") or BUDGET_S

    def job(plan: Plan) -> Job:
        plan = audit_plan(plan, plan.duration_s or BUDGET_S)
        return Job(plan, open_folder(plan, out))

    return carry_out(models, options, out, job)


def capacity(*models: ModelArgument, out: Out = None, **options: Any) -> Report:
    """The most streams, each of them every model at its `rate`. `duration` is the budget."""
    options["duration"] = options.get("duration") or SEARCH_S

    def job(plan: Plan) -> Job:
        require_streams(plan)
        words = ["modelstress", *(f"{model.name}={model.path}" for model in plan.models)]
        return capacity_job(plan, open_folder(plan, out), words)

    return carry_out(models, options, out, job)


def compare(
    first: ModelArgument, second: ModelArgument, *, out: Out = None, **options: Any
) -> Report:
    """Both models on the same inputs. `report.agreement` says how far their outputs agree."""

    def job(plan: Plan) -> Job:
        require_two(plan)
        return comparison_job(plan, open_folder(plan, out))

    return carry_out((first, second), options, out, job, compares=True)


def capacity_job(plan: Plan, folder: RunFolder, words: list[str]) -> "Job":
    from stress.supervisor.capacity import CapacitySearch

    return Job(plan, folder, run=CapacitySearch(plan, folder, words))


def comparison_job(plan: Plan, folder: RunFolder) -> "Job":
    from stress.supervisor.comparison import Comparison

    return Job(plan, folder, run=Comparison(plan, folder))


def open_folder(plan: Plan, out: Out) -> RunFolder:
    fetch_runtimes(plan, announce=lambda line: None)
    return RunFolder(os.path.abspath(out or new_folder()))


def carry_out(
    models: Sequence[ModelArgument],
    options: dict[str, Any],
    out: Out,
    make_job: Callable[[Plan], "Job"],
    compares: bool = False,
) -> Report:
    if not isinstance(out, str | os.PathLike | None) or "\0" in str(out):
        raise InputError(f"out: expected the path of a folder, found {out!r}.")
    with tempfile.TemporaryDirectory(prefix="modelstress-") as scratch:
        job = make_job(plan_from_arguments(models, options, Path(scratch), compares))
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
        run: Run | None = None,
    ) -> None:
        self.folder = folder
        self.result: Future[Report] = Future()
        self.run: Run
        if run:
            self.run = run
        elif cluster and folder:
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
            if self.folder:
                self.folder.close()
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
    from stress.report.files import EXPORTERS
    from stress.storage.formats import to_json

    return folder.finish(report, {"report.json": to_json, **EXPORTERS})
