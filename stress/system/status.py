"""Shared memory in which each worker shows what it is doing.

The supervisor can read it when the engine is stuck or dead, and a worker writes it with no lock.
"""

import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stress.schema.facts import BATCH_PLACES, FIRST_NEW, Phase

PHASE, NUMBER, SAMPLE, THREAD, SYSTEM_THREAD, SERIAL, BATCH, COMPILING = range(8)
ROW_BYTES = 64  # a cache line each, so that workers do not slow each other
NO_SAMPLE = -1


class StatusReading(NamedTuple):
    phase: Phase
    number: int
    sample: int
    thread: int
    system_thread: int
    serial: int


class WorkerStatus:
    def __init__(self, cells: "memoryview[int]") -> None:
        self.cells, self.lock = cells, threading.Lock()

    def claim(self) -> None:
        """Name the calling thread, so that a crash in it can be traced to this worker."""
        self.cells[THREAD] = thread_key(threading.get_ident())
        self.cells[SYSTEM_THREAD] = threading.get_native_id()

    @contextmanager
    def showing(self, phase: Phase, number: int = 0, sample: int = NO_SAMPLE) -> Iterator[None]:
        cells = self.cells
        before = cells[PHASE], cells[NUMBER], cells[SAMPLE]
        self.claim()
        cells[SERIAL] += 1
        cells[NUMBER], cells[SAMPLE], cells[PHASE] = number, sample, phase
        try:
            yield
        finally:
            cells[PHASE], cells[NUMBER], cells[SAMPLE] = before

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Any of a model's threads may show this in its first worker's status."""
        with self.lock:
            self.cells[COMPILING] += 1
        try:
            yield
        finally:
            with self.lock:
                self.cells[COMPILING] -= 1

    @property
    def is_compiling(self) -> bool:
        return self.cells[COMPILING] > 0

    def read(self) -> StatusReading:
        phase, number, sample, *rest, batch = self.cells[: BATCH + 1].tolist()
        # The measuring loop shows only a new input's place, and its batch stands beside that.
        if FIRST_NEW <= sample < FIRST_NEW + BATCH_PLACES:
            sample += batch * BATCH_PLACES
        return StatusReading(Phase(phase), number, sample, *rest)


def thread_key(ident: int) -> int:
    return ident & (1 << 63) - 1


def open_statuses(path: str) -> list[WorkerStatus]:
    with open(path, "r+b") as file:
        memory = memoryview(mmap.mmap(file.fileno(), 0))
    starts = range(0, len(memory), ROW_BYTES)
    return [WorkerStatus(memory[start : start + ROW_BYTES].cast("q")) for start in starts]
