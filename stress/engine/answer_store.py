"""Answers that wait for the recheck. Their tensors are on disk, or they would count as memory."""

import math
import threading
from dataclasses import replace
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

from stress.schema.plan import Shape
from stress.schema.units import KB
from stress.tensors.types import Values
from stress.workload.failures import Answer

IN_MEMORY = 512 * KB  # so that a thousand small models do not open a file each


class AnswerStore:
    """Shared by a model's workers."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.file = SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        self.answers: list[Answer] = []
        self.written: list[tuple[Values, str, np.dtype[Any], Shape]] = []  # in the file's order
        self.error: OSError | None = None

    def add(self, answer: Answer) -> None:
        step = answer.call.step
        with self.lock:
            try:
                inputs, baseline = self.moved_out(step.inputs), self.moved_out(step.baseline)
            except OSError as error:
                self.error = error
            else:
                step = replace(step, inputs=inputs, baseline=baseline)
                self.answers.append(answer._replace(call=answer.call._replace(step=step)))

    def moved_out(self, values: Values) -> Values:
        """With None in the place of each tensor, until `take`."""
        left = dict(values)
        for name, value in values.items():
            if isinstance(value, np.ndarray) and not value.dtype.hasobject:
                self.file.write(value.tobytes())
                self.written.append((left, name, value.dtype, value.shape))
                left[name] = None
        return left

    def take(self) -> list[Answer]:
        """Call this once. It raises the OSError if there was no room for them."""
        answers, written, self.answers, self.written = self.answers, self.written, [], []
        with self.file:
            if self.error:
                raise self.error
            self.file.seek(0)
            for values, name, dtype, shape in written:
                content = self.file.read(math.prod(shape) * dtype.itemsize)
                values[name] = np.frombuffer(content, dtype).reshape(shape)
        return answers
