"""The baselines in a run folder, by which two runs or two hosts are compared."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np

from stress.schema.facts import Difference
from stress.schema.plan import Tolerance
from stress.tensors.differences import accepts_zeros, differences, is_close
from stress.tensors.files import reading
from stress.tensors.formats import read_npz, write_npz
from stress.tensors.types import Array, Value, Values


def saved_differences(
    one: Path, other: Path, count: int, tolerance: Tolerance | None
) -> list[Difference] | None:
    """None when the folders do not hold enough of the `count` baselines to tell."""
    found: list[Difference] = []
    for index in range(count):
        files = [folder / f"{index:04}.npz" for folder in (one, other)]
        if not all(file.is_file() for file in files):
            return found or None
        expected, actual = map(read_saved, files)
        if expected.keys() != actual.keys():
            return [Difference(", ".join(expected.keys() ^ actual.keys()), "is random in only one")]
        found += differences(expected, actual, tolerance)
    return found


def unproven_outputs(one: Path, other: Path, count: int, tolerance: Tolerance | None) -> list[str]:
    """Of baselines that agree: those that are far apart, under a tolerance that accepts zeros."""
    far, telling = set[str](), set[str]()
    for index in range(count) if tolerance else ():
        expected, actual = (read_saved(folder / f"{index:04}.npz") for folder in (one, other))
        far |= {name for name, value in expected.items() if not is_close(value, actual[name])}
        telling |= {n for n, v in expected.items() if tolerance and not accepts_zeros(v, tolerance)}
    return sorted(far - telling)


def read_saved(file: Path) -> Values:
    with reading(file):
        return {name: restored(array) for name, array in read_npz(file, None).items()}


def restored(array: Array) -> Value:
    """Undo what saving did to strings, sequences and maps."""
    if array.dtype.kind != "U":
        return array
    with suppress(ValueError):
        content = json.loads(array.item()) if not array.ndim else None
        if isinstance(content, list):
            return [
                item if isinstance(item, dict) else restored(np.array(item)) for item in content
            ]
        if isinstance(content, dict):
            return content
    return array.astype(object)


def save_baselines(folder: Path, baselines: list[Values]) -> None:
    with suppress(OSError):  # without them, only the digest in the report can be compared
        for index, baseline in enumerate(baselines):
            write_npz(folder / f"{index:04}.npz", baseline)
