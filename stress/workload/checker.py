"""Find what is wrong with outputs that are not bit for bit their baseline."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stress.schema.facts import Difference, FailureKind, is_rounding_of_a_build
from stress.schema.plan import Tolerance
from stress.tensors.differences import (
    Band,
    accepts_zeros,
    describe,
    difference,
    differences,
    is_close,
    leaves,
    nonfinite,
)
from stress.tensors.poison import TELLING_BYTES, left_over_from
from stress.tensors.quantize import dequantized
from stress.tensors.types import Value, Values, dtype_name, is_integer
from stress.workload.episodes import Step, Workload, without


class Fault(NamedTuple):
    kind: FailureKind
    differences: list[Difference]
    expected: Values
    is_overwrite: bool = False


class Checker:
    def __init__(
        self, workload: Workload, excused: set[str], doubt: Callable[[str, str], None]
    ) -> None:
        self.workload, self.model, self.excused = workload, workload.source.model, excused
        self.tolerance = self.model.run_tolerance
        self.doubt, self.doubted = doubt, set[tuple[str, str]]()
        self.accepting_zeros: dict[tuple[str, str], bool] = {}

    def checked_part(self, outputs: Values) -> Values:
        return without(outputs, self.excused)

    def set_baseline(self, step: Step, outputs: Values) -> list[Fault]:
        """Returns what is wrong with these outputs in themselves."""
        step.baseline = outputs
        faults = nonfinite_faults(step, outputs, outputs.keys() - step.grown) + self.missed(
            step, outputs
        )
        step.baseline_is_faulty = bool(faults)
        return faults

    def faults(self, step: Step, actual: Values) -> list[Fault]:
        if wrong := self.mismatches(step, actual):
            return [Fault("mismatch", wrong, step.baseline)]
        if step.baseline_is_faulty:
            return []
        # Within tolerance of the baseline may still be too far from the reference.
        return nonfinite_faults(step, actual, self.excused & actual.keys()) + self.missed(
            step, actual
        )

    def agree(self, one: Values, other: Values) -> bool:
        return not differences(self.checked_part(one), other, self.tolerance)

    def agree_between_sessions(self, one: Values, other: Values) -> bool:
        """A device may pick other kernels each time that it builds the model."""
        found = differences(self.checked_part(one), other, self.tolerance)
        return not found or (self.model.on_device and is_rounding_of_a_build(found))

    def mismatches(self, step: Step, actual: Values) -> list[Difference]:
        found = (
            other_form(name, expected, actual[name])
            if name in self.excused
            else self.other_values(step, name, actual[name])
            for name, expected in step.baseline.items()
        )
        return [item for item in found if item]

    def other_values(self, step: Step, name: str, actual: Value) -> Difference | None:
        expected, tolerance = step.baseline[name], self.tolerance
        has_band = tolerance and not step.carried  # bands for every cache would fill the memory
        if (
            tolerance
            and has_band
            and isinstance(expected, np.ndarray)
            and expected.dtype.char in "fd"
        ):
            if name not in step.bands:
                step.bands[name] = Band(expected, tolerance)
            found = (
                None
                if step.bands[name].holds(actual)
                else difference(name, expected, actual, tolerance)
            )
        else:
            found = difference(name, expected, actual, tolerance)
        if tolerance and not found:
            self.question("baseline", name, expected, actual, tolerance)
        return found

    def missed(self, step: Step, actual: Values) -> list[Fault]:
        if not (wanted := self.checked_part(step.reference)):
            return []
        real = dequantized(actual, self.workload.info.outputs)
        found = []
        for name, expected in wanted.items():
            integers = any(
                is_integer(dtype_name(array.dtype)) for _, array in leaves(name, expected)
            )
            tolerance = self.model.reference_tolerance(integers)
            if missed := difference(name, expected, real[name], tolerance):
                found.append(missed)
            else:
                self.question("reference", name, expected, real[name], tolerance)
        return [Fault("reference", found, wanted)] if found else []

    def question_all(self, expected: Values, actual: Values) -> None:
        """For outputs that agree with those of another session."""
        if self.tolerance:
            for name, value in self.checked_part(expected).items():
                self.question("baseline", name, value, actual[name], self.tolerance)

    def question(
        self, against: str, name: str, expected: Value, actual: Value, tolerance: Tolerance
    ) -> None:
        """An output passed. That proves nothing if zeros would too, unless it is close anyway."""
        if (key := (against, name)) not in self.accepting_zeros:
            wanted = (getattr(step, against).get(name) for step in self.workload.steps)
            self.accepting_zeros[key] = all(accepts_zeros(value, tolerance) for value in wanted)
        if self.accepting_zeros[key] and key not in self.doubted and not is_close(expected, actual):
            self.doubted.add(key)
            flags = "--atol and --rtol" if against == "baseline" else "--ref-atol and --ref-rtol"
            self.doubt(
                f"output {name!r} is not close to its {against}, and passed only by a "
                "tolerance that would accept zeros too",
                f"Lower {flags} to well under the size of its values.",
            )

    def held_sample(self, step: Step, actual: Values, previous: Step | None = None) -> int | None:
        """The sample whose baseline these wrong values come from, if there is one."""
        for other in filter(None, (previous, *self.workload.steps)):
            if (
                (other.sample, other.number) != (step.sample, step.number)
                and other.baseline
                and left_over_from(other.baseline, step.baseline, actual, TELLING_BYTES)
            ):
                return other.sample
        return None


def nonfinite_faults(step: Step, actual: Values, names: set[str]) -> list[Fault]:
    each = (
        nonfinite(name, actual[name], name not in step.may_be_nan, name not in step.may_be_infinite)
        for name in sorted(names)
    )
    found = list(filter(None, each))
    return [Fault("nonfinite", found, step.baseline)] if found else []


def other_form(name: str, expected: Value, actual: Value) -> Difference | None:
    """A random output may change its values and sizes, but not its type or rank."""
    pairs = zip(leaves(name, expected), leaves(name, actual), strict=False)
    for (label, wanted), (_, got) in pairs:
        if (wanted.dtype, wanted.ndim) != (got.dtype, got.ndim):
            return Difference(label, f"expected {describe(wanted)}, got {describe(got)}")
    return None
