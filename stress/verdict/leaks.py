"""Leaks of memory and of everything else that a process can run out of."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from stress.schema.plan import Plan
from stress.schema.report import Finding, ModelReport
from stress.schema.units import KB, figure, show_bytes, show_clock
from stress.verdict.growth import (
    PARTS,
    Growth,
    Points,
    growth,
    may_be_growing,
    reading_at,
    value_at,
)

LEAK_S = 5.0  # growth that has lasted this long when the calls end is a leak
LASTING_S = 20.0  # and after this long, nobody need wait for their end
FEWEST_CALLS = 30
# The allocator keeps a cache for each thread, which can take minutes to fill.
THREAD_CACHE_BYTES, FEW_WORKERS = 256 * KB, 4
YEAR_S = 365 * 86400


class Resource(NamedTuple):
    title: str
    least: Callable[[Plan], float]  # the smallest growth that counts
    # It grows along with these, and is not reported beside them. Allocators reserve it in steps.
    follows: tuple[str, ...] = ()


RESOURCES = {
    "allocated_bytes": Resource("memory", lambda plan: plan.leak_limit),
    "gpu_memory_bytes": Resource("GPU memory", lambda plan: 8 * plan.leak_limit),
    "threads": Resource("the number of threads", lambda _: 8),
    "open_files": Resource("the number of open files", lambda _: 8),
    "child_processes": Resource("the number of child processes", lambda _: 8),
    "address_space_bytes": Resource(
        "the address space (mapped or reserved memory)",
        lambda plan: 4 * plan.leak_limit,
        ("allocated_bytes", "gpu_memory_bytes", "threads"),
    ),
    "mappings": Resource(
        "the number of memory mappings",
        lambda _: 64,
        ("allocated_bytes", "threads", "address_space_bytes"),
    ),
}


class History(NamedTuple):
    """What one engine held, on a clock that runs only while it makes calls."""

    models: tuple[str, ...]
    workers: int
    amounts: Mapping[str, Points]  # by resource
    inferences: Points
    reloads: Points
    t: float  # the run's own time at the last reading
    runaway: bool  # memory grew so fast that it was unsafe to run on
    episode_bytes: int = 0  # that its workers take and give back as episodes go by


class Leak(NamedTuple):
    finding: Finding  # as it stands if the calls end now
    is_growth: bool  # false if it has only just begun to rise
    is_lasting: bool


def held_by_episodes(model: ModelReport) -> int:
    """A worker may hold a new episode's outputs and an anchor's at once."""
    return 2 * len(model.workers) * model.session.episode_bytes if model.session else 0


def leaks(history: History, plan: Plan) -> dict[str, Leak]:
    found: dict[str, Leak] = {}
    for field, resource in RESOURCES.items():
        points, least = history.amounts.get(field, ()), resource.least(plan)
        if field == "allocated_bytes":
            least += THREAD_CACHE_BYTES * max(0, history.workers - FEW_WORKERS)
        least += history.episode_bytes * field.endswith("bytes")
        if any(found[other].is_growth for other in resource.follows if other in found):
            continue
        rise = growth(points, least, in_steps=not resource.follows)
        runaway = history.runaway and field == "allocated_bytes"
        if runaway and not rise:
            (start, first), (end, last) = points[0], points[-1]
            rise = Growth(start, end - start, (last - first) / (end - start))
        if rise and (runaway or (rise.seconds >= LEAK_S and spans_calls(history, rise))):
            is_lasting = runaway or (rise.keeps_pace and rise.seconds >= LASTING_S)
            found[field] = Leak(leak_finding(history, field, rise), True, is_lasting)
        elif (rise or may_be_growing(points, least)) and not found.keys() & set(resource.follows):
            found[field] = Leak(still_climbing(history, resource), False, False)
    return found


def spans_calls(history: History, rise: Growth) -> bool:
    """One long call may take memory for as long as it lasts, and then use it again."""
    return history.inferences[-1][1] - value_at(history.inferences, rise.since) >= PARTS


def leak_finding(history: History, field: str, rise: Growth) -> Finding:
    show, unit = (show_bytes, "bytes_") if field.endswith("bytes") else (figure, "")
    rates = {"hour": rise.per_second * 3600}
    for per, counts in (("inference", history.inferences), ("reload", history.reloads)):
        (start, before), (end, after) = reading_at(counts, rise.since), counts[-1]
        if after > before:
            rates[per] = rise.per_second * (end - start) / (after - before)
    end, held = history.amounts[field][-1]
    began = max(0.0, history.t - (end - rise.since))
    alone = len(history.models) == 1
    advice = "Run for longer to see if it levels off, then use a heap profiler."
    return Finding(
        "leak",
        # A week's soak can show a creep that would take years to matter.
        "warn" if rise.per_second * YEAR_S < held else "fail",
        history.models[0] if alone else None,
        f"{RESOURCES[field].title} grows by "
        + ", ".join(f"{show(rate)} per {per}" for per, rate in rates.items()),
        evidence=f"It has risen since about {show_clock(began)}, and was at {show(held)}"
        + ("." if alone else f" in the process of {', '.join(history.models[:8])}."),
        next_step=advice if alone else "Run with --isolate to see which model leaks.",
        time_s=began,
        figures={f"{unit}per_{per}": rate for per, rate in rates.items()},
    )


def still_climbing(history: History, resource: Resource) -> Finding:
    return Finding(
        "leak",
        "warn",
        history.models[0] if len(history.models) == 1 else None,
        f"{resource.title} was still climbing when the calls ended",
        next_step="Give a longer --duration, to see whether it levels off.",
        time_s=history.t,
    )
