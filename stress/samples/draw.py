"""Draw an input's values from its Fill, and alter a file's values into a twin."""

import hashlib
import math
import threading
from functools import cache
from typing import Any

import numpy as np

from stress.schema.facts import Fill, TensorSpec
from stress.tensors.types import Array, Value, dtype_name, is_float, numpy_dtype, widened

SEQUENCE_LENGTH = 3
ALTERATIONS = (1, 2, 3)
per_thread = threading.local()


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
    # Picking from a table is three times as fast as drawing, which new inputs do all the time.
    size = math.prod(shape)
    picks = rng.bit_generator.random_raw(size // 4 + 1).view(np.uint16)[:size]  # type: ignore[union-attr, unused-ignore]
    return normal_table(is_float(dtype)).take(picks, mode="wrap").reshape(shape)


@cache
def normal_table(floats: bool) -> Array:
    normal = np.random.default_rng(0).standard_normal(1 << 16, np.float32)
    return (normal * 0.2 + 0.3).clip(0, 1) if floats else np.rint(normal * 50 + 50).clip(0, 127)


def generator(*key: int) -> np.random.Generator:
    """This thread's generator, restarted from `key`. A new one costs as much as an inference."""
    if not hasattr(per_thread, "rng"):
        per_thread.rng = np.random.Generator(np.random.PCG64())
    rng: np.random.Generator = per_thread.rng
    start = int.from_bytes(hashlib.blake2s(repr(key).encode(), digest_size=16).digest(), "big")
    state = {"state": start, "inc": 1}
    rng.bit_generator.state = {
        "bit_generator": "PCG64",
        "state": state,
        "has_uint32": 0,
        "uinteger": 0,
    }
    return rng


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
