"""Draw an input's values from its Fill, and alter a file's values into a twin."""

from typing import Any

import numpy as np

from stress.facts import Fill, TensorSpec
from stress.tensors.types import Array, Value, dtype_name, is_float, numpy_dtype, widened

SEQUENCE_LENGTH = 3
ALTERATIONS = (1, 2, 3)


def draw_value(fill: Fill, spec: TensorSpec, rng: np.random.Generator, depth: int = 0) -> Value:
    container = spec.containers[depth] if depth < len(spec.containers) else None
    if container == "optional":
        return draw_value(fill, spec, rng, depth + 1)
    if container == "sequence":
        return [draw_value(fill, spec, rng, depth + 1) for _ in range(SEQUENCE_LENGTH)]
    if container == "map":
        items = draw_tensor(Fill(fill.name, (len(fill.values),), "normal"), spec.dtype, rng)
        items = items.astype(str if spec.dtype == "string" else spec.dtype)
        return dict(zip(fill.values, items.tolist(), strict=True))
    return np.asarray(draw_tensor(fill, spec.dtype, rng)).astype(
        numpy_dtype(spec.dtype), copy=False
    )


def draw_tensor(fill: Fill, dtype: str, rng: np.random.Generator) -> Any:
    shape = fill.shape
    if fill.kind == "constant":
        values = np.array(fill.values, object if dtype == "string" else None)
        return values.reshape(shape) if values.size > 1 else np.full(shape, values[0], values.dtype)
    if fill.kind == "choice":
        return np.array(fill.values, object)[rng.integers(len(fill.values), size=shape)]
    if fill.kind == "positions":
        return np.broadcast_to(np.arange(shape[-1]) + int(fill.low), shape)
    if fill.kind == "uniform":
        if isinstance(fill.low, float):
            return rng.uniform(fill.low, fill.high, shape)
        return rng.integers(int(fill.low), int(fill.high), shape, endpoint=True)
    mean, deviation, top = (0.3, 0.2, 1) if is_float(dtype) else (50, 50, 127)
    normal = rng.standard_normal(shape, np.float32)
    normal *= deviation
    normal += mean
    clipped = np.minimum(np.maximum(normal, 0), top)
    return clipped if is_float(dtype) else np.rint(clipped)


def altered(value: Value, alteration: int) -> Value:
    """Values near these and, for the first alteration, within their range."""
    if isinstance(value, list):
        return [altered(item, alteration) for item in value]
    if isinstance(value, dict):
        items = altered_tensor(np.array(list(value.values())), alteration)
        return dict(zip(value, items.tolist(), strict=True))
    return None if value is None else altered_tensor(value, alteration)


def altered_tensor(array: Array, alteration: int) -> Array:
    name, values = dtype_name(array.dtype), widened(array)
    if is_float(name):
        with np.errstate(all="ignore"):
            neighbours = values * 0.875 + np.roll(values, 1) * 0.125
            twin = (neighbours, values * 0.875 + 0.0625, np.flip(values) * 0.5 + 0.5)
        return np.where(np.isfinite(values), twin[alteration - 1], values).astype(array.dtype)
    if alteration == 1 or name == "string":
        return np.roll(array, alteration)
    if name == "bool":
        return np.asarray(~array)
    # Neither step can reach zero, which a model may divide by.
    step = np.where(values > 1, values - 1, values) if alteration == 2 else np.maximum(values, 1)
    return np.where((step == values) & (values == 1) & (alteration == 3), 2, step).astype(
        array.dtype
    )
