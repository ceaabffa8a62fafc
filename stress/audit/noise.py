"""Compute a node with noise somewhat above rounding, to learn how far rounding could reach."""

from functools import cache

import numpy as np

from stress.audit.plain import Method
from stress.graph.pieces import PlacedNode, Scope
from stress.tensors.types import Array, Value, Values, dtype_name, integer_limits, is_float

WHOLE_NUMBERS = 4096  # a float tensor of whole numbers up to here holds counts or a mask
# These round nothing, so they get no noise, and their ties are no excuse.
EXACT = {
    *("Abs", "Cast", "CastLike", "Ceil", "Clip", "Compress", "Concat", "ConstantOfShape"),
    *("DepthToSpace", "Dropout", "Expand", "Flatten", "Floor", "Gather", "GatherElements"),
    *("GatherND", "GlobalMaxPool", "Hardmax", "Identity", "Max", "MaxPool", "Min", "Mod", "Neg"),
    *("OneHot", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape", "ReverseSequence", "Round"),
    *("Sign", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "TopK", "Transpose", "Trilu"),
    *("Unique", "Unsqueeze", "Where", "ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual"),
    *("Less", "LessOrEqual", "IsInf", "IsNaN", "NonZero", "Shape", "Size"),
}
NOISE_ON_OUTPUTS_ONLY = ("Resize", "Upsample", "Range", "DequantizeLinear")
NOISE_TABLE = 65_521  # a prime, so that no row of a tensor repeats another
NOISE_BY_TYPE = {"float32": 4e-6, "float16": 2e-3}


def with_noise(
    method: Method,
    noise: float,
    seed: int,
    sign: int,
    scope: Scope,
    node: PlacedNode,
    arguments: Values,
) -> Values:
    """Each seed runs with both signs, so that a near tie is pushed either way."""
    rng = np.random.default_rng([seed, *node.place])
    quantizes = is_quantizer(node) and not (
        node.op == "QuantizeLinear" and is_quantized_again(scope, node)
    )
    is_exact = node.op in EXACT or not any(map(has_floats, arguments.values()))
    given = arguments
    if not (quantizes or is_exact or node.op in NOISE_ON_OUTPUTS_ONLY):
        given = {name: shaken(value, rng, noise * sign) for name, value in arguments.items()}
    results, first = method(scope, node, given), node.outputs[0]
    if node.op in ("Cast", "CastLike"):
        return {first: after_cast(arguments[node.inputs[0]], results[first], sign)}
    if quantizes:
        return results | {first: stepped(np.asarray(results[first]), rng, sign)}
    if node.op == "TopK" and not node.attribute("sorted", 1):  # any order is right
        axis = node.attribute("axis", -1)
        return {name: np.roll(np.asarray(value), sign, axis) for name, value in results.items()}
    if not is_exact:
        results = {name: shaken(value, rng, noise * sign) for name, value in results.items()}
    return {name: without_nan(value, sign) for name, value in results.items()}


def is_quantizer(node: PlacedNode) -> bool:
    return node.op in ("QuantizeLinear", "DynamicQuantizeLinear") or node.op.startswith("QLinear")


def is_quantized_again(scope: Scope, node: PlacedNode) -> bool:
    """Then the later step is allowed for. A coarser one before it would excuse anything."""
    return any(
        is_quantizer(later)
        for user in scope.users_of(node)
        if user.op == "DequantizeLinear"
        for later in scope.users_of(user)
    )


def has_floats(value: Value) -> bool:
    return isinstance(value, np.ndarray) and is_float(dtype_name(value.dtype))


def shaken(value: Value, rng: np.random.Generator, noise: float) -> Value:
    if not isinstance(value, np.ndarray) or not has_floats(value):
        return value
    with np.errstate(all="ignore"):
        wide = value.astype(np.float64 if value.itemsize == 8 else np.float32, copy=False)
        if are_counts(wide.flat[:64]) and are_counts(wide):
            return value
        start = rng.integers(NOISE_TABLE)
        factors = 1 + noise * noise_table()[start : start + min(NOISE_TABLE, value.size)]
        moved = np.asarray(wide * np.resize(factors, value.shape), value.dtype)
        return (
            moved if (is_finite := np.isfinite(moved)).all() else np.where(is_finite, moved, value)
        )


def are_counts(values: Array) -> bool:
    return bool((np.abs(values) <= WHOLE_NUMBERS).all() and (values == np.rint(values)).all())


@cache
def noise_table() -> Array:
    """Values of either sign, from 0.5 to 1 in size. Drawing anew would be slow."""
    drawn = np.random.default_rng(0).random(2 * NOISE_TABLE, np.float32) - np.float32(0.5)
    return np.asarray(drawn + np.copysign(0.5, drawn, dtype=np.float32))


def stepped(quantized: Array, rng: np.random.Generator, sign: int) -> Array:
    """A quantized value may land one step away."""
    if is_float(name := dtype_name(quantized.dtype)):
        return np.asarray(shaken(quantized, rng, 0.1 * sign))
    moved = quantized.astype(np.int32) + sign * rng.choice([-1, 1], quantized.shape)
    return np.asarray(np.clip(moved, *integer_limits(name))).astype(quantized.dtype)


def without_nan(value: Value, sign: int) -> Value:
    """What follows from NaN is not specified, so it must show as noise."""
    if not isinstance(value, np.ndarray) or not has_floats(value) or not np.isnan(value).any():
        return value
    return np.where(np.isnan(value), value.dtype.type(1e4 * sign), value)


def after_cast(source: Value, result: Value, sign: int) -> Value:
    """A float beyond an integer type has no specified result, and narrowing may be skipped."""
    if not (
        isinstance(result, np.ndarray) and isinstance(source, np.ndarray) and has_floats(source)
    ):
        return result
    if "int" in (name := dtype_name(result.dtype)):
        extreme = np.array(integer_limits(name)[sign > 0]).astype(result.dtype)
        return np.where(fits_in(source, result), result, extreme)
    if has_floats(result) and result.itemsize < source.itemsize:
        unit = NOISE_BY_TYPE.get(name, 0.01)
        return shaken(result, np.random.default_rng(0), unit * sign)
    return result


def fits_in(source: Array, result: Array) -> Array:
    if not has_floats(source) or "int" not in (name := dtype_name(result.dtype)):
        return np.asarray(True)
    (low, high), wide = integer_limits(name), source.astype(np.float64)
    return np.asarray((wide > low - 1.0) & (wide < high + 1.0))


def unrounded(method: Method, scope: Scope, node: PlacedNode, arguments: Values) -> Values:
    """In float32, where the model has a narrower float."""
    if node.op in ("DequantizeLinear", "QuantizeLinear") or node.bodies:
        return method(scope, node, arguments)
    wide = {
        name: np.asarray(value, np.float32)
        if has_floats(value) and np.asarray(value).itemsize == 2
        else value
        for name, value in arguments.items()
    }
    results = method(scope, node, wide)
    source, first = next(iter(wide.values()), None), node.outputs[0]
    if node.op == "Cast" and has_floats(source) and has_floats(results[first]):
        return {first: np.asarray(source, np.result_type(np.asarray(results[first]), np.float32))}
    return results
