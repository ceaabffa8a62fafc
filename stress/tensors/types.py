"""Element types, and the memory that holds them."""

import math
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stress.schema.errors import InputError
from stress.schema.units import MB, show_bytes
from stress.system.memory import available_memory

Array: TypeAlias = NDArray[Any]
Value: TypeAlias = Array | list[Any] | dict[Any, Any] | None
Values: TypeAlias = dict[str, Value]

# Kernels treat unaligned ends with scalar code, which can round differently.
ALIGNMENT = 64


class ElementType(NamedTuple):
    code: int  # TensorProto.DataType
    runtime_name: str
    bits: int
    in_numpy: bool = True  # the others come from ml_dtypes


ELEMENT_TYPES = {
    "float32": ElementType(1, "float", 32),
    "uint8": ElementType(2, "uint8", 8),
    "int8": ElementType(3, "int8", 8),
    "uint16": ElementType(4, "uint16", 16),
    "int16": ElementType(5, "int16", 16),
    "int32": ElementType(6, "int32", 32),
    "int64": ElementType(7, "int64", 64),
    "string": ElementType(8, "string", 64),
    "bool": ElementType(9, "bool", 8),
    "float16": ElementType(10, "float16", 16),
    "float64": ElementType(11, "double", 64),
    "uint32": ElementType(12, "uint32", 32),
    "uint64": ElementType(13, "uint64", 64),
    "bfloat16": ElementType(16, "bfloat16", 16, False),
    "float8_e4m3fn": ElementType(17, "float8e4m3fn", 8, False),
    "float8_e4m3fnuz": ElementType(18, "float8e4m3fnuz", 8, False),
    "float8_e5m2": ElementType(19, "float8e5m2", 8, False),
    "float8_e5m2fnuz": ElementType(20, "float8e5m2fnuz", 8, False),
    "uint4": ElementType(21, "uint4", 4, False),
    "int4": ElementType(22, "int4", 4, False),
    "float4_e2m1fn": ElementType(23, "float4e2m1", 4, False),
    "float8_e8m0fnu": ElementType(24, "float8e8m0", 8, False),
    "uint2": ElementType(25, "uint2", 2, False),
    "int2": ElementType(26, "int2", 2, False),
}
DTYPE_BY_CODE = {element.code: name for name, element in ELEMENT_TYPES.items()}


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if not ELEMENT_TYPES[name].in_numpy:
        import ml_dtypes  # noqa: F401  (registers the names; slow, so only when needed)
    return np.dtype(object if name == "string" else name)


@cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.kind in "OUS" else dtype.name


def is_float(name: str) -> bool:
    return "float" in name


def is_integer(name: str) -> bool:
    return "int" in name


def integer_limits(name: str) -> tuple[int, int]:
    if name == "bool":
        return 0, 1
    bits = ELEMENT_TYPES[name].bits
    return (0, 2**bits - 1) if name.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def widened(array: Array) -> Array:
    """The same numbers in a type that numpy itself has."""
    name = dtype_name(array.dtype)
    if name not in ELEMENT_TYPES or ELEMENT_TYPES[name].in_numpy:
        return array
    return array.astype(np.float32 if is_float(name) else np.int8)


def shapes_of(values: Values) -> tuple[tuple[int, ...] | None, ...]:
    return tuple(getattr(value, "shape", None) for value in values.values())


def bits_of(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def raw_size(dtype: str, shape: tuple[int, ...]) -> int:
    return (math.prod(shape) * ELEMENT_TYPES[dtype].bits + 7) // 8


def to_raw(array: Array) -> bytes:
    """ONNX's raw layout, which packs types narrower than a byte from the low bits up."""
    bits = ELEMENT_TYPES[dtype_name(array.dtype)].bits
    if bits >= 8:
        return array.tobytes()
    each = np.unpackbits(bits_of(array).reshape(-1, 1), axis=1, count=bits, bitorder="little")
    return np.packbits(each, bitorder="little").tobytes()


def from_raw(data: bytes | memoryview, dtype: str, shape: tuple[int, ...]) -> Array:
    bits = ELEMENT_TYPES[dtype].bits
    raw: Array = np.frombuffer(data, np.uint8)
    if bits < 8:
        each = np.unpackbits(raw, count=math.prod(shape) * bits, bitorder="little")
        raw = np.packbits(each.reshape(-1, bits), axis=1, bitorder="little")
    return raw.view(numpy_dtype(dtype)).reshape(shape)


def aligned_buffer(size: int) -> tuple[bytearray, int]:
    """A buffer, and the offset in it at which `size` aligned bytes begin."""
    buffer = bytearray(size + ALIGNMENT)
    return buffer, -np.frombuffer(buffer, np.uint8).ctypes.data % ALIGNMENT


def copied(value: Value) -> Value:
    """A deep copy whose tensors are contiguous and aligned."""
    if isinstance(value, list):
        return [copied(item) for item in value]
    if isinstance(value, dict):
        return dict(value)
    if value is None or value.dtype.kind == "O":
        return None if value is None else value.copy()
    buffer, start = aligned_buffer(value.nbytes)
    copy: Array = np.ndarray(value.shape, value.dtype, buffer, start)
    copy[...] = value
    return copy


def copy_of(values: Values) -> Values:
    return {name: copied(value) for name, value in values.items()}


def require_memory(size: int, what: str, remedy: str) -> None:
    """Refuse, before allocating, what would leave the models no room."""
    if size > 64 * MB and size > (limit := available_memory() // 4):
        raise InputError(
            f"{what} would take {show_bytes(size)}, over the limit of {show_bytes(limit)} "
            f"(a quarter of the free memory). {remedy}"
        )
