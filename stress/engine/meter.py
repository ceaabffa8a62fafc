"""What one worker has measured since it last reported."""

import time
from array import array
from collections import Counter

import numpy as np
from msgspec.structs import replace

from stress.schema.histogram import BUCKET_BITS, Histogram
from stress.schema.messages import Interval
from stress.system.cpus import waited_for_cpu_ns

SHIFT = 23 - BUCKET_BITS  # a float32's exponent and top mantissa bits are its bucket
CALLS_AT_ONCE = 4096  # whose times are kept one by one. More would make our own memory grow


class Meter:
    def __init__(self) -> None:
        self.service, self.queued = array("q"), array("q")
        self.folded = Histogram(), Histogram()  # earlier times of those two
        self.loads, self.unloads, self.reloads = array("q"), array("q"), array("q")
        self.failures: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self.unchecked = self.turn_waits_ns = 0
        self.cpu_ns, self.waited_ns = 0, waited_for_cpu_ns()

    def restart_thread_clocks(self) -> tuple[int, int | None]:
        """Returns how long the calling thread has run, and waited for a CPU, since last time."""
        ran, waited = self.cpu_ns, self.waited_ns
        self.cpu_ns, self.waited_ns = time.thread_time_ns(), waited_for_cpu_ns()
        if waited is None or self.waited_ns is None:
            return self.cpu_ns - ran, None
        for_turns, self.turn_waits_ns = self.turn_waits_ns, 0
        return self.cpu_ns - ran, self.waited_ns - waited + for_turns

    def add_reload(self, unload_ns: int, load_ns: int) -> None:
        self.unloads.append(unload_ns)
        self.loads.append(load_ns)
        self.reloads.append(unload_ns + load_ns)

    def charge_wait(self, nanoseconds: int) -> None:
        """A wait for a turn counts into the last call, as one for a CPU would have."""
        if self.service:
            self.service[-1] += nanoseconds
            self.turn_waits_ns += nanoseconds

    def fold_if_full(self) -> None:
        if len(self.service) >= CALLS_AT_ONCE:
            self.fold(keep=2)  # `leave_out` looks at the last two

    def fold(self, keep: int) -> None:
        for times, total in zip((self.service, self.queued), self.folded, strict=True):
            if folded := fold(times[: len(times) - keep]):
                total.add(folded)
                del times[: folded.count]

    def forget_calls(self) -> None:
        """Forget the calls but not their failures, as warm-up must."""
        for times in (self.service, self.queued, self.loads, self.unloads, self.reloads):
            del times[:]
        self.folded, self.unchecked = (Histogram(), Histogram()), 0

    def leave_out(self, suspended_ns: int) -> None:
        """Take a suspension out of the last call, if that is the one that it fell in."""
        for times in (self.service, self.queued, self.reloads):
            if times and times[-1] > suspended_ns // 2:
                usual_ns = times[-2] if len(times) > 1 else 1000
                times[-1] = max(times[-1] - suspended_ns, usual_ns)

    def take(self, empty: Interval, checks_outputs: bool) -> Interval:
        """Fill an interval in, and start again."""
        cpu_ns, waited_ns = self.restart_thread_clocks()
        self.fold(keep=0)
        service, queued = self.folded
        interval = replace(
            empty,
            cpu_ns=cpu_ns,
            waited_ns=waited_ns,
            inferences=service.count,
            checked=service.count - self.unchecked if checks_outputs else 0,
            failures=dict(self.failures),
            errors=dict(self.errors),
            service=service if service.count else None,
            queued=queued if queued.count else None,
            loads=fold(self.loads),
            unloads=fold(self.unloads),
            reloads=fold(self.reloads),
        )
        self.forget_calls()
        self.failures.clear()
        self.errors.clear()
        return interval


def fold(nanoseconds: "array[int]") -> Histogram | None:
    if not nanoseconds:
        return None
    times = np.frombuffer(nanoseconds, np.int64)
    buckets = np.maximum(times, 1 << BUCKET_BITS).astype(np.float32).view(np.int32) >> SHIFT
    lowest = buckets.min()
    counts = np.bincount(buckets - lowest)
    used = np.flatnonzero(counts)
    edges = ((used + lowest).astype(np.int32) << SHIFT).view(np.float32).astype(np.int64)
    by_edge = dict(zip(edges.tolist(), counts[used].tolist(), strict=True))
    return Histogram(by_edge, times.size, int(times.sum()), int(times.min()), int(times.max()))
