"""Save inputs and references that are given as arrays, since engines read them from files."""

import os
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stress.schema.errors import InputError, accessing
from stress.tensors.differences import size_of
from stress.tensors.files import MAX_SAMPLES
from stress.tensors.formats import SMALLER, UNNAMED, write_npz
from stress.tensors.types import Value, Values, require_memory


def as_files(given: Any, key: str, folder: Path) -> list[Any]:
    """One sample or an iterable of them, as the values of --input or --reference."""
    is_one = isinstance(given, Mapping) or hasattr(given, "__array__")
    if not is_one and (isinstance(given, bytes) or not isinstance(given, Iterable)):
        raise wrong_type(key, given)
    files, size = [], 0
    for number, item in enumerate([given] if is_one else given):
        label = key if is_one else f"{key}[{number}]"
        if number >= MAX_SAMPLES:
            raise InputError(f"{key}: over the limit of {MAX_SAMPLES:,} samples. {SMALLER}")
        if names_files(item):
            files.append(item)
            continue
        sample = sample_from(item, label)
        size += size_of(sample)
        require_memory(size, f"{label}: with it, the samples", SMALLER)
        with accessing(folder):
            write_npz(path := folder / f"{label}.npz", sample)
        files.append(path)
    if not files:  # a spent generator must not turn into random inputs, or into no reference
        raise InputError(f"{key}: it holds no sample. Give at least one, or leave it out.")
    return files


def names_files(item: Any) -> bool:
    paths = list(item.values()) if isinstance(item, Mapping) else [item]
    return bool(paths) and all(isinstance(path, str | os.PathLike) for path in paths)


def sample_from(item: Any, label: str) -> Values:
    if hasattr(item, "__array__"):
        return {UNNAMED: as_value(item, label)}
    if not isinstance(item, Mapping) or not item:
        raise wrong_type(label, item)
    return {str(name): as_value(value, f"{label}[{name!r}]") for name, value in item.items()}


def as_value(value: Any, label: str) -> Value:
    """A list of arrays is an ONNX sequence, a dict is a map, and None is an absent optional."""
    if value is None:
        return None
    if isinstance(value, dict):
        items = as_value(list(value.values()), label)
        if not isinstance(items, np.ndarray):
            raise wrong_type(label, value)
        return dict(zip(map(str, value), items.tolist(), strict=True))
    if isinstance(value, list) and any(isinstance(item, np.ndarray | dict) for item in value):
        return [as_value(item, label) for item in value]
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{label}: not an array ({error}). Convert it with numpy.") from None
    if array.dtype.hasobject and not all(isinstance(item, str) for item in array.flat):
        raise wrong_type(label, value)
    return array


def wrong_type(label: str, found: object) -> InputError:
    return InputError(
        f"{label}: expected an array, a dict of arrays, a path or an iterable of these, found "
        f"{reprlib.repr(found)}."
    )
