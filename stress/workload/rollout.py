"""An episode's first run, in which each step gets its inputs from the one before.

Kept for every step, a growing cache would take memory with the square of its length. But a step
only adds to it, so each earlier one is a view of the last.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from stress.schema.units import MB
from stress.tensors.differences import same_bits
from stress.tensors.types import Value, Values, copied
from stress.workload.episodes import Step, Workload, without

CHECKED_WHOLE = 1 * MB  # up to here, all of a cache is compared at every step


class Addition(NamedTuple):
    """A step's `output` is its input `into`, and more along an axis."""

    number: int
    output: str
    into: str
    axis: int
    length: int


def lay_out(workload: Workload, sample: Values, steps: Sequence[Step]) -> None:
    """Tell each step its place in the episode of this sample."""
    stepper, classes = workload.stepper, workload.shape_classes
    assert stepper
    for number, step in enumerate(steps):
        step.number, step.part, step.ends_episode = number, stepper.part(number), step is steps[-1]
        step.title, step.inputs, step.baseline = stepper.title(sample, number), {}, {}
        step.grown, step.added, step.bands = {}, [], {}
        step.shape_class = classes.classify(sample, number) if classes else 0


def fresh_steps(workload: Workload, sample: Values) -> list[Step]:
    assert workload.stepper
    steps = [Step(0, {}) for _ in range(workload.stepper.length(sample))]
    lay_out(workload, sample, steps)
    return steps


class Rollout:
    def __init__(
        self,
        workload: Workload,
        sample: Values,
        steps: Sequence[Step],
        trusted: Collection[str] = (),
    ) -> None:
        """The `trusted` outputs are known only to grow, so a large one is not examined for that."""
        assert workload.stepper
        self.stepper, self.sample, self.steps, self.trusted = (
            workload.stepper,
            sample,
            steps,
            trusted,
        )
        self.pairs = workload.stepper.wiring.pairs if workload.carries else {}
        self.additions: list[Addition] = []
        self.large: set[int] = set()  # the steps whose caches are over CHECKED_WHOLE
        self.kept_bytes = 0

    def begin(self, step: Step) -> None:
        before = self.steps[max(0, step.number - 1)]
        old = step.fed  # before it has inputs, of which `fed` would make a copy
        step.inputs = self.stepper.inputs(self.sample, step.number, before.inputs, before.baseline)
        if self.pairs:
            step.carried = frozenset(step.inputs.keys() & self.pairs.values())
            step.follows, step.renewed = (
                before.baseline,
                {
                    into: output
                    for output, into in self.pairs.items()
                    if into in step.inputs and step.inputs[into] is before.baseline.get(output)
                },
            )
        step.fed = refilled(old, without(step.inputs, step.carried))

    def keep(self, step: Step, outputs: Values) -> None:
        step.baseline = outputs
        self.kept_bytes += sum(getattr(value, "nbytes", 0) for value in outputs.values())
        if step.number and self.pairs:
            self.drop_repeated(self.steps[step.number - 1], step)

    def drop_repeated(self, before: Step, step: Step) -> None:
        """Until `close`, nothing is held for what this step's outputs repeat."""
        fed_back = {o: step.inputs[i] for i, o in step.renewed.items() if o in step.baseline}
        if is_large := sum(getattr(v, "nbytes", 0) for v in fed_back.values()) > CHECKED_WHOLE:
            self.large.add(step.number)
        for output, old in fed_back.items():
            is_trusted = is_large and output in self.trusted
            if (axis := axis_of_addition(old, step.baseline[output], is_trusted)) is not None:
                into, old = self.pairs[output], np.asarray(old)
                self.additions.append(Addition(step.number, output, into, axis, old.shape[axis]))
                self.kept_bytes -= old.nbytes
                before.baseline[output] = step.inputs[into] = None

    def close(self) -> None:
        passed_on = {(each.number - 1, each.output) for each in self.additions}
        while self.additions:
            number, output, into, axis, length = self.additions.pop()
            step, others = self.steps[number], (slice(None),) * axis
            view = np.asarray(step.baseline[output])[(*others, slice(length))]
            self.steps[number - 1].baseline[output] = step.inputs[into] = view
            if number in self.large and (number, output) in passed_on:
                step.grown[output] = (*others, slice(length, None))
        for number in self.large:
            self.steps[number].added = added_bytes(self.steps[number], self.steps[number].baseline)
        self.large.clear()


def added_bytes(step: Step, outputs: dict[str, Any]) -> list[tuple[object, bytes]]:
    return [(outputs[n].shape, outputs[n][new].tobytes()) for n, new in step.grown.items()]


def refilled(old: Values, values: Values) -> Values:
    """A copy of the values, in the `old` memory where it fits: aligning new memory is slow."""
    for name, value in values.items():
        own = old.get(name)
        if isinstance(own, np.ndarray) and own.shape == getattr(value, "shape", None):
            own[...] = value
        else:
            old[name] = copied(value)
    return old


def axis_of_addition(old: Value, new: Value, is_trusted: bool) -> int | None:
    if not (isinstance(old, np.ndarray) and isinstance(new, np.ndarray) and old.ndim == new.ndim):
        return None
    axes = [axis for axis in range(old.ndim) if old.shape[axis] != new.shape[axis]]
    if len(axes) != 1 or old.shape[axes[0]] > new.shape[axes[0]]:
        return None
    return axes[0] if is_trusted or same_bits(old, new[tuple(map(slice, old.shape))]) else None
