"""Latency histograms that merge exactly and stay small however long a run is."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from math import ceil

from msgspec import Struct

# Each doubling of latency is cut into 128 buckets, so a bucket is under 0.8% wide.
BUCKET_BITS = 7
BUCKET_MIDDLE = 1 + 1 / (3 << BUCKET_BITS)


class Latency(Struct, frozen=True):
    """Milliseconds. All are zero when nothing was measured."""

    min: float = 0.0
    mean: float = 0.0
    p50: float = 0.0
    p90: float = 0.0
    p99: float = 0.0
    p999: float = 0.0
    max: float = 0.0


class Histogram(Struct):
    """`counts` maps each bucket's lower edge, in nanoseconds, to the calls that fell in it."""

    counts: dict[int, int] = {}
    count: int = 0
    total_ns: int = 0
    min_ns: int = 0
    max_ns: int = 0

    def add(self, other: "Histogram") -> None:
        if not other.count:
            return
        if counts := self.counts:
            for edge, count in other.counts.items():
                counts[edge] = counts.get(edge, 0) + count
        else:
            counts.update(other.counts)
        self.min_ns = min(self.min_ns, other.min_ns) if self.count else other.min_ns
        self.max_ns = max(self.max_ns, other.max_ns)
        self.count += other.count
        self.total_ns += other.total_ns

    def quantiles_ms(self, *quantiles: float) -> list[float]:
        """Nearest-rank quantiles, within half a bucket of the true values."""
        edges = sorted(self.counts)
        running = list(accumulate(map(self.counts.__getitem__, edges)))
        found = []
        for quantile in quantiles:
            edge = edges[bisect_left(running, ceil(round(quantile * self.count, 6)))]
            found.append(min(max(round(edge * BUCKET_MIDDLE), self.min_ns), self.max_ns) / 1e6)
        return found

    def count_above(self, ms: float) -> int:
        return sum(count for edge, count in self.counts.items() if edge > ms * 1e6)

    def summary(self) -> Latency:
        if not self.count:
            return Latency()
        p50, p90, p99, p999 = self.quantiles_ms(0.5, 0.9, 0.99, 0.999)
        mean = round(self.total_ns / self.count) / 1e6
        return Latency(self.min_ns / 1e6, mean, p50, p90, p99, p999, self.max_ns / 1e6)


def merged(histograms: Iterable[Histogram]) -> Histogram:
    total = Histogram()
    for histogram in histograms:
        total.add(histogram)
    return total
