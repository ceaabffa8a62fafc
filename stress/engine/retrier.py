"""Run a step that failed again, and number its results so that equal ones match."""

import itertools
from collections.abc import Callable
from functools import partial

from stress.engine.model import Model
from stress.runtime.session import Session
from stress.schema.facts import Phase
from stress.tensors.types import Values, copy_of
from stress.workload.call import Call
from stress.workload.calls import CallMaker
from stress.workload.episodes import Step
from stress.workload.failures import CallId

RIGHT, FAILED = 0, -1
RESULTS_KEPT = 8


class Retrier:
    def __init__(self, model: Model, failed: CallId) -> None:
        assert model.checker
        self.checker, self.failed, self.status = (
            model.checker,
            failed,
            model.statuses[failed.worker],
        )
        is_gone = model.failures.evidence.reloaded
        self.failed_session = None if is_gone else model.sessions.of(failed.worker)
        self.wrong: list[Values] = []
        self.unkept = itertools.count(RESULTS_KEPT + 1)

    def on(
        self, session: Session, after: Step | None = None, fill: int | None = None
    ) -> Callable[[], int]:
        """With `fill`, the outputs hold that byte before the call, and not the usual poison."""
        step = self.failed.step
        maker = CallMaker(self.checker, [step])
        # The call before has no baseline if it returned an error.
        calls = [
            maker.call(session, each) if each.baseline else maker.allocating(session, each)
            for each in filter(None, (after, step))
        ]
        if fill is not None and maker.binds:
            calls[-1] = calls[-1]._replace(
                before=partial(maker.buffer_for(step.baseline).fill, fill)
            )
        is_other_build = self.checker.model.on_device and session is not self.failed_session
        return partial(self.run, calls, [] if is_other_build else None)

    def run(self, calls: list[Call], own_baseline: list[Values] | None) -> int:
        """Another session on a device has a baseline of its own: its first near answer."""
        try:
            for call in calls:
                with self.status.showing(Phase.TRIAGE, self.failed.number, call.step.sample):
                    outputs = call.make()
                call.step.repair_inputs()
        except Exception:
            return FAILED
        if not self.checker.mismatches(self.failed.step, outputs):
            return RIGHT
        if own_baseline is not None and self.checker.agree_between_sessions(
            self.failed.step.baseline, outputs
        ):
            own_baseline[:] = own_baseline or [copy_of(outputs)]
            if self.checker.agree(own_baseline[0], outputs):
                return RIGHT
        for number, known in enumerate(self.wrong, 1):
            if self.checker.agree(known, outputs):
                return number
        if len(self.wrong) == RESULTS_KEPT:
            return next(self.unkept)
        self.wrong.append(copy_of(outputs))
        return len(self.wrong)
