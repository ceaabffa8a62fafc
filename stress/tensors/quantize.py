"""float32 to and from the narrow types of a quantized model."""

import numpy as np

from stress.schema.facts import TensorSpec
from stress.schema.plan import Scaling
from stress.tensors.types import Array, Values, integer_limits, numpy_dtype

SCALED_TYPES = ("int8", "uint8", "int16", "uint16")


def quantize(real: Array, dtype: str, scaling: Scaling) -> Array:
    """clamp(round_half_even(x / scale) + zero_point), in float32. With no scale, a plain cast."""
    with np.errstate(over="ignore"):
        if scaling.scale is None:
            return real.astype(numpy_dtype(dtype))
        steps = np.rint(real / np.float32(scaling.scale)) + np.float32(scaling.zero_point)
    low, high = integer_limits(dtype)
    if low < 0 and scaling.zero_point == 0:
        low += 1  # symmetric quantization leaves out the lowest value
    return np.asarray(np.minimum(np.maximum(steps, low), high)).astype(dtype)


def dequantize(narrow: Array, scaling: Scaling) -> Array:
    real = narrow.astype(np.float32)
    if scaling.scale is not None:
        real -= np.float32(scaling.zero_point)
        real *= np.float32(scaling.scale)
    return real


def dequantized(values: Values, specs: tuple[TensorSpec, ...]) -> Values:
    """The values as their files hold them."""
    result = dict(values)
    for spec in specs:
        if spec.scaling and isinstance(value := values.get(spec.name), np.ndarray):
            result[spec.name] = dequantize(value, spec.scaling)
    return result
