"""Values as bytes and back, in their exact types. It is for our own processes, not for files."""

import marshal
from typing import Any

import numpy as np

from stress.tensors.types import Value, Values, dtype_name, numpy_dtype


def packed(values: Values) -> bytes:
    return marshal.dumps({name: without_arrays(value) for name, value in values.items()})


def unpacked(content: bytes) -> Values:
    """Its tensors are read-only."""
    return {name: with_arrays(value) for name, value in marshal.loads(content).items()}


def without_arrays(value: Value) -> object:
    if isinstance(value, np.ndarray):
        elements = value.ravel().tolist() if value.dtype.hasobject else value.tobytes()
        return dtype_name(value.dtype), value.shape, elements
    return list(map(without_arrays, value)) if isinstance(value, list) else value


def with_arrays(value: Any) -> Value:
    if not isinstance(value, tuple):
        return list(map(with_arrays, value)) if isinstance(value, list) else value
    dtype, shape, elements = value
    read: Any = np.frombuffer if isinstance(elements, bytes) else np.array
    array: Value = read(elements, numpy_dtype(dtype)).reshape(shape)
    return array
