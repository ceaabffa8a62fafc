"""What one worker has measured since it last reported."""

from array import array
from collections import Counter

import numpy as np
from msgspec.structs import replace

from stress.schema.histogram import BUCKET_BITS, Histogram
from stress.schema.messages import Interval

SHIFT = 23 - BUCKET_BITS  # a float32's exponent and top mantissa bits are its bucket


class Meter:
    def __init__(self) -> None:
        self.service, self.queued = array("q"), array("q")
        self.loads, self.unloads, self.reloads = array("q"), array("q"), array("q")
        self.failures: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self.unchecked = 0

    def add_reload(self, unload_ns: int, load_ns: int) -> None:
        self.unloads.append(unload_ns)
        self.loads.append(load_ns)
        self.reloads.append(unload_ns + load_ns)

    def forget_calls(self) -> None:
        """Forget the calls but not their failures, as warm-up must."""
        for times in (self.service, self.queued, self.loads, self.unloads, self.reloads):
            del times[:]
        self.unchecked = 0

    def leave_out(self, suspended_ns: int) -> None:
        """Take a suspension out of the last call, if that is the one that it fell in."""
        for times in (self.service, self.queued, self.reloads):
            if times and times[-1] > suspended_ns // 2:
                usual_ns = times[-2] if len(times) > 1 else 1000
                times[-1] = max(times[-1] - suspended_ns, usual_ns)

    def take(self, empty: Interval, checks_outputs: bool) -> Interval:
        """Fill an interval in, and start again."""
        interval = replace(
            empty,
            inferences=len(self.service),
            checked=len(self.service) - self.unchecked if checks_outputs else 0,
            failures=dict(self.failures),
            errors=dict(self.errors),
            service=fold(self.service),
            queued=fold(self.queued),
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
