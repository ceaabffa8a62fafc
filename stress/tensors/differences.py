"""Whether two values are the same, and if not, exactly how they differ."""

import ctypes
import hashlib
import marshal
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from stress.schema.facts import Difference, Element, furthest, largest
from stress.schema.plan import Tolerance
from stress.schema.units import KB, show_shape
from stress.tensors.types import (
    Array,
    Value,
    Values,
    bits_of,
    dtype_name,
    is_float,
    is_integer,
    widened,
)

ELEMENTS_SHOWN = 16
# From this size on, a comparison is long enough to be worth letting go of the GIL.
LARGE = 128 * KB

memcmp = (ctypes.cdll.msvcrt if sys.platform == "win32" else ctypes.CDLL(None)).memcmp
memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def same_bits(expected: Any, actual: Any) -> bool:
    if type(expected) is not type(actual):
        return False
    if isinstance(expected, np.ndarray):
        if expected.shape != actual.shape or expected.dtype != actual.dtype:
            return False
        if expected.dtype.hasobject:
            return bool(expected.tolist() == actual.tolist())
        if expected.nbytes < LARGE:
            return bool(expected.tobytes() == actual.tobytes())
        if expected.flags.c_contiguous and actual.flags.c_contiguous:
            return not memcmp(expected.ctypes.data, actual.ctypes.data, expected.nbytes)
        return np.array_equal(bits_of(expected), bits_of(actual))
    if isinstance(expected, list):
        return len(expected) == len(actual) and all(map(same_bits, expected, actual))
    # Maps hold Python floats, for which == would miss a zero's sign.
    return marshal.dumps(expected, 2) == marshal.dumps(actual, 2)


def leaves(name: str, value: Value) -> Iterator[tuple[str, Array]]:
    """The tensors in a value, each with a label that says where it is."""
    if isinstance(value, list):
        for position, item in enumerate(value):
            yield from leaves(f"{name}[{position}]", item)
    elif isinstance(value, dict):
        keys = sorted(value)
        yield f"{name} (keys)", np.array(list(map(str, keys)), object)
        items = np.array([value[key] for key in keys])
        yield name, items.astype(object) if items.dtype.kind == "U" else items
    elif value is not None:
        yield name, value


def tensors_in(values: Values) -> Iterator[Array]:
    return (array for name, value in values.items() for _, array in leaves(name, value))


def size_of(values: Values) -> int:
    return sum(array.nbytes for array in tensors_in(values))


def digest(samples: Iterable[Values]) -> str:
    sha = hashlib.sha256()
    for values in samples:
        for array in tensors_in(values):
            sha.update(f"{array.dtype}{array.shape}".encode())
            sha.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    return sha.hexdigest()


def differences(expected: Values, actual: Values, tolerance: Tolerance | None) -> list[Difference]:
    """One Difference for each expected value that is not met. No tolerance means bit for bit."""
    found = (difference(name, value, actual[name], tolerance) for name, value in expected.items())
    return [item for item in found if item]


def difference(
    name: str, expected: Value, actual: Value, tolerance: Tolerance | None
) -> Difference | None:
    if same_bits(expected, actual):
        return None
    wanted, got = dict(leaves(name, expected)), dict(leaves(name, actual))
    if wanted.keys() != got.keys() or (expected is None) != (actual is None):
        return Difference(name, f"expected {len(wanted)} tensors, got {len(got)}")
    each = (tensor_difference(label, wanted[label], got[label], tolerance) for label in wanted)
    found = [item for item in each if item]
    if not found:
        return None
    first = found[0]
    atol = largest(item.atol_needed for item in found)
    rtol = largest(item.rtol_needed for item in found)
    differing = sum(item.differing for item in found)
    size = sum(array.size for array in wanted.values())
    worst = furthest(found).worst
    return replace(
        first,
        differing=differing,
        size=size,
        atol_needed=atol,
        rtol_needed=rtol,
        worst=worst,
        roundings=largest(item.roundings for item in found),
    )


def tensor_difference(
    name: str, expected: Array, actual: Array, tolerance: Tolerance | None
) -> Difference | None:
    if expected.dtype != actual.dtype or expected.shape != actual.shape:
        return Difference(name, f"expected {describe(expected)}, got {describe(actual)}")
    wanted, got = expected.reshape(-1), actual.reshape(-1)
    text = wanted.dtype.hasobject
    places = np.flatnonzero(wanted != got if text else bits_of(wanted) != bits_of(got))
    gap, scale = gaps(wanted[places], got[places])
    beyond = np.ones(places.size, bool)
    with np.errstate(all="ignore"):
        relative = np.where(gap == 0, 0.0, gap / scale)
        if tolerance is not None:
            beyond = np.isinf(gap) | (gap > tolerance.atol + tolerance.rtol * scale)
    if not beyond.any():
        return None
    worst = element(wanted, got, int(places[np.where(beyond, gap, -1).argmax()]), expected.shape)
    places = places[beyond]
    elements = tuple(
        element(wanted, got, int(at), expected.shape) for at in places[:ELEMENTS_SHOWN]
    )
    first = elements[0]
    summary = f"at {list(first.index)} expected {first.expected}, got {first.actual}"
    atol, rtol = (float(most) if most < np.inf else None for most in (gap.max(), relative.max()))
    roundings = atol and atol / (rounding_of(wanted) or math.nan)
    return Difference(
        name,
        summary,
        places.size,
        wanted.size,
        elements,
        atol,
        rtol,
        worst,
        None if roundings is None or not math.isfinite(roundings) else roundings,
    )


def rounding_of(expected: Array) -> float:
    """About the most that sums taken in another order change this tensor's elements by."""
    name = dtype_name(expected.dtype)
    if is_integer(name):  # quantized values flip by a step, and classes or positions do not round
        return 2.0 * (expected.itemsize <= 2)
    return largest_magnitude(expected) * (1e-3 if expected.itemsize >= 4 else 1e-2)


def largest_magnitude(value: Value) -> float:
    """Of its finite numbers."""
    most = 0.0
    for _, array in leaves("", value):
        if not array.dtype.hasobject and array.dtype != bool:
            with np.errstate(all="ignore"):
                sizes = np.abs(array.astype(np.float64))
            most = max(most, float(sizes.max(initial=0, where=np.isfinite(sizes))))
    return most


def accepts_zeros(expected: Value, tolerance: Tolerance) -> bool:
    size = largest_magnitude(expected)
    return size <= tolerance.atol + tolerance.rtol * size


def is_close(expected: Value, actual: Value) -> bool:
    """By the size of its own values, whatever the user's tolerance."""
    return not difference("", expected, actual, Tolerance(atol=largest_magnitude(expected) / 100))


def gaps(expected: Array, actual: Array) -> tuple[Array, Array]:
    """|actual - expected| and |expected|. The gap is infinite where no tolerance may close it."""
    dtype = dtype_name(expected.dtype)
    if is_integer(dtype):
        # Subtracting as unsigned is exact, where float64 would lose an int64's low bits.
        expected, actual = widened(expected), widened(actual)
        gap = bits_of(np.maximum(expected, actual)) - bits_of(np.minimum(expected, actual))
        return gap.astype(np.float64), np.abs(expected.astype(np.float64))
    if not is_float(dtype):
        return np.full(expected.size, np.inf), np.zeros(expected.size)
    with np.errstate(all="ignore"):
        wanted, got = expected.astype(np.float64), actual.astype(np.float64)
        gap = np.abs(got - wanted)
    gap[np.isnan(gap)] = np.inf
    gap[(wanted == got) | (np.isnan(wanted) & np.isnan(got))] = 0
    return gap, np.where(np.isfinite(wanted), np.abs(wanted), 0.0)


def element(expected: Array, actual: Array, place: int, shape: tuple[int, ...]) -> Element:
    index = tuple(map(int, np.unravel_index(place, shape)))
    if expected.dtype.hasobject:
        return Element(index, repr(expected[place])[:200], repr(actual[place])[:200], "")
    flipped = int(bits_of(expected)[place] ^ bits_of(actual)[place])
    wanted, got = (str(widened(array[place : place + 1])[0]) for array in (expected, actual))
    return Element(index, wanted, got, f"0x{flipped:0{2 * expected.itemsize}x}")


def describe(array: Array) -> str:
    return f"{dtype_name(array.dtype)} {show_shape(array.shape)}"


def nonfinite(
    name: str, value: Value, nan: bool = True, infinity: bool = True
) -> Difference | None:
    for label, array in leaves(name, value):
        if is_float(dtype_name(array.dtype)) and not np.isfinite(array).all():
            places = np.flatnonzero((np.isnan(array) & nan) | (np.isinf(array) & infinity))
            if places.size:
                index = [int(i) for i in np.unravel_index(places[0], array.shape)]
                summary = f"at {index} got {array.flat[places[0]]}"
                return Difference(label, summary, places.size, array.size)
    return None


def is_finite(values: Values) -> bool:
    return all(a.dtype.kind in "biuO" or np.isfinite(a).all() for a in tensors_in(values))


def names_with_nan(values: Values) -> set[str]:
    return {name for name, value in values.items() if nonfinite(name, value, infinity=False)}


def names_with_infinity(values: Values) -> set[str]:
    return {name for name, value in values.items() if nonfinite(name, value, nan=False)}


class Band:
    """Precomputed bounds that accept most in-tolerance tensors with two comparisons.

    They lie just inside the tolerance, so a tensor that they reject needs the full check.
    """

    def __init__(self, expected: Array, tolerance: Tolerance) -> None:
        with np.errstate(all="ignore"):
            middle = expected.astype(np.float64)
            slack = (tolerance.atol + tolerance.rtol * np.abs(middle)) * (1 - 1e-9)
            self.low = np.nextafter((middle - slack).astype(expected.dtype), expected)
            self.high = np.nextafter((middle + slack).astype(expected.dtype), expected)

    def holds(self, actual: Value) -> bool:
        return (
            isinstance(actual, np.ndarray)
            and (actual.shape, actual.dtype) == (self.low.shape, self.low.dtype)
            and bool((actual >= self.low).all() and (actual <= self.high).all())
        )
