"""Why agreeing with a model's baselines may prove little, and what would help."""

from collections.abc import Iterator

import numpy as np

from stress.schema.errors import InputError
from stress.schema.plan import Tolerance
from stress.tensors.differences import differences, names_with_nan, same_bits, size_of, tensors_in
from stress.tensors.types import Values, dtype_name, is_float
from stress.workload.checker import Checker
from stress.workload.episodes import Step

REAL_INPUTS = "Give realistic inputs with --input or --range."


def weaknesses(checker: Checker, records: list[Values]) -> Iterator[tuple[str, str]]:
    steps, baselines = checker.workload.steps, list(map(checker.checked_part, records))
    if baselines[0] and (sameness := too_alike(baselines, checker.tolerance)):
        yield sameness
    if names := {name for record in records for name in names_with_nan(record)}:
        yield f"its baseline holds NaN in {', '.join(sorted(names))}", REAL_INPUTS
    elif (
        checker.workload.stepper
        and (step := next((s for s in steps if is_out_of_range(checker, [s])), None)) is not None
    ):
        yield f"its outputs hold no finite value at {step.title}", REAL_INPUTS
    if checker.workload.dropped_references or any(
        checker.excused & step.reference.keys() for step in steps
    ):
        yield (
            "its random outputs were not compared with their reference",
            "Turn the randomness off.",
        )


def has_no_finite_value(checker: Checker) -> bool:
    """Whether the baselines hold only NaN and infinity, which no reference asks for."""
    steps = checker.workload.steps
    if not checker.model.cpu_reference and any(step.reference for step in steps):
        return False
    return is_out_of_range(checker, steps)


def is_out_of_range(checker: Checker, steps: list[Step]) -> bool:
    arrays = [
        a for step in steps for a in tensors_in(checker.checked_part(step.baseline)) if a.size
    ]
    return bool(arrays) and all(
        is_float(dtype_name(array.dtype)) and not np.isfinite(array).any() for array in arrays
    )


def too_alike(baselines: list[Values], tolerance: Tolerance | None) -> tuple[str, str] | None:
    first, *others = baselines
    if not any(map(size_of, baselines)):
        return "its outputs are empty", REAL_INPUTS
    if not others:
        constant = all(a.size > 1 and (a == a.flat[0]).all() for a in tensors_in(first))
        return ("its outputs hold one constant value", REAL_INPUTS) if constant else None
    if all(same_bits(list(first.values()), list(other.values())) for other in others):
        return "its outputs are the same for every sample", REAL_INPUTS
    if tolerance and not any(differences(first, other, tolerance) for other in others):
        return "one sample's outputs would pass for another's", "Lower --atol or --rtol."
    return None


def require_checkable_reference(checker: Checker) -> None:
    model, references = checker.model, [step.reference for step in checker.workload.steps]
    given = (any(references) or checker.workload.dropped_references) and not (
        model.test_case or model.cpu_reference
    )
    if given and not any(map(checker.checked_part, references)):
        raise InputError(
            f"{model.name}: its reference cannot be checked, since those outputs are random. "
            "Give inputs that turn the randomness off, or drop --reference."
        )
