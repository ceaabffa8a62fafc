"""After the run, hold the session that made it to a fresh one, on inputs that neither has seen.

A cache that has gone wrong gives a new input the same wrong answer twice, and the anchors the right
ones that it learnt early. Neither shows during the run.
"""

import itertools
import time
from collections import Counter
from collections.abc import Iterator

from stress.engine.model import Model
from stress.engine.sizing import BATCH_BYTES, CALLS_PER_NEW_INPUT, LARGEST_BATCH
from stress.runtime.apart import run_apart
from stress.runtime.ort import error_text
from stress.runtime.session import Session
from stress.runtime.values import is_plain_tensor
from stress.schema.facts import BATCH_PLACES, FIRST_NEW, Phase
from stress.schema.messages import Explained, Interval
from stress.tensors.differences import differences, size_of
from stress.tensors.types import Values, copy_of
from stress.workload.checker import Fault
from stress.workload.episodes import Step
from stress.workload.failures import CallId
from stress.workload.rollout import refilled

BUDGET_S, LEAST_BUDGET_S = 1.0, 0.1  # for all models together, and for each
STEPS_PER_EPISODE = 4


class Recheck:
    def __init__(self, model: Model) -> None:
        assert model.checker
        self.model, self.checker, self.log = model, model.checker, model.failures
        self.status, self.workload = model.statuses[0], model.workload
        self.failures: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()

    def run(self) -> None:
        for call, text in self.log.first_invalid.values():
            self.confirm_invalid(call, text)
        if self.model.context.plan.checks_outputs and not self.errors:
            self.compare_sessions()
        send, index = self.model.context.send, self.model.index
        send(Interval(index, 0, None, failures=dict(self.failures), errors=dict(self.errors)))
        if self.failures:
            send(Explained(index, self.log.evidence))

    def confirm_invalid(self, call: CallId, text: str) -> None:
        """The plain session that also failed on this input shares the process, and its faults."""
        plan, inputs = self.model.plan.part(call.step.part), call.step.inputs
        if not all(map(is_plain_tensor, inputs.values())):
            return
        limit_s = self.model.context.plan.timeout_s
        with self.status.showing(Phase.LOADING):
            ending = run_apart(plan.unoptimized(), 1, self.workload.content, [inputs], limit_s)
        if ending.sound:
            text = f"a new input that a fresh process takes, and this one no longer does: {text}"
            self.errors[self.log.error(call, text)] += 1

    def compare_sessions(self) -> None:
        """The old session goes first, so that the memory need not hold both."""
        sessions = self.model.sessions
        answered = list(self.answers_of(sessions.of(0)))
        sessions.reload(0)
        # In another order and each at an address of its own, or it might go wrong in the same way.
        feeds = {call.number: copy_of(call.step.inputs) for call, _ in reversed(answered)}
        fresh = {
            call.number: self.answer(sessions.of(0), call, feeds[call.number])
            for call, _ in reversed(answered)
        }
        if not self.is_another_build(sessions.of(0)):
            for call, old in answered:
                self.compare(call, old, fresh[call.number])

    def answers_of(self, session: Session) -> Iterator[tuple[CallId, Values | str]]:
        """Each input lies where the one before did, as in the run."""
        deadline = time.monotonic() + max(
            LEAST_BUDGET_S, BUDGET_S / len(self.model.context.plan.models)
        )
        most = min(LARGEST_BATCH, self.log.evidence.calls // CALLS_PER_NEW_INPUT)
        feeds: dict[object, Values] = {}
        room = BATCH_BYTES
        for number, step in enumerate(itertools.islice(self.new_steps(), most), 1):
            call = CallId(Phase.RECHECK, number, 0, step)
            feed = refilled(feeds.setdefault(tuple(step.inputs), {}), step.inputs)
            answer = self.answer(session, call, feed)
            step.baseline = {} if isinstance(answer, str) else answer
            yield call, answer
            room -= size_of(step.inputs) + size_of(step.baseline)
            if room < 0 or time.monotonic() > deadline:
                return

    def new_steps(self) -> Iterator[Step]:
        """The caller gives each its baseline, from which an episode's next step goes on."""
        source, stepper = self.workload.new_inputs, self.workload.stepper
        assert source
        first = FIRST_NEW + next(self.model.batches[0]) * BATCH_PLACES
        for number in range(first, first + LARGEST_BATCH):
            sample, step = source.build(number), Step(number, {})
            if not stepper:
                yield Step(number, sample)
                continue
            for place in range(min(STEPS_PER_EPISODE, stepper.length(sample))):
                inputs = stepper.inputs(sample, place, step.inputs, step.baseline)
                title = stepper.title(sample, place)
                yield (step := Step(number, inputs, part=stepper.part(place), title=title))
                if not step.baseline:
                    break

    def answer(self, session: Session, call: CallId, feed: Values) -> Values | str:
        """The outputs, or the error."""
        try:
            with self.status.showing(Phase.RECHECK, call.number, call.step.sample):
                return copy_of(session.part(call.step.part).run(feed))
        except Exception as error:
            return error_text(error)

    def is_another_build(self, fresh: Session) -> bool:
        """A device may pick other kernels each time, and no rule then says how far outputs move."""
        anchor = self.workload.steps[0]
        call = CallId(Phase.RECHECK, 0, 0, anchor)
        answer = self.answer(fresh, call, anchor.whole_feed())
        is_same = isinstance(answer, str) or self.checker.agree(anchor.baseline, answer)
        if self.model.plan.on_device and not is_same:
            return True
        self.compare(call, anchor.baseline, answer)
        return False

    def compare(self, call: CallId, old: Values | str, new: Values | str) -> None:
        if isinstance(old, str) or isinstance(new, str):
            if len(errors := [side for side in (old, new) if isinstance(side, str)]) == 1:
                self.errors[self.log.error(call, errors[0])] += 1
        elif not self.checker.agree_between_sessions(new, old):
            found = differences(self.checker.checked_part(new), old, self.checker.tolerance)
            self.failures["mismatch"] += 1
            self.log.wrong(call, [Fault("mismatch", found, new)], old)
            self.log.note(differs_from_fresh=True)
