"""The matrix of slowdowns, from runs whose stages had the models in different company."""

import math
from collections.abc import Iterator
from statistics import geometric_mean, median
from typing import NamedTuple

from msgspec import Struct
from rich.console import RenderableType

from stress.report.terminal import table, text
from stress.schema.report import Report
from stress.schema.units import counted, figure


class Estimate(Struct, frozen=True):
    """The median of the rounds, and half the distance between their extremes."""

    value: float
    noise: float

    def __str__(self) -> str:
        return f"{self.value:.2f}x ±{self.noise:.2f}"


class Row(Struct, frozen=True):
    model: str
    alone_per_s: float
    beside: dict[str, Estimate]
    with_all: Estimate


class Threads(NamedTuple):
    intra: int | None  # None: as given for each model
    spinning: bool  # false: turned off by the flag


class Setting(Struct, frozen=True):
    intra_threads: int | None  # None: as given for each model
    speed: Estimate  # the geometric mean over the models, against the matrix's setting
    spinning: bool = True


class Interference(Struct, frozen=True):
    rows: list[Row]
    settings: list[Setting]
    untried: list[int]
    untried_without_spinning: list[int] = []


def estimate(values: list[float]) -> Estimate:
    return Estimate(median(values), (max(values) - min(values)) / 2)


def rates(report: Report, model: str, company: set[str]) -> list[float]:
    return [stage[model] for stage in report.legs if stage.keys() == company | {model}]


def matrix(reports: dict[Threads, Report], untried: list[Threads]) -> Interference:
    first = next(iter(reports.values()))
    names = [model.name for model in first.models]

    def slowdown(model: str, company: set[str]) -> Estimate:
        rounds = zip(rates(first, model, set()), rates(first, model, company), strict=True)
        return estimate([alone / together for alone, together in rounds])

    def together(report: Report) -> list[float]:
        return [geometric_mean(stage.values()) for stage in report.legs if len(stage) == len(names)]

    rows = [
        Row(
            name,
            median(rates(first, name, set())),
            {other: slowdown(name, {other}) for other in names if other != name},
            slowdown(name, set(names)),
        )
        for name in names
    ]
    usual = median(together(first))
    settings = [
        Setting(count, estimate([speed / usual for speed in together(report)]), spinning)
        for (count, spinning), report in reports.items()
    ]
    left = ([t.intra or 0 for t in untried if t.spinning == spins] for spins in (True, False))
    return Interference(rows, settings, *left)


def flag(setting: Setting) -> str:
    if setting.intra_threads is None:
        return "as given"
    default = " (the runtime's default)" * (setting.intra_threads == 0 and setting.spinning)
    return f"--intra-threads {setting.intra_threads}{default}" + " --no-spinning" * (
        not setting.spinning
    )


def show_interference(measured: Interference, cpus: int) -> Iterator[RenderableType]:
    names, used = [row.model for row in measured.rows], measured.settings[0]
    yield text(f"How many times slower each model is beside another, with {flag(used)}", "bold")
    yield table(
        ("model", "alone, per s", *names, "all together"),
        (
            [
                row.model,
                figure(row.alone_per_s),
                *(str(row.beside.get(n, "-")) for n in names),
                str(row.with_all),
            ]
            for row in measured.rows
        ),
    )
    worst = max(measured.rows, key=lambda row: row.with_all.value)
    fair = math.ceil(len(names) * (used.intra_threads or 1) / cpus)  # threads on the fullest CPU
    yield f"\nSharing {counted(cpus, 'CPU')} alone explains up to {fair}x for all together."
    if worst.with_all.value - worst.with_all.noise > 1.15 * fair:
        rival = max(worst.beside, key=lambda name: worst.beside[name].value)
        yield (
            f"{worst.model} loses more than that, most of all to {rival}: suspect caches, memory "
            "bandwidth, thread pools or, for very short calls, the GIL (try --isolate)."
        )
    if len(measured.settings) == 1:
        untried = "Give a longer --duration to try" if measured.untried else "One CPU leaves no"
        yield f"\n{untried} other thread settings."
        return
    yield text("\nSpeed of all together, by thread setting", "bold")
    yield table(("setting", "speed"), ([flag(s), str(s.speed)] for s in measured.settings))
    best = max(measured.settings, key=lambda setting: setting.speed.value)
    close = [
        flag(other)
        for other in measured.settings
        if other is not best
        and best.speed.value - other.speed.value <= best.speed.noise + other.speed.noise
    ]
    yield f"\nBest measured: {flag(best)}" + (
        f", within the noise of {', '.join(close)}." if close else "."
    )
    if measured.untried:
        yield f"No time was left for --intra-threads {', '.join(map(str, measured.untried))}."
    if measured.untried_without_spinning:
        yield "No time was left for --no-spinning."
