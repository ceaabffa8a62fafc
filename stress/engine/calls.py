"""Everything that one inference needs, made ready in advance so that the loop only calls it."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stress.engine.checker import Checker
from stress.engine.prepare import Prepared
from stress.runtime.session import Session
from stress.tensors.compare import LARGE, differences, memcmp, same_bits, size_of
from stress.tensors.poison import TELLING_BYTES, poison_for
from stress.tensors.quantize import dequantized, quantize
from stress.tensors.types import ALIGNMENT, Value, Values, aligned_buffer, shapes_of
from stress.units import KB

SMALL = 8 * KB  # up to here, poisoning costs next to nothing


class Call(NamedTuple):
    sample: int
    before: Callable[[], object] | None
    run: Callable[[], object]  # the timed part
    is_exact: Callable[[], bool]
    outputs: Callable[[], Values]


class OutputBuffer:
    """All outputs of one set of shapes, side by side, so that one comparison checks them all."""

    def __init__(self, like: Values) -> None:
        arrays = {name: np.asarray(value) for name, value in like.items()}
        spans = [-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays.values()]
        self.size = sum(spans)
        self.buffer, start = aligned_buffer(self.size)
        self.memory = memoryview(self.buffer)[start : start + self.size]
        self.views: dict[str, Any] = {}
        offset = start
        for (name, array), span in zip(arrays.items(), spans, strict=True):
            self.views[name] = np.ndarray(array.shape, array.dtype, self.buffer, offset)
            offset += span

    def image(self, values: Values) -> bytes:
        for name, view in self.views.items():
            view[...] = values[name]
        return self.memory.tobytes()

    def poisoner(self, expected: Values) -> Callable[[], None]:
        poison = self.image({name: poison_for(np.asarray(v)) for name, v in expected.items()})
        return partial(self.memory.__setitem__, slice(None), poison)

    def matcher(self, expected: Values) -> Callable[[], bool]:
        image = self.image(expected)
        if self.size < LARGE:
            return partial(operator.eq, self.buffer, bytes(self.buffer))
        address = np.frombuffer(self.memory, np.uint8).ctypes.data
        return lambda: not memcmp(address, image, self.size)


def make_calls(
    session: Session, prepared: Prepared, checker: Checker, samples: Sequence[int]
) -> list[Call]:
    """One call for each of these samples, to be run round and round in this order."""
    make = bound_calls if prepared.bindable and not checker.excused else allocating_calls
    calls = make(session, prepared, checker, samples)
    if checker.model.time_quantization:
        return [with_conversions(call, prepared) for call in calls]
    return calls


def bound_calls(
    session: Session, prepared: Prepared, checker: Checker, samples: Sequence[int]
) -> list[Call]:
    baselines = checker.baselines
    sharing: dict[object, list[int]] = {}
    for sample in samples:
        sharing.setdefault(shapes_of(baselines[sample]), []).append(sample)
    calls = {}
    for group in sharing.values():
        buffer = OutputBuffer(baselines[group[0]])
        for previous, sample in zip([group[-1], *group], group, strict=False):
            expected = baselines[sample]
            risky = could_pass_unwritten(expected, baselines[previous], checker)
            poison = buffer.poisoner(expected) if risky else None
            run = session.bound(prepared.samples[sample], buffer.views)
            calls[sample] = Call(sample, poison, run, buffer.matcher(expected), buffer.views.copy)
        buffer.poisoner(baselines[group[0]])()  # the first call must not find its answer either
    return [calls[sample] for sample in samples]


def could_pass_unwritten(expected: Values, previous: Values, checker: Checker) -> bool:
    """Whether the previous answer, left where it is, would be taken for this one."""
    size = size_of(expected)
    found = differences(expected, previous, checker.tolerance)
    if len(found) < len(expected):
        return True
    # Where it is cheap, poison also shows a single unwritten element for what it is.
    return size < TELLING_BYTES or (size <= SMALL and any(d.differing < d.size for d in found))


def allocating_calls(
    session: Session, prepared: Prepared, checker: Checker, samples: Sequence[int]
) -> list[Call]:
    """For strings, containers, devices and shapes that depend on the data."""
    held: list[Value] = []

    def spoil() -> None:
        session.spoil(held)
        held.clear()

    def outputs() -> Values:
        return dict(zip(session.output_names, held, strict=True))

    def call(previous: int, sample: int) -> Call:
        baseline, infer = checker.baselines[sample], session.runner(prepared.samples[sample])
        expected = list(baseline.values())
        risky = could_pass_unwritten(baseline, checker.baselines[previous], checker)
        return Call(
            sample,
            spoil if risky else held.clear,
            lambda: held.extend(infer()),
            lambda: not checker.excused and all(map(same_bits, expected, held)),
            outputs,
        )

    return list(map(call, [samples[-1], *samples], samples))


def unchecked_call(
    session: Session, prepared: Prepared, sample: int, draw: Callable[[], Values]
) -> Call:
    """For --compare 0: new inputs every time, and no look at what comes out."""
    infer: Callable[[], list[Value]] = list
    held: list[Value] = []

    def before() -> None:
        nonlocal infer
        held.clear()
        infer = session.runner(prepared.samples[sample] | draw())

    def outputs() -> Values:
        return dict(zip(session.output_names, held, strict=True))

    call = Call(sample, before, lambda: held.extend(infer()), lambda: True, outputs)
    return with_conversions(call, prepared) if prepared.source.model.time_quantization else call


def with_conversions(call: Call, prepared: Prepared) -> Call:
    """Do the work of quantizing and dequantizing inside the timed part."""
    real = dequantized(prepared.samples[call.sample], prepared.info.inputs)
    narrow = [(real[s.name], s.dtype, s.scaling) for s in prepared.info.inputs if s.scaling]

    def run() -> None:
        # The model's inputs already hold what this gives, and other workers are reading them.
        for values, dtype, scaling in narrow:
            quantize(np.asarray(values), dtype, scaling)
        call.run()
        dequantized(call.outputs(), prepared.info.outputs)

    return call._replace(run=run)
