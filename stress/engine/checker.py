"""Judge outputs that are not bit for bit their baseline."""

from typing import NamedTuple

import numpy as np

from stress.engine.prepare import Prepared
from stress.facts import Difference, FailureKind
from stress.plan import ModelPlan
from stress.tensors.compare import Band, describe, difference, differences, leaves, nonfinite
from stress.tensors.poison import is_unwritten
from stress.tensors.quantize import dequantized
from stress.tensors.types import Value, Values


class Fault(NamedTuple):
    kind: FailureKind
    differences: list[Difference]
    expected: Values


class Checker:
    def __init__(
        self, model: ModelPlan, prepared: Prepared, baselines: list[Values], excused: set[str]
    ) -> None:
        self.model, self.prepared, self.baselines, self.excused = (
            model,
            prepared,
            baselines,
            excused,
        )
        self.tolerance = model.run_tolerance
        self.bands: dict[tuple[int, str], Band] = {}
        # What is wrong with a baseline is reported once, not again with each copy of it.
        self.baseline_faults = [self.inherent_faults(*pair) for pair in enumerate(baselines)]

    def compared(self, outputs: Values) -> Values:
        return without(outputs, self.excused)

    def judge(self, sample: int, actual: Values) -> list[Fault]:
        baseline = self.baselines[sample]
        wrong = self.mismatches(sample, actual)
        faults = [Fault("mismatch", wrong, baseline)] if wrong else []
        if self.baseline_faults[sample]:
            return faults
        if not wrong:  # within tolerance of the baseline may still be too far from the reference
            return self.nonfinite_faults(sample, actual, self.excused) + self.missed(sample, actual)
        broken = self.nonfinite_faults(sample, actual, set(actual))
        return faults if broken and is_unwritten(baseline, actual) else faults + broken

    def mismatches(self, sample: int, actual: Values) -> list[Difference]:
        found = (
            other_form(name, expected, actual[name])
            if name in self.excused
            else self.compare(sample, name, actual[name])
            for name, expected in self.baselines[sample].items()
        )
        return [item for item in found if item]

    def compare(self, sample: int, name: str, actual: Value) -> Difference | None:
        expected = self.baselines[sample][name]
        if self.tolerance and isinstance(expected, np.ndarray) and expected.dtype.char in "fd":
            if (sample, name) not in self.bands:
                self.bands[sample, name] = Band(expected, self.tolerance)
            if self.bands[sample, name].holds(actual):
                return None
        return difference(name, expected, actual, self.tolerance)

    def inherent_faults(self, sample: int, outputs: Values) -> list[Fault]:
        return self.nonfinite_faults(sample, outputs, set(outputs)) + self.missed(sample, outputs)

    def nonfinite_faults(self, sample: int, actual: Values, names: set[str]) -> list[Fault]:
        suspects = sorted(names - self.prepared.may_be_nonfinite[sample])
        found = [item for name in suspects if (item := nonfinite(name, actual[name]))]
        return [Fault("nonfinite", found, self.baselines[sample])] if found else []

    def missed(self, sample: int, actual: Values) -> list[Fault]:
        if not (wanted := self.compared(self.prepared.references[sample])):
            return []
        real = dequantized(actual, self.prepared.info.outputs)
        found = differences(wanted, real, self.model.reference_tolerance)
        return [Fault("reference", found, wanted)] if found else []


def without(values: Values, names: set[str]) -> Values:
    return {name: value for name, value in values.items() if name not in names}


def other_form(name: str, expected: Value, actual: Value) -> Difference | None:
    """A random output may change its values and sizes, but not its type or rank."""
    pairs = zip(leaves(name, expected), leaves(name, actual), strict=False)
    for (label, wanted), (_, got) in pairs:
        if (wanted.dtype, wanted.ndim) != (got.dtype, got.ndim):
            return Difference(label, f"expected {describe(wanted)}, got {describe(got)}")
    return None
