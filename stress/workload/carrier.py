"""Calls that hand a large state straight on, from one step's outputs to the next one's inputs.

Of a large cache that only grows, a step checks what it added. The rest passes on unchanged, so any
damage to it is still there when the episode's last step checks all of it.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from stress.runtime.session import Session
from stress.schema.facts import Difference
from stress.tensors.differences import same_bits
from stress.tensors.types import Value, Values, copied, copy_of
from stress.workload.call import Call
from stress.workload.episodes import Step, repaired
from stress.workload.rollout import added_bytes


class Carrier:
    """One worker's. After a wrong step, or out of order, a call gets the baseline's state."""

    def __init__(self, carries: bool, has_excused: bool) -> None:
        """One that `carries` nothing serves the new episodes of a model whose state is small."""
        self.carries, self.has_excused = carries, has_excused
        self.turns = itertools.count()
        self.forget()

    def forget(self) -> None:
        self.step: Step | None = None  # all of these are of the last call
        self.session: Session | None = None
        self.infer: Callable[[], list[Value]] = list
        self.state: Values = {}
        self.returned: list[Any] = []
        self.matched: Values | None = None  # the baseline that it was found to equal
        self.is_unsettled = False  # it was checked only in part

    def call(self, session: Session, step: Step) -> Call:
        def differs() -> bool:
            if self.has_excused or not self.is_right(step):
                return True
            self.matched, self.is_unsettled = step.baseline, bool(step.grown)
            return False

        def before() -> None:
            self.prepare(session, step, self.state_for(step) if step.carried else {})

        return Call(step, before, self.run, differs, self.outputs, lambda: self.repair(step))

    def state_for(self, step: Step) -> Values:
        if self.matched is None or self.matched is not step.follows:
            return copy_of({name: step.inputs[name] for name in step.carried})
        outputs = self.outputs()
        state = {into: outputs[output] for into, output in step.renewed.items()}
        for name in step.carried.difference(state):  # as an encoder's output, these stay
            state[name] = self.state[name] if name in self.state else copied(step.inputs[name])
        return state

    def prepare(self, session: Session, step: Step, state: Values) -> None:
        if self.session and not self.carries:
            self.session.spoil(self.returned)
        self.step, self.state, self.session = step, state, session.part(step.part)
        self.returned, self.matched, self.is_unsettled = [], None, False
        self.infer = self.session.runner(step.fed | state, spoils=not self.carries)

    def run(self) -> None:
        self.returned = self.infer()

    def outputs(self) -> Values:
        assert self.session
        return dict(zip(self.session.output_names, self.returned, strict=True))

    def is_right(self, step: Step) -> bool:
        outputs, baseline = self.outputs(), step.baseline
        if not (baseline and added_bytes(step, outputs) == step.added):
            return False
        if not all(same_bits(baseline[n], outputs[n]) for n in baseline.keys() - step.grown):
            return False
        if not (step.ends_episode and step.carried):
            return True
        # What the runtime writes into a state that has been replaced harms nothing, and comparing
        # it all would cost as much again. So those inputs take turns.
        replaced = list(step.renewed) or [""]
        in_turn = replaced[next(self.turns) % len(replaced)]
        return not self.has_other_state(step, step.carried - {*replaced} | step.carried & {in_turn})

    def has_other_state(self, step: Step, names: Iterable[str]) -> bool:
        return step is self.step and not all(
            same_bits(step.inputs[n], self.state[n]) for n in names
        )

    def has_other_outputs(self, step: Step) -> bool:
        return not same_bits(list(step.baseline.values()), self.returned)

    def was_fed_wrong(self, step: Step) -> bool:
        """Whether an earlier step damaged the part of the cache that it did not check."""
        return self.has_other_state(step, step.carried) and self.has_other_outputs(step)

    def repair(self, step: Step) -> list[Difference]:
        """State that differs though the outputs are right was overwritten by this call."""
        is_overwritten = self.has_other_state(step, step.carried) and not self.has_other_outputs(
            step
        )
        return step.repair_inputs() + (repaired(step.inputs, self.state) if is_overwritten else [])
