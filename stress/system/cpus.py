"""Where threads run. A faulty core agrees with itself, so workers visit them all."""

import ctypes
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from stress.system.limits import allowed_cpus

ALL_CPUS = allowed_cpus()
libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def move_to(cpus: Iterable[int], thread: int = 0) -> None:
    """Through libc: os.sched_setaffinity would hold the GIL while it waits for a busy CPU."""
    if libc:  # if it fails, as for a CPU that went offline, the thread stays where it is
        bits = sum(1 << cpu for cpu in cpus)
        mask = bits.to_bytes(8 * (bits.bit_length() // 64 + 1), "little")
        libc.sched_setaffinity(thread, ctypes.c_size_t(len(mask)), mask)


@contextmanager
def running_on(cpus: Iterable[int]) -> Iterator[None]:
    before = allowed_cpus()
    move_to(cpus)
    try:
        yield
    finally:
        move_to(before)


def stop_preempting() -> None:
    """Do not preempt on waking: the thread that loses its CPU may be holding the GIL."""
    if sys.platform == "linux":
        with suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def waited_for_cpu_ns() -> int | None:
    """How long this thread has been ready to run while something else had its CPU."""
    with suppress(OSError), open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
        return int(file.read(128).split()[1])
    return None


def current_cpu() -> int | None:
    return int(libc.sched_getcpu()) if libc else None


class CpuRotation:
    """Takes a worker to the next CPU for one call now and then, and leaves it free in between.

    All workers move at the same moments, so that they swap CPUs and do not pile up on one.
    """

    def __init__(
        self, cpus: Sequence[int], first: int, stay_s: float, duration_s: float | None, calls: int
    ) -> None:
        self.cpus, self.next_cpu = cpus, first
        # However short the run, it visits each CPU: twice in its duration, or once in its count.
        share_ns = int((duration_s or 1e9) * 1e9 / (2 * len(cpus)))
        self.stay_ns = max(1_000_000, min(int(stay_s * 1e9), share_ns))
        self.stay_calls = max(1, calls // len(cpus))
        self.leave_at_ns = self.leave_at_call = 0

    def move_if_due(self, now: int, calls: int) -> bool:
        if now < self.leave_at_ns and calls < self.leave_at_call:
            return False
        move_to([self.cpus[self.next_cpu % len(self.cpus)]])
        self.next_cpu += 1
        self.leave_at_ns = (now // self.stay_ns + 1) * self.stay_ns
        self.leave_at_call = calls + self.stay_calls
        return True

    def release(self) -> None:
        move_to(self.cpus)
