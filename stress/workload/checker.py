"""Find what is wrong with outputs that are not bit for bit their baseline."""

from typing import NamedTuple

import numpy as np

from stress.schema.facts import Difference, FailureKind
from stress.tensors.differences import Band, describe, difference, differences, leaves, nonfinite
from stress.tensors.poison import TELLING_BYTES, is_unwritten, left_over_from
from stress.tensors.quantize import dequantized
from stress.tensors.types import Value, Values
from stress.workload.episodes import Step, Workload


class Fault(NamedTuple):
    kind: FailureKind
    differences: list[Difference]
    expected: Values


class Checker:
    def __init__(self, workload: Workload, excused: set[str]) -> None:
        self.workload, self.model, self.excused = workload, workload.source.model, excused
        self.tolerance = self.model.run_tolerance

    def checked_part(self, outputs: Values) -> Values:
        return without(outputs, self.excused)

    def set_baseline(self, step: Step, outputs: Values) -> list[Fault]:
        """Returns what is wrong with these outputs in themselves."""
        step.baseline = outputs
        faults = nonfinite_faults(step, outputs, set(outputs)) + self.missed(step, outputs)
        step.baseline_is_faulty = bool(faults)
        return faults

    def faults(self, step: Step, actual: Values) -> list[Fault]:
        wrong = self.mismatches(step, actual)
        faults = [Fault("mismatch", wrong, step.baseline)] if wrong else []
        if step.baseline_is_faulty:
            return faults
        if not wrong:  # within tolerance of the baseline may still be too far from the reference
            return nonfinite_faults(step, actual, self.excused) + self.missed(step, actual)
        broken = nonfinite_faults(step, actual, set(actual))
        return faults if broken and is_unwritten(step.baseline, actual) else faults + broken

    def mismatches(self, step: Step, actual: Values) -> list[Difference]:
        found = (
            other_form(name, expected, actual[name])
            if name in self.excused
            else self.other_values(step, name, actual[name])
            for name, expected in step.baseline.items()
        )
        return [item for item in found if item]

    def other_values(self, step: Step, name: str, actual: Value) -> Difference | None:
        expected = step.baseline[name]
        if self.tolerance and isinstance(expected, np.ndarray) and expected.dtype.char in "fd":
            if name not in step.bands:
                step.bands[name] = Band(expected, self.tolerance)
            if step.bands[name].holds(actual):
                return None
        return difference(name, expected, actual, self.tolerance)

    def missed(self, step: Step, actual: Values) -> list[Fault]:
        if not (wanted := self.checked_part(step.reference)):
            return []
        real = dequantized(actual, self.workload.info.outputs)
        found = differences(wanted, real, self.model.reference_tolerance)
        return [Fault("reference", found, wanted)] if found else []

    def held_sample(self, step: Step, actual: Values) -> int | None:
        """The sample whose baseline these wrong values come from, if there is one."""
        for other in self.workload.steps:
            if other is not step and left_over_from(
                other.baseline, step.baseline, actual, TELLING_BYTES
            ):
                return other.sample
        return None


def nonfinite_faults(step: Step, actual: Values, names: set[str]) -> list[Fault]:
    suspects = sorted(names - step.may_be_nonfinite)
    found = [item for name in suspects if (item := nonfinite(name, actual[name]))]
    return [Fault("nonfinite", found, step.baseline)] if found else []


def without(values: Values, names: set[str]) -> Values:
    return {name: value for name, value in values.items() if name not in names}


def other_form(name: str, expected: Value, actual: Value) -> Difference | None:
    """A random output may change its values and sizes, but not its type or rank."""
    pairs = zip(leaves(name, expected), leaves(name, actual), strict=False)
    for (label, wanted), (_, got) in pairs:
        if (wanted.dtype, wanted.ndim) != (got.dtype, got.ndim):
            return Difference(label, f"expected {describe(wanted)}, got {describe(got)}")
    return None
