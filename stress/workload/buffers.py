"""Preallocated memory for a model's outputs."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stress.tensors.differences import LARGE, memcmp
from stress.tensors.poison import poison_for
from stress.tensors.types import ALIGNMENT, Values, aligned_buffer


class OutputBuffer:
    """All outputs of one set of shapes, side by side, so that one comparison checks them all."""

    def __init__(self, like: Values) -> None:
        arrays = {name: np.asarray(value) for name, value in like.items()}
        spans = [-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays.values()]
        self.size = sum(spans)
        self.buffer, start = aligned_buffer(self.size)
        self.memory = memoryview(self.buffer)[start : start + self.size]
        self.views: dict[str, Any] = {}
        offset = start
        for (name, array), span in zip(arrays.items(), spans, strict=True):
            self.views[name] = np.ndarray(array.shape, array.dtype, self.buffer, offset)
            offset += span

    def image(self, values: Values) -> bytes:
        for name, view in self.views.items():
            view[...] = values[name]
        return self.memory.tobytes()

    def poisoner(self, expected: Values) -> Callable[[], None]:
        poison = self.image({name: poison_for(np.asarray(v)) for name, v in expected.items()})
        return partial(self.memory.__setitem__, slice(None), poison)

    def differs_from(self, expected: Values) -> Callable[[], object]:
        image = self.image(expected)
        if self.size < LARGE:
            return partial(operator.ne, self.buffer, bytes(self.buffer))
        address = np.frombuffer(self.memory, np.uint8).ctypes.data
        return partial(memcmp, address, image, self.size)
