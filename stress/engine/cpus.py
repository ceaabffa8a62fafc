"""Where threads run. A faulty core agrees with itself, so workers visit them all."""

import ctypes
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from stress.machine import allowed_cpus

ALL_CPUS = allowed_cpus()
LONGEST_STAY_NS = 1_000_000_000
libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def move_to(cpus: Iterable[int]) -> None:
    """Through libc: os.sched_setaffinity would hold the GIL while it waits for a busy CPU."""
    if libc:  # if it fails, as for a CPU that went offline, the thread stays where it is
        bits = sum(1 << cpu for cpu in cpus)
        mask = bits.to_bytes(8 * (bits.bit_length() // 64 + 1), "little")
        libc.sched_setaffinity(0, ctypes.c_size_t(len(mask)), mask)


@contextmanager
def running_on(cpus: Iterable[int]) -> Iterator[None]:
    before = allowed_cpus()
    move_to(cpus)
    try:
        yield
    finally:
        move_to(before)


def wait_your_turn() -> None:
    """Do not preempt on waking: the thread that loses its CPU may be holding the GIL."""
    if sys.platform == "linux":
        with suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def current_cpu() -> int | None:
    return int(libc.sched_getcpu()) if libc else None


def release_freed_memory() -> None:
    """glibc keeps what a destroyed session freed, which would look like a leak."""
    if libc and hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


class Tour:
    """Takes a worker to the next CPU for one call now and then, and leaves it free in between.

    Time is cut into the same legs for all workers, so that they swap CPUs and do not pile up.
    """

    def __init__(
        self, cpus: Sequence[int], seat: int, duration_s: float | None, calls: int
    ) -> None:
        self.cpus, self.seat = cpus, seat
        share_ns = int((duration_s or 1e9) * 1e9 / (2 * len(cpus)))
        self.stay_ns = max(1_000_000, min(LONGEST_STAY_NS, share_ns))
        self.stay_calls = max(1, calls // len(cpus))
        self.leave_at = self.leave_after = 0

    def move_if_due(self, now: int, calls: int) -> bool:
        if now < self.leave_at and calls < self.leave_after:
            return False
        move_to([self.cpus[self.seat % len(self.cpus)]])
        self.seat += 1
        self.leave_at = (now // self.stay_ns + 1) * self.stay_ns
        self.leave_after = calls + self.stay_calls
        return True

    def release(self) -> None:
        move_to(self.cpus)
