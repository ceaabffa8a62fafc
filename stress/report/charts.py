"""What the dashboard's and the HTML report's charts share: axes and distributions."""

import math

from stress.schema.histogram import Histogram


def round_ticks(top: float, most: int = 5) -> list[float]:
    """Round values from zero up to the first at or above `top`."""
    top = top or 1.0
    unit = 10.0 ** math.floor(math.log10(top / most))
    step = next(unit * k for k in (1, 2, 2.5, 5, 10) if top / (unit * k) <= most)
    return [step * n for n in range(math.ceil(top / step - 1e-9) + 1)]


def time_ticks(start: float, end: float, most: int) -> list[float]:
    steps = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400)
    span = max(end - start, 1)
    step = next((s for s in steps if span / s <= most), 86400 * math.ceil(span / most / 86400))
    return [float(t) for t in range(math.ceil(start / step) * step, math.floor(end) + 1, step)]


def short_time(seconds: float) -> str:
    whole = round(seconds)
    parts = zip(
        (whole // 86400, whole // 3600 % 24, whole // 60 % 60, whole % 60), "dhms", strict=True
    )
    return "".join(f"{n}{unit}" for n, unit in parts if n) or "0"


def distribution(histogram: Histogram, bins: int) -> list[tuple[float, int]]:
    """Counts in bins of equal ratio, each with its lower edge in milliseconds."""
    if not histogram.count:
        return []
    low = math.log(min(histogram.counts))
    # A bin narrower than the histogram's buckets would leave gaps that mean nothing.
    width = max((math.log(max(histogram.counts)) - low) / bins * (1 + 1e-9), 0.016)
    counts = [0] * bins
    for edge, count in histogram.counts.items():
        counts[min(bins - 1, int((math.log(edge) - low) / width))] += count
    return [(math.exp(low + n * width) / 1e6, count) for n, count in enumerate(counts)]


def bar_share(count: int, most: int) -> float:
    """Bars grow with the logarithm of their count, so that one slow call in millions shows."""
    return math.log(count + 1) / math.log(most + 1)
