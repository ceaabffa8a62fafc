"""After the run, hold its last answers to new inputs to those of a fresh process.

A cache that has gone wrong gives a new input the same wrong answer twice, and the anchors the right
ones that it learnt early. Neither shows during the run.
"""

import tempfile
from collections import Counter
from pathlib import Path

from stress.engine.answer_store import Answer
from stress.engine.model import Model
from stress.runtime.apart import ApartJob, Request, run_apart, write_job
from stress.runtime.model_file import FileReplaced
from stress.runtime.providers import without_graph_capture
from stress.schema.facts import Phase
from stress.schema.messages import Explained, Interval, Rechecked
from stress.tensors.differences import differences, digest
from stress.tensors.packing import unpacked
from stress.workload.checker import Fault
from stress.workload.failures import CallId

NO_DIGEST = ""  # which no outputs have
ANOTHER_BUILD = "the device built the model anew, and gave the first sample another answer"


def recheck(models: list[Model]) -> None:
    """One process serves all, since starting it takes longer than most of their calls."""
    with tempfile.TemporaryDirectory(prefix="modelstress-") as scratch:
        checks = []
        for model in models:
            try:
                if answers := answers_of(model):
                    checks.append(Recheck(model, answers, Path(scratch, str(model.index))))
            except (OSError, FileReplaced) as error:
                model.context.send(Rechecked(model.index, 0, str(error)))
        if not checks:
            return
        with models[0].statuses[0].showing(Phase.LOADING):
            limit_s = models[0].context.plan.load_timeout_s / 2
            crash = run_apart([check.job for check in checks], limit_s)
        for check in checks:
            check.judge(crash)


def answers_of(model: Model) -> list[Answer]:
    """In the reverse of their order, or the fresh process might go wrong in the same way."""
    if not model.checker or model.failures.first_mismatch:
        return []
    answers = model.last_answers.take()[::-1]
    if answers and model.plan.on_device:  # it shows whether the build is the same
        answers.insert(0, Answer(CallId(Phase.RECHECK, 0, 0, model.workload.steps[0])))
    return answers


class Recheck:
    def __init__(self, model: Model, answers: list[Answer], folder: Path) -> None:
        assert model.checker
        self.model, self.checker, self.log = model, model.checker, model.failures
        self.answers, self.mismatches, self.errors = answers, 0, Counter[str]()
        model.sessions.files.require_unchanged()
        requests = [
            Request(
                call.step.inputs,
                call.step.part,
                NO_DIGEST if error else digest([call.step.baseline]),
            )
            for call, error in answers
        ]
        plan, threads = without_graph_capture(model.plan), model.sessions.settings.intra_threads
        self.job: ApartJob = write_job(folder, plan, threads, model.workload.content, requests)

    def judge(self, crash: str | None) -> None:
        job, send, index = self.job, self.model.context.send, self.model.index
        answered = self.answers[: job.returned]
        shortfall = job.obstacle and f"the fresh process {job.obstacle}"
        if crash and job.is_unfinished and not shortfall:
            self.count_error(self.answers[job.returned].call, f"a fresh process ended with {crash}")
        if self.is_another_build():
            answered, shortfall = [], ANOTHER_BUILD
        for number, answer in enumerate(answered):
            self.compare(number, answer)
        failures = {"mismatch": self.mismatches}
        send(Interval(index, 0, None, failures=failures, errors=dict(self.errors)))
        compared = sum(call.step.is_new and not error for call, error in answered)
        send(Rechecked(index, compared, shortfall))
        if self.mismatches:
            send(Explained(index, self.log.evidence))

    def is_another_build(self) -> bool:
        """A device may pick other kernels each time, and no rule then says how far outputs move."""
        return self.model.plan.on_device and self.job.file(0, "out").exists()

    def compare(self, number: int, answer: Answer) -> None:
        call, error, outputs = answer.call, *(self.job.file(number, s) for s in ("error", "out"))
        if answer.error and not error.exists():
            self.count_error(
                call, f"it rejects an input that a fresh process takes: {answer.error}"
            )
        elif error.exists() and not answer.error:
            text = error.read_text(encoding="utf-8")
            self.count_error(call, f"a fresh process rejects an input that it took: {text}")
        elif outputs.exists():
            old, new = call.step.baseline, unpacked(outputs.read_bytes())
            if self.checker.agree_between_sessions(new, old):
                self.checker.question_all(new, old)
            else:
                found = differences(self.checker.checked_part(new), old, self.checker.tolerance)
                self.mismatches += 1
                self.log.wrong(call, [Fault("mismatch", found, new)], old)
                self.log.note(differs_from_fresh=True)

    def count_error(self, call: CallId, text: str) -> None:
        self.errors[self.log.error(call, text)] += 1
