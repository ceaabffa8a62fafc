"""Answers that wait for the recheck. Their values are on disk, or they would count as memory."""

import threading
from dataclasses import replace
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

from stress.schema.units import KB
from stress.tensors.packing import packed, unpacked
from stress.workload.failures import CallId

IN_MEMORY = 512 * KB  # so that a thousand small models do not open a file each


class Answer(NamedTuple):
    """Without an error, the outputs are the baseline of the call's step."""

    call: CallId
    error: str = ""


class AnswerStore:
    """Shared by a model's workers."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.file = SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        # Each without its inputs and outputs, and with the bytes that those take in the file.
        self.answers: list[tuple[Answer, list[int]]] = []
        self.error: OSError | None = None

    def add(self, answer: Answer) -> None:
        step = answer.call.step
        emptied = answer.call._replace(step=replace(step, inputs={}, baseline={}))
        with self.lock:
            try:
                sizes = [self.file.write(packed(values)) for values in (step.inputs, step.baseline)]
            except OSError as error:
                self.error = error
            else:
                self.answers.append((answer._replace(call=emptied), sizes))

    def take(self) -> list[Answer]:
        """Call this once. It raises the OSError if there was no room for them."""
        answers, self.answers = self.answers, []
        with self.file:
            if self.error:
                raise self.error
            self.file.seek(0)
            for (call, _), sizes in answers:
                call.step.inputs, call.step.baseline = map(unpacked, map(self.file.read, sizes))
        return [answer for answer, _ in answers]
