"""Make calls: on preallocated buffers where that is possible."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from stress.runtime.session import Session, call_each
from stress.schema.plan import Tolerance
from stress.schema.units import KB
from stress.tensors.differences import differences, digest, same_bits, size_of
from stress.tensors.poison import TELLING_BYTES
from stress.tensors.quantize import dequantized, quantize
from stress.tensors.types import Value, Values, shapes_of
from stress.workload.buffers import OutputBuffer
from stress.workload.call import Call
from stress.workload.carrier import Carrier
from stress.workload.checker import Checker
from stress.workload.episodes import Step, Workload

SMALL = 8 * KB  # up to here, poisoning costs next to nothing


class CallMaker:
    """Makes calls for one worker. They share their output buffers, and may run in any order."""

    def __init__(self, checker: Checker, steps: Sequence[Step]) -> None:
        self.checker, self.workload = checker, checker.workload
        self.binds = self.workload.bindable and not checker.excused
        self.poisons = could_pass_unwritten([step.baseline for step in steps], checker.tolerance)
        self.buffers: dict[object, OutputBuffer] = {}
        self.held: list[Value] = []  # the outputs of the last call that allocates its own
        self.carrier = Carrier(self.workload.carries, bool(checker.excused))

    def call(self, session: Session, step: Step) -> Call:
        if self.workload.carries:
            return self.carrier.call(session, step)
        call = self.bound(session, step) if self.binds else self.allocating(session, step)
        return with_conversions(call, self.workload)

    def buffer_for(self, baseline: Values) -> OutputBuffer:
        if (shapes := shapes_of(baseline)) not in self.buffers:
            self.buffers[shapes] = OutputBuffer(baseline)
            self.buffers[shapes].poisoner(baseline)()
        return self.buffers[shapes]

    def poisoner(
        self, session: Session, step: Step, inverted: bool = False
    ) -> Callable[[], None] | None:
        if not self.poisons:
            return None
        buffer = self.buffer_for(step.baseline)
        poison = buffer.poisoner(step.baseline, inverted)
        if not session.device:
            return poison
        return partial(call_each, (poison, session.device.output_writer(step.fed, buffer.views)))

    def bound(self, session: Session, step: Step) -> Call:
        buffer = self.buffer_for(step.baseline)
        return Call(
            step,
            self.poisoner(session, step),
            session.bound(step.fed, buffer.views),
            buffer.differs_from(buffer.image_of(step.baseline)),
            buffer.views.copy,
            lambda: buffer.repair_guards() + step.repair_inputs(),
        )

    def allocating(self, session: Session, step: Step) -> Call:
        """For strings, containers, devices and shapes that depend on the data."""
        session, held, has_excused = session.part(step.part), self.held, bool(self.checker.excused)
        infer = session.runner(step.whole_feed(), self.poisons)

        def spoil() -> None:
            session.spoil(held)
            held.clear()

        def differs() -> bool:
            baseline = step.baseline.values()
            return has_excused or not baseline or not all(map(same_bits, baseline, held))

        return Call(
            step,
            spoil if self.poisons else held.clear,
            lambda: held.extend(infer()),
            differs,
            lambda: dict(zip(session.output_names, held, strict=True)),
            step.repair_inputs,
        )


def could_pass_unwritten(baselines: Sequence[Values], tolerance: Tolerance | None) -> bool:
    """Whether an earlier answer, left where it is, could be taken for a later one."""
    if tolerance or len(baselines) < 2 or len(set(map(shapes_of, baselines))) > 1:
        return True
    size = size_of(baselines[0])
    for name in baselines[0]:
        if len({digest([{name: baseline[name]}]) for baseline in baselines}) < len(baselines):
            return True
    # Where it is cheap, poison also shows a single unwritten element for what it is.
    found = (d for pair in pairwise(baselines[:8]) for d in differences(*pair, None))
    return size < TELLING_BYTES or (size <= SMALL and any(d.differing < d.size for d in found))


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
