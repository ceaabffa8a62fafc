"""Everything that one inference needs, made ready in advance so that the loop only calls it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stress.runtime.session import Session
from stress.schema.units import KB
from stress.tensors.differences import differences, same_bits, size_of
from stress.tensors.poison import TELLING_BYTES
from stress.tensors.quantize import dequantized, quantize
from stress.tensors.types import Value, Values, shapes_of
from stress.workload.buffers import OutputBuffer
from stress.workload.checker import Checker
from stress.workload.episodes import Step, Workload

SMALL = 8 * KB  # up to here, poisoning costs next to nothing


class Call(NamedTuple):
    step: Step
    before: Callable[[], object] | None
    run: Callable[[], object]  # the timed part
    differs: Callable[[], object]  # true unless the outputs are bit for bit the baseline
    outputs: Callable[[], Values]


def make_calls(session: Session, checker: Checker, steps: Sequence[Step]) -> list[Call]:
    """One call for each of these steps, to be run round and round in this order."""
    make = bound_calls if checker.workload.bindable and not checker.excused else allocating_calls
    return [with_conversions(call, checker.workload) for call in make(session, checker, steps)]


def bound_calls(session: Session, checker: Checker, steps: Sequence[Step]) -> list[Call]:
    sharing: dict[object, list[Step]] = {}
    for step in steps:
        sharing.setdefault(shapes_of(step.baseline), []).append(step)
    calls = {}
    for group in sharing.values():
        buffer = OutputBuffer(group[0].baseline)
        for previous, step in zip([group[-1], *group], group, strict=False):
            risky = could_pass_unwritten(step.baseline, previous.baseline, checker)
            poison = buffer.poisoner(step.baseline) if risky else None
            run = session.bound(step.inputs, buffer.views)
            differs = buffer.differs_from(step.baseline)
            calls[step] = Call(step, poison, run, differs, buffer.views.copy)
        buffer.poisoner(group[0].baseline)()  # the first call must not find its answer either
    return [calls[step] for step in steps]


def could_pass_unwritten(expected: Values, previous: Values, checker: Checker) -> bool:
    """Whether the previous answer, left where it is, would be taken for this one."""
    size = size_of(expected)
    found = differences(expected, previous, checker.tolerance)
    if len(found) < len(expected):
        return True
    # Where it is cheap, poison also shows a single unwritten element for what it is.
    return size < TELLING_BYTES or (size <= SMALL and any(d.differing < d.size for d in found))


def allocating_calls(session: Session, checker: Checker, steps: Sequence[Step]) -> list[Call]:
    """For strings, containers, devices and shapes that depend on the data."""
    held: list[Value] = []

    def spoil() -> None:
        session.spoil(held)
        held.clear()

    def outputs() -> Values:
        return dict(zip(session.output_names, held, strict=True))

    def call(previous: Step, step: Step) -> Call:
        infer, expected = session.runner(step.inputs), list(step.baseline.values())
        risky = could_pass_unwritten(step.baseline, previous.baseline, checker)
        return Call(
            step,
            spoil if risky else held.clear,
            lambda: held.extend(infer()),
            lambda: checker.excused or not all(map(same_bits, expected, held)),
            outputs,
        )

    return list(map(call, [steps[-1], *steps], steps))


def unchecked_call(session: Session, step: Step, inputs: Callable[[], Values]) -> Call:
    """For --compare 0: new inputs every time, and no look at what comes out."""
    infer: Callable[[], list[Value]] = list
    held: list[Value] = []

    def before() -> None:
        nonlocal infer
        held.clear()
        infer = session.runner(inputs())

    def outputs() -> Values:
        return dict(zip(session.output_names, held, strict=True))

    return Call(step, before, lambda: held.extend(infer()), lambda: False, outputs)


def with_conversions(call: Call, workload: Workload) -> Call:
    """With --time-quantization, do the work of quantizing and dequantizing in the timed part."""
    if not workload.source.model.time_quantization:
        return call
    real = dequantized(call.step.inputs, workload.info.inputs)
    narrow = [(real[s.name], s.dtype, s.scaling) for s in workload.info.inputs if s.scaling]

    def run() -> None:
        # The model's inputs already hold what this gives, and other workers are reading them.
        for values, dtype, scaling in narrow:
            quantize(np.asarray(values), dtype, scaling)
        call.run()
        dequantized(call.outputs(), workload.info.outputs)

    return call._replace(run=run)
