"""What one worker has measured since it last reported."""

from array import array
from collections import Counter

import numpy as np

from stress.histogram import BUCKET_BITS, Histogram

SHIFT = 23 - BUCKET_BITS  # a float32's exponent and top mantissa bits are its bucket


class Tally:
    def __init__(self) -> None:
        self.service, self.queued = array("q"), array("q")
        self.loads, self.unloads, self.reloads = array("q"), array("q"), array("q")
        self.failures: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self.unchecked = 0
        self.urgent = False  # holds a model's first failure, which a crash must not take along

    def restart_clocks(self) -> None:
        """Forget the calls but not their failures, as warm-up must."""
        for times in (self.service, self.loads, self.unloads, self.reloads):
            del times[:]
        self.unchecked = 0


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
