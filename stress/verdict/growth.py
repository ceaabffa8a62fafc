"""Whether a resource is still growing at the end of its history, wherever that began."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import median
from typing import NamedTuple

Points = Sequence[tuple[float, float]]  # seconds, and the amount held then

PARTS = 4
WARM_UP_SHARE = 0.1
SHORTEST_SPAN_S = 1.0
# The spans before the end that are looked at, from years down to a second. 5 and 20 are among them.
SPANS_S = [5 * 2 ** (k / 4) for k in range(104, -10, -1)]


class Growth(NamedTuple):
    since: float
    seconds: float
    per_second: float
    keeps_pace: bool = False  # it is smooth, and shows no sign of levelling off


def growth(points: Points, least: float, in_steps: bool = True) -> Growth | None:
    """The longest rise of `least` or more that is never given back, and has not stopped."""
    if len(points) < 3 or points[-1][1] - min(value for _, value in points) < least:
        return None
    floor, troughs, noise = kept_amounts(points, least)
    steady = steady_rise(floor, least + noise) or rising_troughs(troughs[1:], least + noise, 3)
    return steady or (stepped_rise(floor, least + noise, 3) if in_steps else None)


def may_be_growing(points: Points, least: float) -> bool:
    """Whether it rose at the very end, or twice in large steps: more time would tell."""
    if len(points) < 2:
        return False
    floor, troughs, noise = kept_amounts(points, least)
    just_rose = floor[-1][1] - value_at(floor, floor[-1][0] - SHORTEST_SPAN_S) >= least + noise
    kept_more = len(troughs) <= 3 and rising_troughs(troughs[-2:], least + noise, 2)
    return just_rose or bool(kept_more or stepped_rise(floor, least + noise, 2))


def kept_amounts(points: Points, least: float) -> tuple[Points, Points, float]:
    """What was never given back after each moment; the troughs; and how far off both can be.

    A cache that fills and empties has troughs, which begin with the start. While it fills again as
    it did before, the amounts end at the last of them.
    """
    values, troughs, falls = [value for _, value in points], [0], list[float]()
    lowest = values[0]
    for n in range(1, len(values)):
        fall, lowest = values[n - 1] - values[n], min(lowest, values[n - 1])
        # Memory that was there from the start and is freed once is no such cache.
        had_filled = values[n - 1] - lowest >= 0.85 * fall
        if fall >= least and (had_filled or falls):
            troughs, falls = [*troughs, n], [*falls[-4:], fall]
    noise, is_cycling = 0.0, False
    if falls:
        # It is seldom read at its emptiest.
        rises = [values[n + 1] - values[n] for n in troughs[1:][-5:] if n + 1 < len(values)]
        noise = 1.25 * max(0.0, median(rises)) if rises else 0.0
        times = [points[n][0] for n in troughs[-6:]]
        period = max(later - earlier for earlier, later in pairwise(times))
        is_cycling = points[-1][0] - times[-1] <= 1.5 * period
        if is_cycling and values[-1] - values[troughs[-1]] <= 1.25 * max(falls) + noise:
            values = values[: troughs[-1] + 1]
    lowest_from = list(accumulate(reversed(values), min))[::-1]
    floor = [(t, value) for (t, _), value in zip(points, lowest_from, strict=False)]
    return floor, [points[n] for n in troughs] if is_cycling else [], noise


def rising_troughs(troughs: Points, least: float, fewest: int) -> Growth | None:
    """For a few long cycles. Many show as a steady rise."""
    if not fewest <= len(troughs) <= 2 * PARTS:
        return None
    (start, first), (end, last) = troughs[0], troughs[-1]
    share = (last - first) / (len(troughs) - 1)
    if last - first < least or any(b - a < share / 8 for (_, a), (_, b) in pairwise(troughs)):
        return None
    return Growth(start, end - start, (last - first) / (end - start))


def steady_rise(floor: Points, least: float) -> Growth | None:
    end = floor[-1][0]
    longest = (end - floor[0][0]) * (1 - WARM_UP_SHARE)
    for span in (span for span in SPANS_S if span <= longest):
        levels = [value_at(floor, end - span * k / PARTS) for k in range(PARTS, -1, -1)]
        rise, parts = levels[-1] - levels[0], [b - a for a, b in pairwise(levels)]
        if rise < least:
            return None
        if min(parts) >= rise / PARTS / 4 and not has_stopped(floor, rise / 200):
            since, _ = reading_at(floor, end - span)
            return Growth(since, span, rise / (end - since), parts[-1] >= 0.6 * rise / PARTS)
    return None


def has_stopped(floor: Points, step: float) -> bool:
    """Whether the next rise of this size is overdue, going by the last few."""
    times, level = [floor[0][0]], floor[0][1]
    for t, value in floor:
        if value >= level + step:
            times.append(t)
            level = value
    longest_gap = max(later - earlier for earlier, later in pairwise(times[-9:]))
    return floor[-1][0] - times[-1] > max(0.7, 2.2 * longest_gap)


def stepped_rise(floor: Points, least: float, fewest_steps: int) -> Growth | None:
    """Growth in a few large steps, if they are spread over the run and the next is not overdue."""
    start, end = floor[0][0], floor[-1][0]
    steps: list[tuple[float, float]] = []
    rising = False
    for (_, before), (t, after) in pairwise(floor):
        was_rising, rising = rising, after - before >= least
        if rising and was_rising:  # one step, seen in several readings
            steps[-1] = steps[-1][0], steps[-1][1] + after - before
        elif rising:
            steps.append((t, after - before))
    steps = [(t, size) for t, size in steps if t > start + (end - start) * WARM_UP_SHARE]
    if len(steps) < fewest_steps:
        return None
    times, sizes = zip(*steps, strict=True)
    overdue = end - times[-1] > 2.2 * max(later - earlier for earlier, later in pairwise(times))
    if overdue or times[-1] - times[0] < 0.3 * (end - start):
        return None
    return Growth(times[0], end - times[0], sum(sizes[1:]) / (times[-1] - times[0]))


def reading_at(points: Points, t: float) -> tuple[float, float]:
    """The last reading at or before `t`, or else the first."""
    return points[max(0, bisect_right(points, (t, math.inf)) - 1)]


def value_at(points: Points, t: float) -> float:
    return reading_at(points, t)[1]
