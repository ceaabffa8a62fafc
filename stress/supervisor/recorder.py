"""Keep the run folder up to date from a thread of its own, so that a slow disk delays nothing."""

import threading

from stress.report.bug_report import bug_report
from stress.schema.facts import Failure
from stress.schema.report import SCHEMA, Bundle, Finding, Report, Snapshot
from stress.storage.bundles import write_bundle
from stress.storage.folder import RunFolder
from stress.supervisor.clock import Clock
from stress.supervisor.state import RunState
from stress.supervisor.totals import SavedFailure


class Recorder:
    def __init__(self, folder: RunFolder, state: RunState, clock: Clock) -> None:
        self.folder, self.state, self.clock = folder, state, clock
        self.bundled: set[str | None] = set()
        self.woken, self.closing = threading.Event(), False
        self.problem: BaseException | None = None
        self.thread = threading.Thread(target=self.keep_recording, daemon=True)

    def wake(self) -> None:
        """Something has happened that must not wait for the next line."""
        self.woken.set()

    def keep_recording(self) -> None:
        try:
            while not self.closing:
                self.record(self.state.snapshot(self.clock.t))
                self.woken.wait(self.folder.next_line_s - self.clock.t)
                self.woken.clear()
        except BaseException as problem:
            self.problem = problem

    def stop(self) -> None:
        self.closing = True
        self.wake()
        self.thread.join()

    def finish(self, last: Snapshot) -> None:
        if self.problem:
            raise self.problem
        self.bundled.clear()  # they are written again, now with their causes
        self.record(last)

    def record(self, snapshot: Snapshot) -> None:
        for saved in self.state.saved_failures():
            if saved.failure.bundle not in self.bundled:
                self.bundled.add(saved.failure.bundle)
                self.bundle(saved, snapshot.report)
        self.folder.record(snapshot)

    def bundle(self, saved: SavedFailure, report: Report) -> None:
        model, failure = self.state.model(saved.model), saved.failure
        if model.info:
            from stress.supervisor.rebuilding import rebuild_inputs  # it needs numpy

            rebuild_inputs(self.folder.path / str(failure.bundle), report.plan, model.info, saved)
        finding = next((f for f in report.findings if explains(f, model.name, failure)), None)
        if finding and failure.diagnosis and failure.diagnosis.has_minimal_model:
            text = bug_report(finding, model, report.environment)
            self.folder.write(f"{failure.bundle}/issue.md", text.encode())
        bundle = Bundle(
            SCHEMA,
            model.name,
            failure,
            cause=finding.cause if finding else None,
            evidence=finding.evidence if finding else "",
            model_file=None,
            model_sha256=model.info.sha256 if model.info else None,
            intra_threads=model.session.intra_threads if model.session else None,
            seed=report.seed,
            environment=report.environment.running(model.versions),
            plan=report.plan,
            inferences=model.inferences,
            device=model.device,
        )
        write_bundle(
            self.folder,
            bundle,
            {each.name: each.info for each in report.models} | {model.name: model.info},
        )


def explains(finding: Finding, model: str, failure: Failure) -> bool:
    """A model's mismatches share one finding, but an audit's failures have one each."""
    if finding.model != model or not finding.failure:
        return False
    if failure.diagnosis or finding.failure.diagnosis:
        return finding.failure == failure
    return finding.kind == failure.kind == "mismatch"
