"""Types and tensors as the runtime gives and takes them."""

import ctypes
import re
from typing import Any

import numpy as np

from stress.graph.graph import Graph, as_dim
from stress.runtime.ort import ort
from stress.runtime.releases import FOREIGN_TYPES, require
from stress.schema.errors import InputError
from stress.schema.facts import TensorSpec
from stress.tensors.types import (
    DTYPE_BY_CODE,
    ELEMENT_TYPES,
    Array,
    Value,
    dtype_name,
    from_raw,
    raw_size,
    to_raw,
)

CONTAINERS = {"optional": "optional", "seq": "sequence", "map": "map"}
DTYPES = {element.runtime_name: name for name, element in ELEMENT_TYPES.items()}


def element_of(declared: str) -> str:
    return str(re.findall(r"\w+", declared)[-1]).lower()


def spec_of(meta: Any, graph: Graph) -> TensorSpec:
    dtype = DTYPES.get(element_of(meta.type))
    if dtype is None or "sparse" in meta.type:
        raise InputError(
            f"{meta.name!r} has the type {meta.type}, which the runtime cannot exchange with "
            "Python. Add a Cast to the model."
        )
    if not ELEMENT_TYPES[dtype].in_numpy:
        require(FOREIGN_TYPES, f"exchanging {meta.name!r} as {dtype}")
    words = re.findall(r"\w+", meta.type)
    containers = tuple(CONTAINERS[word] for word in words if word in CONTAINERS)
    key = words[words.index("map") + 1] if "map" in words else None
    # The runtime reports [] for a scalar, an unknown rank and a sequence alike.
    shape = tuple(map(as_dim, meta.shape)) or graph.shapes.get(meta.name)
    return TensorSpec(meta.name, dtype, shape, containers, key)


def is_foreign_type(meta: Any) -> bool:
    return not ELEMENT_TYPES[DTYPES.get(element_of(meta.type), "bool")].in_numpy


def is_foreign(value: Value) -> bool:
    """Whether this is a tensor of a type that numpy itself lacks."""
    return isinstance(value, np.ndarray) and not ELEMENT_TYPES[dtype_name(value.dtype)].in_numpy


def is_plain_tensor(value: Value) -> bool:
    return can_bind(value) and not is_foreign(value)


def can_bind(value: Value) -> bool:
    if not isinstance(value, np.ndarray) or value.dtype.hasobject:
        return False
    return ELEMENT_TYPES[dtype_name(value.dtype)].bits >= 8


def ort_value(array: Any) -> Any:
    if not is_foreign(array):
        return ort.OrtValue.ortvalue_from_numpy(array)
    code, raw = ELEMENT_TYPES[dtype_name(array.dtype)].code, to_raw(array)
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, code)
    if raw:
        ctypes.memmove(value.data_ptr(), raw, len(raw))
    return value


def array_of(value: Any) -> Array:
    dtype = DTYPE_BY_CODE[value.element_type()]
    if ELEMENT_TYPES[dtype].in_numpy:
        return np.asarray(value.numpy())
    shape = tuple(value.shape())
    raw = ctypes.string_at(value.data_ptr(), raw_size(dtype, shape))
    return from_raw(raw, dtype, shape).copy()
