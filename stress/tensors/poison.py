"""Values that no correct result can be, and recognising results that were never written."""

import numpy as np

from stress.tensors.differences import tensors_in
from stress.tensors.types import ELEMENT_TYPES, Array, Values, bits_of, dtype_name, is_float

ALL_ONES = 0xFFFF_FFFF_FFFF_FFFF  # as a float, a NaN that arithmetic does not produce
PATTERN = 0xA5A5_A5A5_A5A5_A5A5
TELLING_BYTES = 12  # fewer could equal another sample's answer by chance


def poison_for(expected: Array) -> Array:
    """A tensor that differs from `expected` in every element, under any sensible tolerance."""
    bits, name = bits_of(expected), dtype_name(expected.dtype)
    width = ELEMENT_TYPES[name].bits
    mask = (1 << width) - 1
    flipped = bits.dtype.type(1 if expected.dtype == bool else PATTERN & mask)
    poison: Array = np.asarray(bits ^ flipped)
    if is_float(name) and width >= 8:  # narrower floats have no NaN
        usable = ~np.isnan(expected) & (bits != bits.dtype.type(mask))
        poison = np.where(usable, bits.dtype.type(ALL_ONES & mask), poison)
    return poison.view(expected.dtype)


def left_over_from(source: Values, expected: Values, actual: Values, least_bytes: int) -> bool:
    """Whether every wrong element holds what `source` has there, too often for chance."""
    evidence = 0
    for old, wanted, got in zip(*map(tensors_in, (source, expected, actual)), strict=False):
        if wanted.dtype.hasobject:
            continue
        if len({(array.shape, array.dtype) for array in (old, wanted, got)}) > 1:
            return False
        wrong = bits_of(wanted) != bits_of(got)
        if (bits_of(old)[wrong] != bits_of(got)[wrong]).any():
            return False
        evidence += int(wrong.sum()) * wanted.itemsize * (wanted.dtype != bool)
    return evidence >= least_bytes


def is_unwritten(expected: Values, actual: Values) -> bool:
    numeric = {
        name: value
        for name, value in expected.items()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject
    }
    poison: Values = {name: poison_for(value) for name, value in numeric.items()}
    return left_over_from(poison, dict(numeric), {n: actual[n] for n in numeric}, least_bytes=2)


def filled_like(like: Values, byte: int) -> Values:
    """New tensors of the same types and shapes, in which every byte is this one."""
    filled: Values = {}
    for name, value in like.items():
        array = filled[name] = np.empty_like(value, order="C")
        array.reshape(-1).view(np.uint8)[:] = byte & 1 if array.dtype == bool else byte
    return filled
