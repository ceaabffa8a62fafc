"""Preallocated memory for a model's outputs, with guard bytes around each."""

import ctypes
import operator
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from stress.runtime.session import call_each
from stress.schema.facts import Difference
from stress.schema.units import counted
from stress.tensors.differences import LARGE, memcmp
from stress.tensors.poison import poison_for
from stress.tensors.types import ALIGNMENT, Array, Values, aligned_buffer, dtype_name, is_float

GUARD_BYTES, GUARD = 2 * ALIGNMENT, 0xC5


class OutputBuffer:
    """All outputs of one set of shapes, side by side, so that one comparison checks them all."""

    def __init__(self, like: Values) -> None:
        self.like = {name: np.asarray(value) for name, value in like.items()}
        spans = [
            -(-array.nbytes // ALIGNMENT) * ALIGNMENT + GUARD_BYTES for array in self.like.values()
        ]
        self.buffer, start = aligned_buffer(GUARD_BYTES + sum(spans))
        self.bytes = np.frombuffer(self.buffer, np.uint8)
        self.bytes[:] = GUARD
        self.size, self.memory = len(self.buffer), memoryview(self.buffer)
        self.offsets = dict(zip(self.like, accumulate([start + GUARD_BYTES, *spans]), strict=False))
        self.views = self.views_in(self.buffer)
        ends = [self.offsets[name] + array.nbytes for name, array in self.like.items()]
        self.guards = list(zip([0, *ends], [*self.offsets.values(), self.size], strict=True))

    def views_in(self, image: Any) -> Values:
        """The outputs in this buffer, or in a copy of its bytes."""
        return {
            name: np.ndarray(array.shape, array.dtype, image, self.offsets[name])
            for name, array in self.like.items()
        }

    def differs_from(self, image: Array) -> Callable[[], object]:
        if self.size < LARGE:
            return partial(operator.ne, self.buffer, image.data)
        ours, theirs = (
            self.bytes.ctypes.data_as(ctypes.c_void_p),
            image.ctypes.data_as(ctypes.c_void_p),
        )
        return partial(memcmp, ours, theirs, self.size)

    def copier_to(self, image: Array) -> Callable[[], None]:
        if self.size < LARGE:
            return partial(operator.setitem, image.data, slice(None), self.memory)
        return partial(np.copyto, image, self.bytes)  # which lets go of the GIL

    def image_of(self, values: Values) -> Array:
        image = np.full(self.size, GUARD, np.uint8)
        for name, view in self.views_in(image).items():
            np.asarray(view)[...] = values[name]
        return image

    def poisoner(self, expected: Values, inverted: bool = False) -> Callable[[], None]:
        """It leaves the guards alone, so that damage to them stays until it is seen."""
        writes = []
        for name, offset in self.offsets.items():
            poison = poison_for(np.asarray(expected[name]))
            if inverted and not is_float(dtype_name(poison.dtype)) and poison.dtype != bool:
                poison = ~poison
            span = slice(offset, offset + poison.nbytes)
            writes.append(partial(operator.setitem, self.memory, span, poison.tobytes()))
        return writes[0] if len(writes) == 1 else partial(call_each, writes)

    def fill(self, byte: int) -> None:
        for name, offset in self.offsets.items():
            self.bytes[offset : offset + self.like[name].nbytes] = byte

    def guard_damage(self, image: Array) -> list[Difference]:
        """What was written around the outputs in `image`, which this mends."""
        found = []
        for (start, end), name in zip(self.guards, [None, *self.like], strict=True):
            if count := np.count_nonzero(image[start:end] != GUARD):
                image[start:end] = GUARD
                side = "after" if name else "before"
                summary = f"a call wrote {counted(int(count), 'byte')} {side} it"
                found.append(Difference(name or next(iter(self.like)), summary))
        return found

    def repair_guards(self) -> list[Difference]:
        is_intact = all(self.buffer.count(GUARD, a, b) == b - a for a, b in self.guards)
        return [] if is_intact else self.guard_damage(self.bytes)
