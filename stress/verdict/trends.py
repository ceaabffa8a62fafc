"""Leaks and slowdowns, judged over a stretch of time in which the load did not change."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median

from msgspec import Struct
from msgspec.structs import replace

from stress.schema.plan import Plan
from stress.schema.report import Finding, ModelReport, Usage
from stress.schema.units import figure, show_bytes, show_ms

LEAK_MIN_S = 5.0
DRIFT_MIN_S = 2.0
MIN_INFERENCES = 30
YEAR_S = 365 * 86400
SEGMENTS = 5
HANDLE_LIMIT = 16  # threads or open files
TIME_SLICE_MS = 1.0  # other programs lengthen the median call only if calls last about this long


class Pace(Struct, frozen=True):
    t: float
    p50_ms: float
    mean_ms: float


class Stretch(Struct, frozen=True):
    """What one engine did during a stretch."""

    models: tuple[str, ...]
    seconds: float
    inferences: int
    reloads: int
    usage: Sequence[Usage]


def between(points: Sequence[tuple[float, float]], start: float, end: float) -> list[float]:
    """The values in a part of the whole time, given as fractions of it."""
    first, span = points[0][0], points[-1][0] - points[0][0]
    return [value for t, value in points if start * span <= t - first <= end * span]


def growth(points: Sequence[tuple[float, float]], least: float) -> float | None:
    """The rise per second, if it adds up to `least` and goes on to the end."""
    span = points[-1][0] - points[0][0]
    # The start is left out as warm-up. A long run gets a second look, for a leak that began late.
    for share in (0.7, 0.25) if span >= 60 else (0.7,):
        edges = [1 - share + share * k / SEGMENTS for k in range(SEGMENTS + 1)]
        segments = [between(points, start, end + 1e-9) for start, end in pairwise(edges)]
        if not all(segments):
            continue
        levels = list(map(median, segments))
        rise = levels[-1] - levels[0]
        step = rise / (SEGMENTS - 1)
        if rise < least or min(b - a for a, b in pairwise(levels)) < step / 4:
            continue
        # Fast growth is smooth enough to show whether it stopped within the last segment.
        last = segments[-1]
        if step > 8 * least and len(last) > 1 and last[-1] - last[len(last) // 2 - 1] < step / 20:
            continue
        return rise / (span * share * (SEGMENTS - 1) / SEGMENTS)
    return staircase(points, least)


def staircase(points: Sequence[tuple[float, float]], least: float) -> float | None:
    """The rise per second of growth in large steps, if the next one is not overdue."""
    first, end = points[0][0], points[-1][0]
    rises = [(t, b - a) for (_, a), (t, b) in pairwise(points) if t > first + (end - first) / 10]
    steps: list[tuple[float, float]] = []
    for before, (t, rise) in pairwise([(first, 0.0), *rises]):
        if rise >= least and before[1] >= least:  # one step, seen in two readings
            steps[-1] = steps[-1][0], steps[-1][1] + rise
        elif rise >= least:
            steps.append((t, rise))
    if len(steps) < 3:
        return None
    times, sizes = zip(*steps, strict=True)
    overdue = end - times[-1] > 2.2 * max(b - a for a, b in pairwise(times))
    given_back = -sum(rise for _, rise in rises if rise < -least / 2) > sum(sizes) / 4
    if overdue or given_back or times[-1] - times[0] < 0.3 * (end - first):
        return None
    return float(sum(sizes[1:]) / (times[-1] - times[0]))


def can_judge_leaks(stretch: Stretch) -> bool:
    enough = stretch.inferences >= MIN_INFERENCES and len(stretch.usage) >= 2 * SEGMENTS
    return enough and stretch.seconds >= LEAK_MIN_S - 0.1


def leaks(stretch: Stretch, plan: Plan) -> dict[str, Finding]:
    found = {}
    for field, what, least in (
        ("allocated_bytes", "memory", plan.leak_limit),
        ("gpu_memory_bytes", "GPU memory", 8 * plan.leak_limit),
        ("threads", "the number of threads", HANDLE_LIMIT),
        ("open_files", "the number of open files", HANDLE_LIMIT),
    ):
        points = [(u.t, value) for u in stretch.usage if (value := getattr(u, field)) is not None]
        if points and (rate := growth(points, least)):
            leak = leak_finding(stretch, what, field.endswith("bytes"), rate)
            # A week's soak can show a creep that would take years to matter.
            found[field] = replace(leak, severity="warn") if rate * YEAR_S < points[-1][1] else leak
    return found


def leak_finding(stretch: Stretch, what: str, in_bytes: bool, per_second: float) -> Finding:
    show, unit = (show_bytes, "bytes_") if in_bytes else (figure, "")
    rates = {
        "hour": per_second * 3600,
        "inference": per_second * stretch.seconds / stretch.inferences,
    }
    if stretch.reloads:
        rates["reload"] = per_second * stretch.seconds / stretch.reloads
    alone = len(stretch.models) == 1
    return Finding(
        "leak",
        "fail",
        stretch.models[0] if alone else None,
        f"{what} grows by " + ", ".join(f"{show(rate)} per {per}" for per, rate in rates.items()),
        evidence=f"It rose steadily up to the end of {stretch.seconds:.0f} s of constant load"
        + ("." if alone else f" from {', '.join(stretch.models)}."),
        next_step="Run for longer to see if it levels off, then use a heap profiler."
        if alone
        else "Run with --isolate to see which model leaks.",
        time_s=stretch.usage[-1].t,
        figures={f"{unit}per_{per}": rate for per, rate in rates.items()},
    )


def can_judge_drift(paces: Sequence[Pace]) -> bool:
    return len(paces) >= 7 and paces[-1].t - paces[0].t >= DRIFT_MIN_S - 0.6


def slowdown(
    model: str, paces: Sequence[Pace], usage: Sequence[Usage], plan: Plan
) -> Finding | None:
    medians = [(pace.t, pace.p50_ms) for pace in paces]
    means = [(pace.t, pace.mean_ms) for pace in paces]
    early, late = between(medians, 0, 0.25), between(medians, 0.75, 1)
    ratio = median(late) / median(early)
    # Where samples differ in cost the median can jump between them; the mean cannot.
    if fmean(between(means, 0.75, 1)) / fmean(between(means, 0, 0.25)) < min(ratio, 3) ** 0.5:
        return None
    overlap = sum(value <= median(early) * 1.1 for value in late) / len(late)
    if ratio < plan.slowdown_fail and (ratio < plan.slowdown_warn or overlap > 0.1):
        return None
    others = [(u.t, u.other_cpu_percent) for u in usage] or [(0.0, 0.0)]
    crowding = median(between(others, 0.75, 1)) - median(between(others, 0, 0.25))
    crowded = crowding > 50 and median(late) > TIME_SLICE_MS
    return Finding(
        "slowdown",
        "fail" if ratio >= plan.slowdown_fail and not crowded else "warn",
        model,
        f"median service time rose {ratio:.1f} times, from {show_ms(median(early))} in the first "
        f"quarter to {show_ms(median(late))} in the last",
        evidence="Other programs took more CPU meanwhile, so the load was not constant."
        if crowded
        else "The same models ran throughout.",
        next_step="Check temperature, clocks and other programs; then try --reload-every.",
        time_s=paces[-1].t,
        figures={"ratio": ratio},
    )


def so_far(finding: Finding) -> Finding:
    """A trend in a stretch that is still open is only a warning: it may yet level off."""
    return replace(finding, severity="warn", message=f"so far, {finding.message}")


def too_short(models: Sequence[ModelReport]) -> str | None:
    measured = [model for model in models if model.seconds]
    parts = []
    for kind, seconds in (("leak", LEAK_MIN_S), ("slowdown", DRIFT_MIN_S)):
        if missed := [model.name for model in measured if kind not in model.trends_judged]:
            scope = f" in {', '.join(missed)}" if len(missed) < len(measured) else ""
            parts.append(f"{kind}s{scope} (needs {seconds:.0f} s)")
    if not parts:
        return None
    return f"Too short a time at constant load, or too few calls, to judge {' or '.join(parts)}."


def coarse(models: Sequence[ModelReport], plan: Plan) -> str | None:
    """A run with few inferences clears only large leaks, and should say so."""
    judged = [model for model in models if "leak" in model.trends_judged]
    slowest = min(judged, key=lambda model: model.inferences, default=None)
    if not slowest or (size := 2 * plan.leak_limit / slowest.inferences) < 256:
        return None
    return f"In {slowest.name}, a leak under about {show_bytes(size)} per call needs a longer run."
