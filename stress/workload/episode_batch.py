"""One worker's batch of new episodes. A step's first call makes the inputs of the next."""

import math
from collections.abc import Iterable
from functools import partial

import numpy as np

from stress.runtime.session import Session
from stress.samples.new import NewInputs
from stress.schema.facts import FIRST_NEW
from stress.tensors.differences import is_finite
from stress.tensors.types import copied
from stress.workload.batches import DrawnBatch
from stress.workload.call import Call
from stress.workload.calls import CallMaker
from stress.workload.episodes import Step, without
from stress.workload.rollout import Rollout, lay_out


class EpisodeBatch(DrawnBatch):
    def __init__(self, maker: CallMaker, source: NewInputs, size: int) -> None:
        super().__init__(maker, source)
        self.workload, self.carrier = maker.workload, maker.carrier
        anchor = self.workload.episodes[0]
        self.length = len(anchor.steps)
        self.trusted = {name for step in anchor.steps for name in step.grown}
        self.steps = [self.step_at(place // self.length, {}) for place in range(size)]
        for place, step in enumerate(self.steps):
            step.number = place % self.length
        self.rollouts: list[Rollout] = []
        self.suspects: list[int] = []  # places whose outputs hold NaN or infinity

    def draw(self, session: Session, batch: int, count: int) -> bool:
        self.rollouts, self.suspects = [], []
        for number, sample in enumerate(self.source.batch(batch, math.ceil(count / self.length))):
            steps = self.steps[number * self.length : (number + 1) * self.length]
            lay_out(self.workload, sample, steps)
            self.rollouts.append(Rollout(self.workload, sample, steps, self.trusted))
        if is_unbound := not self.firsts:
            self.bind(session)
        return is_unbound

    def bind(self, session: Session) -> None:
        run, outputs = self.carrier.run, self.carrier.outputs
        self.repeats = [self.carrier.call(session, step) for step in self.steps]
        self.firsts = [
            Call(
                s,
                partial(self.begin, session, s),
                run,
                partial(self.keep, s),
                outputs,
                s.repair_inputs,
            )
            for s in self.steps
        ]

    def begin(self, session: Session, step: Step) -> None:
        self.rollouts[step.sample - FIRST_NEW].begin(step)
        self.carrier.prepare(session, step, {name: step.inputs[name] for name in step.carried})

    def keep(self, step: Step) -> None:
        outputs = self.carrier.outputs()
        # Small ones will be spoilt, and any would keep a reloaded session's memory.
        if not self.workload.carries or self.workload.source.model.reload_every:
            outputs = {
                n: v.copy() if type(v) is np.ndarray else copied(v) for n, v in outputs.items()
            }
        if not is_finite(without(outputs, self.trusted)):
            self.suspects.append(self.place_of(step))
        self.rollouts[step.sample - FIRST_NEW].keep(step, outputs)

    def end_firsts(self) -> None:
        for rollout in self.rollouts:
            rollout.close()

    def not_finite(self, count: int) -> Iterable[int]:
        """A cache that only grows is looked at once, when it is complete."""
        ends = (
            {*range(self.length - 1, count, self.length), count - 1}
            if count and self.trusted
            else ()
        )
        return [*self.suspects, *(n for n in ends if not is_finite(self.steps[n].baseline))]
