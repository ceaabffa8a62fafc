"""The inputs that each of a model's files is audited on."""

import itertools
import random
from collections.abc import Iterator

from stress.audit.findings import Case
from stress.graph.noise_offset import with_noise_offset
from stress.schema.facts import BATCH_PLACES, FIRST_NEW, sample_name
from stress.tensors.types import Values, shapes_of
from stress.workload.episodes import Step, Workload

NEW_INPUTS, MOST_SHAPES = 2, 8


class Cases:
    def __init__(self, workload: Workload, hard_inputs: bool) -> None:
        self.workload = workload
        self.hard_inputs = workload.hard_inputs if hard_inputs else None

    def ordinary(self, part: int, has_steady_answers: bool) -> list[Case]:
        """Of an episode, the last step comes first: it has the most state, and then the first."""
        steps: list[Step] = []
        for episode in self.workload.rotated:
            own = [step for step in episode.steps if step.part == part]
            steps += dict.fromkeys([*own[-1:], *own[:1]])
        cases = [self.of_step(step, has_steady_answers) for step in steps]
        # A merged decoder reads its prompt in a branch of its own.
        has_branches = any("use_cache" in name for step in steps[:1] for name in step.inputs)
        required = [case._replace(is_required=True) for case in cases[: 1 + has_branches]]
        others = self.requiring_each_shape(cases)[len(required) :]
        return [*required, *(() if part else self.generated()), *others]

    def requiring_each_shape(self, cases: list[Case]) -> list[Case]:
        """The shapes that the user listed. Files may have any number."""
        if self.workload.stepper or self.workload.source.given:
            return cases
        firsts = {shapes_of(case.inputs): case for case in reversed(cases)}
        required = {case.sample for case in list(firsts.values())[-MOST_SHAPES:]}
        return [case._replace(is_required=case.sample in required) for case in cases]

    def middle_steps(self, part: int, has_steady_answers: bool) -> Iterator[Case]:
        episodes = (episode.steps[1:-1] for episode in self.workload.rotated)
        steps = [step for own in episodes for step in own if step.part == part]
        for step in random.Random(0).sample(steps, len(steps)):
            yield self.of_step(step, has_steady_answers)

    def more_new_inputs(self, part: int) -> Iterator[Case]:
        if self.workload.new_inputs and not part:
            yield from map(self.new_input, itertools.count(NEW_INPUTS))

    def new_input(self, number: int) -> Case:
        assert self.workload.new_inputs
        sample = FIRST_NEW + (1 + number) * BATCH_PLACES
        inputs = self.first_step(self.workload.new_inputs.build(sample))
        return self.case(sample_name(sample), inputs)._replace(sample=sample)

    def without_baselines(self, part: int) -> list[Case]:
        if not self.workload.stepper:
            return self.ordinary(part, False)
        return [self.of_step(s, False) for s in self.workload.trial_steps if s.part == part]

    def generated(self) -> Iterator[Case]:
        """A new input comes early, since only those use all of 8 bits."""
        workload = self.workload
        if workload.first_rejected is not None:
            case = self.case("the first input that was generated", workload.first_rejected)
            yield case._replace(is_required=True)
        has_bytes = any(spec.dtype in ("int8", "uint8") for spec in workload.info.inputs)
        for number in range(NEW_INPUTS) if workload.new_inputs else ():
            yield self.new_input(number)._replace(is_required=has_bytes and not number)

    def hard(self, part: int, number: int) -> list[Case]:
        """Only the first file's inputs are ours to choose."""
        found = self.hard_inputs.round(number) if self.hard_inputs and not part else ()
        cases = (self.case(f"an input with {label}", self.first_step(s)) for label, s in found)
        return [case._replace(is_hard=True) for case in cases]

    def first_step(self, sample: Values) -> Values:
        stepper = self.workload.stepper
        return stepper.inputs(sample, 0, {}, {}) if stepper else sample

    def of_step(self, step: Step, has_answers: bool) -> Case:
        label = " of ".join(filter(None, (step.title, sample_name(step.sample))))
        inputs = step.whole_feed() if step.carried else step.inputs
        case = self.case(label, inputs, step.part)
        return case._replace(sample=step.sample, answers=step.baseline if has_answers else None)

    def case(self, label: str, inputs: Values, part: int = 0) -> Case:
        has_noise = self.workload.content and not part
        step = "one step" if self.workload.stepper else ""
        return Case(label, with_noise_offset(inputs) if has_noise else inputs, step=step)
