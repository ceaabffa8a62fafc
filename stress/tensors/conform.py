"""Fit what a file holds to what the model declares, or say why it does not fit."""

import json
from typing import Any

import numpy as np
from msgspec.structs import replace

from stress.schema.errors import InputError
from stress.schema.facts import TensorSpec
from stress.schema.units import show_shape
from stress.tensors.quantize import dequantize, quantize
from stress.tensors.types import (
    Array,
    Value,
    dtype_name,
    integer_limits,
    is_float,
    numpy_dtype,
    widened,
)


def conform(found: Any, spec: TensorSpec, depth: int = 0) -> Value:
    container = spec.containers[depth] if depth < len(spec.containers) else None
    if container is None:
        return shaped(converted(as_array(found, spec), spec), spec)
    if depth == 0 and isinstance(found, np.ndarray) and (found.dtype.kind, found.ndim) == ("U", 0):
        found = json.loads(found.item())  # how an .npz holds containers
    if container == "optional":
        return None if found is None else conform(found, spec, depth + 1)
    if container == "sequence" and isinstance(found, list | np.ndarray):
        return [conform(item, spec, depth + 1) for item in found]
    if container == "map" and isinstance(found, dict):
        keys = [str(key) if spec.key_dtype == "string" else int(key) for key in found]
        items = converted(as_array(list(found.values()), spec), spec)
        return dict(zip(keys, items.reshape(len(keys)).tolist(), strict=True))
    raise InputError(f"{spec.name!r}: expected a {container}, found {type(found).__name__}.")


def as_array(found: Any, spec: TensorSpec) -> Array:
    if isinstance(found, np.ndarray):
        return found
    try:
        array = np.array(found, object if spec.dtype == "string" else None)
    except ValueError:
        raise InputError(f"{spec.name!r}: its rows differ in length. Make them equal.") from None
    if array.dtype == np.float64 and spec.dtype in ("int64", "uint64"):
        return np.array(found, object)  # float64 would round the large integers among them
    return array


def converted(array: Array, spec: TensorSpec) -> Array:
    """Floats may round to a narrower float. No integer may change, and nothing may overflow."""
    found = dtype_name(array.dtype)
    kinds = {type(item) for item in array.flat} if array.dtype.hasobject else set()
    if spec.dtype == "string" and (found == "string" or not array.size) and kinds <= {str, bytes}:
        texts = [item.decode() if isinstance(item, bytes) else str(item) for item in array.flat]
        return np.array(texts, object).reshape(array.shape)
    source = widened(array)
    if spec.dtype == "string" or not (source.dtype.kind in "biufO" and kinds <= {int, float}):
        found = ", ".join(sorted(k.__name__ for k in kinds)).replace("NoneType", "null") or found
        raise InputError(f"{spec.name!r}: expected {spec.dtype}, found {found}. Convert the file.")
    target = numpy_dtype(spec.dtype)
    if found == spec.dtype:
        return array.astype(target, copy=False)
    with np.errstate(all="ignore"):
        if is_float(spec.dtype):
            numbers = source.astype(np.float64) if kinds else source
            result = numbers.astype(target)
            if numbers.dtype.kind == "f":
                changed = np.isfinite(numbers) & ~np.isfinite(result)
            else:
                changed = result.astype(np.float64).astype(source.dtype) != source
        else:
            low, high = integer_limits(spec.dtype)
            numbers = source.astype(np.float64) if source.dtype.kind in "fb" else source
            changed = np.asarray(~((numbers >= low) & (numbers < high + 1) & (numbers % 1 == 0)))
            result = np.where(changed, 0, numbers).astype(target)
    if changed.any():
        remedy = "Correct the file"
        if spec.dtype in ("int8", "uint8") and is_float(found):
            remedy += ", or give a scale with --quantize or --dequantize"
        raise InputError(
            f"{spec.name!r}: expected {spec.dtype}, found {source[changed].flat[0]} ({found}), "
            f"which {spec.dtype} cannot hold. {remedy}."
        )
    return result


def shaped(array: Array, spec: TensorSpec) -> Array:
    if spec.shape is None:
        return array
    if array.size == 0 and array.ndim < len(spec.shape):  # JSON has no way to write 0x3
        rest = [dim if isinstance(dim, int) else 0 for dim in spec.shape[array.ndim :]]
        array = array.reshape(*array.shape, *rest)
    if not fits(array.shape, spec):
        raise InputError(
            f"{spec.name!r}: expected shape {show_shape(spec.shape)}, found "
            f"{show_shape(array.shape)}. Reshape it in the file."
        )
    return array


def fits(shape: tuple[int, ...], spec: TensorSpec) -> bool:
    return spec.shape is None or (
        len(shape) == len(spec.shape)
        and all(not isinstance(d, int) or d == n for n, d in zip(shape, spec.shape, strict=True))
    )


def as_stored(spec: TensorSpec) -> TensorSpec:
    """The tensor as its files hold it."""
    return TensorSpec(spec.name, "float32", spec.shape) if spec.scaling else spec


def is_native(found: Any, spec: TensorSpec) -> bool:
    """A file that says that it holds the model's own type is taken at its word."""
    return isinstance(found, np.ndarray) and dtype_name(found.dtype) == spec.dtype


def conform_reference(found: Any, spec: TensorSpec, actual: Value) -> Value:
    """Models often declare their outputs loosely, so the shape that they return is what counts."""
    if spec.scaling and is_native(found, spec):
        found = dequantize(found, spec.scaling)
    fixed = isinstance(actual, np.ndarray) and (spec.shape == actual.shape or not actual.size)
    return conform(
        found, replace(as_stored(spec), shape=getattr(actual, "shape", None) if fixed else None)
    )


def conform_input(found: Any, spec: TensorSpec) -> Value:
    if spec.scaling is None or is_native(found, spec):
        return conform(found, spec)
    real = np.asarray(conform(found, as_stored(spec)))
    if spec.scaling.scale is None:
        return conform(real, spec)
    if np.isnan(real).any():
        raise InputError(f"{spec.name!r}: it holds NaN, which cannot be quantized. Remove it.")
    return quantize(real, spec.dtype, spec.scaling)
