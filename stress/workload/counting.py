"""Count new inputs honestly where there are so few possible ones that draws repeat."""

from collections.abc import Sequence

from stress.tensors.differences import tensors_in
from stress.workload.episodes import Step, Workload, without

SLOTS = 1 << 20


class RepeatedInputs:
    """Shared by a model's workers. Two inputs can take one slot, so the count is a lower bound."""

    def __init__(self, workload: Workload) -> None:
        may_repeat = workload.new_inputs and workload.new_inputs.may_repeat
        self.taken = bytearray(b"\0" * SLOTS) if may_repeat else None
        self.count_unseen(workload.steps)

    def count_unseen(self, steps: Sequence[Step]) -> int:
        if (taken := self.taken) is None:
            return len(steps)
        unseen = 0
        for step in steps:
            key = tuple(
                tuple(array.flat) if array.dtype.hasobject else array.tobytes()
                for array in tensors_in(without(step.inputs, step.carried))
            )
            slot = hash(key) % SLOTS
            unseen += not taken[slot]
            taken[slot] = 1
        return unseen
