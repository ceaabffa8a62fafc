"""report.html: one page with no script and nothing to fetch."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import msgspec

from stress.report import answers, audit_figures, charts, words
from stress.schema.histogram import Histogram
from stress.schema.report import ModelReport, Report
from stress.schema.units import MB, figure, printable, show_clock, show_ms

LEFT, RIGHT, TOP, BOTTOM = 62, 408, 10, 150
MOST_CHARTED = 64
BINS = 48


class Chart(NamedTuple):
    title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: dict[str, list[tuple[float, float]]]
    marks: Sequence[float] = ()
    bars: Sequence[tuple[float, float, float, str]] = ()


def over_time(
    title: str,
    lines: dict[str, list[tuple[float, float]]],
    show: Callable[[float], str],
    end: float,
    failures: Sequence[float] = (),
    x_ticks: Sequence[tuple[float, str]] = (),
) -> Chart:
    ticks = charts.round_ticks(max(value for line in lines.values() for _, value in line), 4)

    times = [(t, charts.short_time(t)) for t in charts.time_ticks(0, end, 6)]

    def x(t: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * min(1, t / end), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * value / ticks[-1], 1)

    return Chart(
        title,
        [(x(t), label) for t, label in x_ticks or times],
        [(y(tick), show(tick) if tick else "0") for tick in ticks],
        {name: [(x(t), y(value)) for t, value in line] for name, line in lines.items()},
        [x(t) for t in failures],
    )


def spread(histogram: Histogram) -> Chart:
    bins = charts.distribution(histogram, BINS)
    most, width = max(count for _, count in bins), (RIGHT - LEFT) / BINS

    def y(count: int) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * charts.bar_share(count, most), 1)

    powers = range(0, len(str(most)), 1 + len(str(most)) // 6)
    return Chart(
        "Calls by latency (both axes logarithmic)",
        [(LEFT + n * width, show_ms(bins[n][0])) for n in range(0, BINS, 11)],
        [(y(10**power), f"{10**power:,}") for power in powers],
        {},
        bars=[
            (round(LEFT + n * width, 1), y(count), width - 1, f"{count:,} from {show_ms(edge)}")
            for n, (edge, count) in enumerate(bins)
            if count
        ],
    )


def local_errors(errors: Sequence[float], faults: Sequence[float]) -> Chart:
    width, span = (RIGHT - LEFT) / len(errors), BOTTOM - TOP

    def y(error: float) -> float:
        return round(BOTTOM - span * audit_figures.error_height(error), 1)

    return Chart(
        "Audit: relative error along the graph",
        [(LEFT + (RIGHT - LEFT) * share, f"{share:.0%}") for share in (0, 0.25, 0.5, 0.75, 1)],
        [(y(10.0**power), f"1e{power}" if power else "1") for power in range(-8, 1, 2)],
        {},
        [round(LEFT + (RIGHT - LEFT) * position, 1) for position in faults],
        [
            (round(LEFT + n * width, 1), y(e), 0.8 * width, f"{e:g}")
            for n, e in enumerate(errors)
            if e
        ],
    )


def model_charts(report: Report, model: ModelReport) -> list[Chart]:
    found, end = [], report.seconds
    if model.audit and any(model.audit.errors):
        own = (f.failure for f in report.findings if (f.model, f.host) == (model.name, model.host))
        faults = [each.diagnosis.position for each in own if each and each.diagnosis]
        found.append(local_errors(model.audit.errors, faults))
    if points := model.series:
        failures = [point.t for point in points if point.failures]
        rate = {"throughput": [(point.t, point.throughput_per_s) for point in points]}
        latency = {
            "p50": [(p.t, p.p50_ms) for p in points],
            "p99": [(p.t, p.p99_ms) for p in points],
        }
        found.append(over_time("Inferences per second", rate, figure, end, failures))
        found.append(over_time("Latency", latency, show_ms, end, failures))
    return found + ([spread(model.histogram)] if model.histogram and model.histogram.count else [])


def load_charts(report: Report) -> list[Chart]:
    """Far beyond the limit, a latency is drawn at the top."""
    if not (capacity := report.capacity):
        return []
    loads = sorted(capacity.loads, key=lambda load: load.streams)
    ticks = [tick for tick in charts.round_ticks(loads[-1].streams) if tick == int(tick)]
    failed, found = [load.streams for load in loads if not load.held], []
    for name in loads[0].p99_ms:
        held = [load.p99_ms[name] for load in loads if load.held]
        limit = answers.latency_limit(report, name)
        top = 2 * max(limit or 0, *held) if held else math.inf
        lines: dict[str, list[tuple[float, float]]] = {
            figure_name: [
                (e.streams, min(top, getattr(e, f"{figure_name}_ms")[name])) for e in loads
            ]
            for figure_name in ("p50", "p99")
        }
        end = max(ticks[-1], loads[-1].streams)
        lines |= {"limit": [(0, limit), (end, limit)]} if limit else {}
        labels = [(tick, figure(tick)) for tick in ticks]
        found.append(over_time(name, lines, show_ms, end, failed, labels))
    return found


def usage_charts(report: Report) -> list[Chart]:
    found = []
    for field, title, scale in (
        ("memory_bytes", "Memory, MB", MB),
        ("cpu_percent", "CPU, % of one core", 1),
        ("temperature_c", "Temperature, °C", 1),
        ("clock_mhz", "CPU clock, MHz", 1),
        ("gpu_memory_bytes", "GPU memory, MB", MB),
        ("gpu_temperature_c", "GPU temperature, °C", 1),
        ("gpu_power_w", "GPU power, W", 1),
    ):
        if line := [(u.t, v / scale) for u in report.usage if (v := getattr(u, field)) is not None]:
            found.append(over_time(title, {title: line}, figure, report.seconds))
    return found


def to_html(report: Report) -> bytes:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    template = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    charted = report.models if len(report.models) <= MOST_CHARTED or not report.hosts else ()
    page = environment.from_string(template).render(
        report=report,
        words=words,
        figures=audit_figures,
        show_clock=show_clock,
        sections=[(m, model_charts(report, m)) for m in (*report.combined, *charted)],
        usage=usage_charts(report),
        tables=list(answers.tables(report)),
        load_charts=load_charts(report),
        plan=msgspec.json.format(msgspec.json.encode(report.plan)).decode(),
        box={"left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM},
    )
    return page.encode()
