"""Compare the baselines that two models left in a run folder, on the same inputs."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from stress.schema.answers import Agreement
from stress.schema.errors import InputError
from stress.schema.facts import TensorSpec
from stress.schema.plan import safe_file_name
from stress.schema.report import ModelReport
from stress.storage.baselines import read_saved
from stress.tensors.agreement import AgreementMeter
from stress.tensors.differences import leaves
from stress.tensors.quantize import dequantize
from stress.tensors.types import Array, Value, Values


def measure_agreement(
    folder: Path, first: ModelReport, second: ModelReport
) -> tuple[list[Agreement], list[str]]:
    """Also returns the first model's outputs that the second has no match for."""
    assert first.samples
    ours, theirs = outputs_of(first), outputs_of(second)
    by_name = {spec.name: spec for spec in theirs}
    is_renamed = len(ours) == len(theirs) and not by_name.keys() & {spec.name for spec in ours}
    pairs = (
        zip(ours, theirs, strict=True) if is_renamed else ((s, by_name.get(s.name)) for s in ours)
    )
    matched = {one.name: (one, other, AgreementMeter(one.name)) for one, other in pairs if other}
    parted, wiring = dict.fromkeys(matched, 0), first.info and first.info.wiring
    tokens = wiring.steps - wiring.has_encoder if wiring and wiring.decodes else 0
    for number in range(first.samples.count):
        a, b = (baseline(folder, model, number) for model in (first, second))
        for one, other, meter in matched.values():
            sides = real_values(a, one), real_values(b, other)
            if tokens and sides[0].ndim == 3 and sides[0].shape == sides[1].shape:
                sides = while_the_tokens_agree(*sides, tokens)
                parted[one.name] += bool(other_tokens(*sides).any())
            # Saved keys are all text, so only the specs can tell 1 from "1".
            has_other_keys = one.key_dtype and other.key_dtype and one.key_dtype != other.key_dtype
            same_form = not has_other_keys and have_same_form(a[one.name], b[other.name])
            meter.add(*sides, same_form=same_form)
    lacking = [spec.name for spec in ours if spec.name not in matched]
    return [replace(m.result(), parted=parted[n]) for n, (_, _, m) in matched.items()], lacking


def outputs_of(model: ModelReport) -> list[TensorSpec]:
    """Without random ones, and without what is fed back, which shows in the others."""
    assert model.info and model.session
    left_out = {*model.session.excused, *(model.info.wiring.pairs if model.info.wiring else ())}
    return [spec for spec in model.info.outputs if spec.name not in left_out] or [
        spec for spec in model.info.outputs if spec.name not in model.session.excused
    ]


def baseline(folder: Path, model: ModelReport, number: int) -> Values:
    file = folder / "baselines" / safe_file_name(model.name) / f"{number:04}.npz"
    if not file.is_file():
        raise InputError(f"{file} could not be written. Free some space there.")
    return read_saved(file)


def real_values(outputs: Values, spec: TensorSpec) -> Array:
    """A quantized output as the numbers that it stands for, and a map's values in a row."""
    if not isinstance(value := outputs[spec.name], np.ndarray):
        arrays = [array.ravel() for label, array in leaves("", value) if "(keys)" not in label]
        is_table = arrays and len({array.size for array in arrays}) == 1
        return np.stack(arrays) if is_table else np.concatenate([np.zeros(0), *arrays])
    scaling = spec.scaling or spec.own_scaling
    return dequantize(value, scaling) if scaling and value.dtype.kind in "iu" else value


def have_same_form(first: Value, second: Value) -> bool:
    """What `real_values` drops. A plain tensor may stand for a sequence of maps, as a table."""
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return True
    one, other = (
        [array.tolist() if "(keys)" in label else array.shape for label, array in leaves("", value)]
        for value in (first, second)
    )
    return one == other


def other_tokens(first: Array, second: Array) -> Array:
    return np.asarray((first.argmax(-1) != second.argmax(-1)).any(0))


def while_the_tokens_agree(first: Array, second: Array, tokens: int) -> tuple[Array, Array]:
    """After another token, their inputs differ. The prompt, which uses no cache, does not count."""
    first, second = first[:, -tokens:], second[:, -tokens:]
    end = int(np.append(other_tokens(first, second), True).argmax()) + 1
    return first[:, :end], second[:, :end]
