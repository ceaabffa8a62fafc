"""Time series that cover a whole run in a bounded number of points."""

import itertools
import math
from collections.abc import Sequence
from typing import Generic, TypeVar

from msgspec import Struct
from msgspec.structs import astuple

Row = TypeVar("Row", bound=Struct)
CAPACITY = 400
MOST_LOW_POINTS = 600


def blend(one: Row, other: Row, share: float) -> Row:
    """Average two rows, `share` being the second's weight. Peaks and failures are never lost."""
    values = []
    for name, a, b in zip(one.__struct_fields__, astuple(one), astuple(other), strict=True):
        if a is None or b is None:
            values.append(b if a is None else a)
        elif name in ("failures", "max_ms"):
            values.append(a + b if name == "failures" else max(a, b))
        else:
            values.append(a + (b - a) * share)
    return type(one)(*values)


def average(rows: Sequence[Row]) -> Row:
    result = rows[0]
    for count, row in enumerate(rows[1:], 2):
        result = blend(result, row, 1 / count)
    return result


class Series(Generic[Row]):
    """Whenever it fills up, neighbours merge and each row stands for twice as long."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self.capacity = capacity // 2 * 2
        self.rows: list[Row] = []
        self.stride = self.in_last = 1

    def add(self, row: Row) -> None:
        if self.in_last < self.stride:
            self.in_last += 1
            self.rows[-1] = blend(self.rows[-1], row, 1 / self.in_last)
            return
        if len(self.rows) == self.capacity:
            pairs = zip(self.rows[::2], self.rows[1::2], strict=True)
            self.rows = [blend(one, other, 0.5) for one, other in pairs]
            self.stride *= 2
        self.rows.append(row)
        self.in_last = 1


class LowPoints:
    """A value's history: every recent reading, and only the lowest of ever longer times before."""

    def __init__(self) -> None:
        self.points: list[tuple[float, float]] = []

    def add(self, t: float, value: float) -> None:
        self.points.append((t, value))
        if len(self.points) > MOST_LOW_POINTS:
            groups = itertools.groupby(self.points, lambda point: age_class(t - point[0]))
            self.points = [min(group, key=lambda point: point[1]) for _, group in groups]


def age_class(seconds: float) -> int:
    """Each class is 4% longer than the one before, so ten years have under 500."""
    return int(math.log1p(seconds / 5) * 25)
