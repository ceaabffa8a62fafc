"""Calls that hand a large state straight on, from one step's outputs to the next one's inputs.

Of a large cache that only grows, a step checks what it added. The rest passes on unchanged, so any
damage to it is still there when the episode's last step checks all of it.
"""

from collections.abc import Callable

import numpy as np

from stress.runtime.session import Session
from stress.schema.facts import Difference
from stress.tensors.differences import same_bits
from stress.tensors.types import Value, Values, copied, copy_of
from stress.workload.call import Call
from stress.workload.episodes import Step, repaired
from stress.workload.rollout import Rollout


class Carrier:
    """One worker's. After a wrong step, or out of order, a call gets the baseline's state."""

    def __init__(self, carries: bool, has_excused: bool) -> None:
        """One that `carries` nothing serves the new episodes of a model whose state is small."""
        self.carries, self.has_excused = carries, has_excused
        self.forget()

    def forget(self) -> None:
        self.step: Step | None = None  # these three are of the last call
        self.state: Values = {}
        self.returned: list[Value] = []
        self.session: Session | None = None
        self.infer: Callable[[], list[Value]] = list
        # Each tensor of the baseline, by its id, with the runtime's own that was equal to it.
        self.equals: dict[int, tuple[Value, Value]] = {}
        self.unsettled: Call | None = None  # the last call, if it was checked only in part

    def call(self, session: Session, step: Step) -> Call:
        def before() -> None:
            self.prepare(
                session, step, {name: self.own(step.inputs[name]) for name in step.carried}
            )

        def differs() -> bool:
            if self.has_excused or not self.is_right(step):
                return True
            pairs = [(step.inputs[name], value) for name, value in self.state.items()]
            pairs += zip(step.baseline.values(), self.returned, strict=True)
            self.equals = {id(pair[0]): pair for pair in pairs}
            self.unsettled = made if step.grown else None
            return False

        made = Call(step, before, self.run, differs, self.outputs, lambda: self.repair(step))
        return made

    def first_call(self, session: Session, step: Step, rollout: Callable[[], Rollout]) -> Call:
        """It makes the step's inputs and its baseline."""

        def before() -> None:
            rollout().begin(step)
            self.prepare(session, step, {name: step.inputs[name] for name in step.carried})

        def keep() -> None:
            rollout().keep(step, self.outputs() if self.carries else copy_of(self.outputs()))

        return Call(step, before, self.run, keep, self.outputs, step.repair_inputs)

    def own(self, expected: Value) -> Value:
        known, value = self.equals.get(id(expected), (None, None))
        return value if known is expected else copied(expected)

    def prepare(self, session: Session, step: Step, state: Values) -> None:
        if self.session and not self.carries:
            self.session.spoil(self.returned)
        self.step, self.state, self.session = step, state, session.part(step.part)
        self.returned, self.equals, self.unsettled = [], {}, None
        self.infer = self.session.runner(step.fed | state, spoils=not self.carries)

    def run(self) -> None:
        self.returned = self.infer()

    def outputs(self) -> Values:
        assert self.session
        return dict(zip(self.session.output_names, self.returned, strict=True))

    def is_right(self, step: Step) -> bool:
        for (name, expected), actual in zip(step.baseline.items(), self.returned, strict=False):
            if (new := step.grown.get(name)) and np.shape(expected) == np.shape(actual):  # type: ignore[arg-type]
                expected, actual = np.asarray(expected)[new], np.asarray(actual)[new]
            if not same_bits(expected, actual):
                return False
        return bool(step.baseline) and not (step.ends_episode and self.has_other_state(step))

    def has_other_state(self, step: Step) -> bool:
        return not all(same_bits(step.inputs[name], value) for name, value in self.state.items())

    def has_other_outputs(self, step: Step) -> bool:
        return not same_bits(list(step.baseline.values()), self.returned)

    def was_fed_wrong(self, step: Step) -> bool:
        """Whether an earlier step damaged the part of the cache that it did not check."""
        return step is self.step and self.has_other_state(step) and self.has_other_outputs(step)

    def repair(self, step: Step) -> list[Difference]:
        """State that differs though the outputs are right was overwritten by this call."""
        is_overwritten = step is self.step and self.has_other_state(step)
        is_overwritten = is_overwritten and not self.has_other_outputs(step)
        return step.repair_inputs() + (repaired(step.inputs, self.state) if is_overwritten else [])
