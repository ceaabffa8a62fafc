"""One worker's batch of new inputs, and the outputs of their first calls."""

import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any, cast

import numpy as np

from stress.runtime.session import Session
from stress.runtime.values import is_foreign
from stress.samples.new import NewInputs
from stress.schema.facts import FIRST_NEW, Difference
from stress.tensors.differences import is_finite
from stress.tensors.types import ALIGNMENT, Values, copied, copy_of, dtype_name, is_float
from stress.workload.buffers import GUARD
from stress.workload.call import Call
from stress.workload.calls import CallMaker, with_conversions
from stress.workload.episodes import Step, repaired


class DrawnBatch:
    """Every input is a step of its own, with calls that allocate their outputs."""

    length = 1  # of an episode

    def __init__(self, maker: CallMaker, source: NewInputs) -> None:
        self.maker, self.source = maker, source
        anchors = maker.workload.steps
        self.may_be_nan = set[str]().union(*(step.may_be_nan for step in anchors))
        self.may_be_infinite = set[str]().union(*(step.may_be_infinite for step in anchors))
        self.steps: list[Step] = []
        self.firsts: list[Call] = []
        self.repeats: list[Call] = []

    def step_at(self, place: int, inputs: Values) -> Step:
        return Step(FIRST_NEW + place, inputs, {}, self.may_be_nan, self.may_be_infinite)

    def place_of(self, step: Step) -> int:
        return (step.sample - FIRST_NEW) * self.length + step.number

    def end_firsts(self) -> None:
        """No more first calls will come."""

    def draw(self, session: Session, batch: int, count: int) -> bool:
        """Returns whether the calls are others than before."""
        self.steps = list(
            itertools.starmap(self.step_at, enumerate(self.source.batch(batch, count)))
        )
        self.bind(session)
        return True

    def bind(self, session: Session) -> None:
        def keep(call: Call) -> None:
            outputs = call.outputs().items()
            call.step.baseline = {
                n: v.copy() if isinstance(v, np.ndarray) else copied(v) for n, v in outputs
            }

        calls = (self.maker.allocating(session, step) for step in self.steps)
        self.repeats = [with_conversions(call, self.maker.workload) for call in calls]
        self.firsts = [call._replace(differs=partial(keep, call)) for call in self.repeats]

    def release(self) -> None:
        self.firsts, self.repeats = [], []

    def repair(self, count: int) -> tuple[int, list[Difference]] | None:
        """The first place whose call wrote outside its outputs, and what it wrote."""
        found = [(place, step.repair_inputs()) for place, step in enumerate(self.steps[:count])]
        return next((pair for pair in found if pair[1]), None)

    def not_finite(self, count: int) -> Iterable[int]:
        """Places that may hold NaN or infinity."""
        return [n for n, step in enumerate(self.steps[:count]) if not is_finite(step.baseline)]


class SlidingBatch(DrawnBatch):
    """The inputs are windows on pools that are refilled in place, so their calls are made once."""

    def __init__(self, maker: CallMaker, source: NewInputs, size: int) -> None:
        super().__init__(maker, source)
        self.like = maker.workload.steps[source.templates[0].anchor]
        self.pools: dict[str, Any] = source.pools(0, size)
        self.fed_pools = cast(dict[str, Any], copy_of(dict(self.pools)))
        self.steps = [self.step_at(n, source.window(self.pools, n)) for n in range(size)]
        for place, step in enumerate(self.steps):
            windows = source.window(self.fed_pools, place)
            step.fed = self.like.fed | {name: windows[name] for name in self.pools}

    def draw(self, session: Session, batch: int, count: int) -> bool:
        for name, values in self.source.pools(batch, count).items():
            self.pools[name][: values.size] = self.fed_pools[name][: values.size] = values
        for step in self.steps if self.maker.checker.tolerance else ():
            step.bands.clear()
        if is_unbound := not self.firsts:
            self.bind(session)
        return is_unbound

    def bind(self, session: Session) -> None:
        super().bind(session)
        self.repeats = [call._replace(repair=self.repair_inputs) for call in self.repeats]

    def repair_inputs(self) -> list[Difference]:
        return repaired(self.pools, self.fed_pools) + self.like.repair_inputs()

    def repair(self, count: int) -> tuple[int, list[Difference]] | None:
        if found := repaired(self.pools, self.fed_pools):
            stride = ALIGNMENT // self.pools[found[0].output].itemsize
            return min(count - 1, found[0].elements[0].index[0] // stride), found
        return None


class BoundBatch(SlidingBatch):
    """Its outputs also go to the anchors' buffer, and the first ones from there to a slot each."""

    def __init__(self, maker: CallMaker, source: NewInputs, size: int) -> None:
        super().__init__(maker, source, size)
        self.buffer = maker.buffer_for(self.like.baseline)
        row = -(-self.buffer.size // ALIGNMENT) * ALIGNMENT
        self.slots = np.full((size, row), GUARD, np.uint8)[:, : self.buffer.size]
        for step, slot in zip(self.steps, self.slots, strict=True):
            step.baseline = self.buffer.views_in(slot)
        self.floats = {
            name: self.slots[:, start : start + like.nbytes].view(like.dtype)
            for (name, like), start in zip(
                self.buffer.like.items(), self.buffer.offsets.values(), strict=True
            )
            if is_float(dtype_name(like.dtype)) and name not in self.may_be_nan
        }

    def bind(self, session: Session) -> None:
        buffer, workload, like = self.buffer, self.maker.workload, self.like
        # An integer's poison is no NaN, so the two calls must not both be left holding the same.
        poisons = [self.maker.poisoner(session, like, second) for second in (False, True)]
        self.release()
        for step, slot in zip(self.steps, self.slots, strict=True):
            run = session.bound(step.fed, buffer.views)
            first = Call(
                step, poisons[0], run, buffer.copier_to(slot), buffer.views.copy, self.repair_all
            )
            self.firsts.append(first := with_conversions(first, workload))
            self.repeats.append(
                first._replace(before=poisons[1], differs=buffer.differs_from(slot))
            )

    def repair_all(self) -> list[Difference]:
        return self.buffer.repair_guards() + self.repair_inputs()

    def repair(self, count: int) -> tuple[int, list[Difference]] | None:
        if found := self.buffer.repair_guards():
            damaged = [n for n in range(count) if self.buffer.guard_damage(self.slots[n])]
            return min(damaged, default=count - 1), found
        return super().repair(count)

    def not_finite(self, count: int) -> Iterable[int]:
        places: set[int] = set()
        for name, values in self.floats.items():
            fine = (
                ~np.isnan(values[:count])
                if name in self.may_be_infinite
                else np.isfinite(values[:count])
            )
            if not fine.all():
                places.update(np.flatnonzero(~fine.all(axis=1)).tolist())
        return places


def make_batch(maker: CallMaker, source: NewInputs, size: int, may_bind: bool = True) -> DrawnBatch:
    workload = maker.workload
    # A call takes its own copy of a type that numpy lacks, and fixes its noise when it is made.
    is_copied = workload.content or any(map(is_foreign, workload.steps[0].inputs.values()))
    if source.slides and maker.binds and may_bind:
        return BoundBatch(maker, source, size)
    return (
        SlidingBatch(maker, source, size)
        if source.slides and not is_copied
        else DrawnBatch(maker, source)
    )
