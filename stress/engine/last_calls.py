"""A worker's answers to a few more new inputs, for the recheck. They enter no figure."""

import random
import time
from collections.abc import Iterator

from stress.engine.answer_store import Answer
from stress.engine.model import Model
from stress.engine.sizing import CALLS_PER_NEW_INPUT
from stress.runtime.ort import error_text
from stress.schema.facts import BATCH_PLACES, FIRST_NEW, Phase
from stress.schema.units import MB
from stress.tensors.differences import size_of
from stress.tensors.types import Values, copy_of
from stress.workload.episodes import Step, unrolled
from stress.workload.failures import CallId
from stress.workload.rollout import refilled

MOST_CALLS, ROOM = 128, 128 * MB  # for a model, and for all models together
LEAST_S, SHARE_OF_THE_RUN, MOST_S = 0.5, 0.05, 30.0
SHORTEST_RUN_S = 1.0  # or as many new inputs as these calls take


class LastCalls:
    """Make these on the worker's own thread, which may have caches of its own."""

    def __init__(self, model: Model, worker: int, run_s: float) -> None:
        self.model, self.worker, self.plan, self.run_s = model, worker, model.context.plan, run_s
        budget_s = 0.0 if model.context.halted else min(MOST_S, SHARE_OF_THE_RUN * run_s)
        self.deadline = time.monotonic() + max(LEAST_S, budget_s)
        self.feeds: dict[object, Values] = {}
        self.calls = 0

    def make(self) -> None:
        model, inputs = self.model, self.model.failures.evidence.calls // CALLS_PER_NEW_INPUT
        if not self.are_wanted() or (inputs < MOST_CALLS and self.run_s < SHORTEST_RUN_S):
            return
        left, room = -(-MOST_CALLS // model.plan.workers), ROOM // self.plan.threads_at_once
        first = FIRST_NEW + next(model.batches[self.worker]) * BATCH_PLACES
        for number in range(first, first + left):
            for answer in self.answers_to(number):
                step = answer.call.step
                if (size := size_of(step.inputs) + size_of(step.baseline)) <= room:
                    model.last_answers.add(answer)
                    left, room = left - 1, room - size
            if left <= 0 or size > room or time.monotonic() > self.deadline:
                return

    def are_wanted(self) -> bool:
        log, is_cut_short = self.model.failures, self.model.context.halted and self.plan.bounded
        has_failed = log.first_mismatch or (log.messages and "error" not in self.model.plan.allow)
        checks = self.plan.checks_outputs and not self.plan.script
        return bool(checks and self.model.workload.new_inputs) and not (has_failed or is_cut_short)

    def answers_to(self, number: int) -> Iterator[Answer]:
        """Of an episode: its last step, its first and one at random."""
        source, stepper = self.model.workload.new_inputs, self.model.workload.stepper
        assert source
        sample, kept = source.build(number), []
        if not stepper:
            yield self.answer(Step(number, sample))
            return
        chosen = {0, random.Random(number).randrange(length := stepper.length(sample))}
        for step in unrolled(stepper, sample, number):
            answer = self.answer(step)
            if answer.error or step.number == length - 1 or time.monotonic() > self.deadline:
                break
            kept += [answer] * (step.number in chosen)
        yield from (answer, *kept)

    def answer(self, step: Step) -> Answer:
        """Each input lies where the one before did, as in the run."""
        self.calls += 1
        call = CallId(Phase.RECHECK, self.calls, self.worker, step)
        feed = refilled(self.feeds.setdefault(tuple(step.inputs), {}), step.inputs)
        session = self.model.sessions.of(self.worker).part(step.part)
        try:
            with self.model.statuses[self.worker].showing(Phase.RECHECK, self.calls, step.sample):
                step.baseline = copy_of(session.run(feed))
        except Exception as error:
            return Answer(call, error_text(error))
        return Answer(call)
