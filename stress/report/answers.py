"""The tables of `capacity`, of two models compared and of a series of runs, for any renderer."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stress.report.episodes import token_speed
from stress.schema.answers import Agreement, Capacity
from stress.schema.report import ModelReport, Report
from stress.schema.units import counted, figure, show_bytes, show_ms
from stress.verdict.agreement import show_share

BAR_WIDTH = 24


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: int = 1  # columns of words, before those of figures
    lines: Sequence[tuple[str, str]] = ()  # labelled sentences below it


def tables(report: Report) -> Iterator[Table]:
    if report.capacity:
        yield loads(report.capacity, latency_limit(report))
    if report.agreement:
        first, second = report.models
        columns = ("output", "cosine", "worst", "top-1", "top-5", "error p50", "p99", "max")
        rows = list(map(agreement_row, report.agreement))
        inputs = counted(report.agreement[0].samples, "input")
        title = f"How far {second.name} agrees with {first.name}, on {inputs}"
        yield Table(title, columns, rows, lines=list(agreement_notes(report.agreement)))
        yield side_by_side(report)
        if layers := second.audit.layers if second.audit else ():
            rows = [[each.node, each.op_type, f"{each.error:.2%}"] for each in layers]
            yield Table("The layers that add most error", ("layer", "operator", "error"), rows, 2)


def latency_limit(report: Report, name: str | None = None, metric: str = "p99") -> float | None:
    wanted = (model for model in report.plan.models if name in (None, model.name))
    return min(
        (r.limit for m in wanted for r in m.requirements if r.metric == metric), default=None
    )


def loads(capacity: Capacity, limit_ms: float | None) -> Table:
    """A bar ends at twice the limit, or the loads that held would all look empty."""
    worst = [max(load.p99_ms.values()) for load in capacity.loads]
    held = [worst[n] for n, load in enumerate(capacity.loads) if load.held]
    top = 2 * (limit_ms or max(held or worst) or 1)
    rows = []
    for number, load in sorted(enumerate(capacity.loads), key=lambda pair: pair[1].streams):
        share = worst[number] / top
        bar = "█" * max(1, round(BAR_WIDTH * min(1, share))) + "+" * (share > 1)
        outcome = ("held" if load.held else "FAILED") + "*" * load.disturbed
        p50 = show_ms(max(load.p50_ms.values()))
        rows.append(
            [f"{load.streams:,}", outcome, bar, p50, show_ms(worst[number]), f"{load.seconds:g} s"]
        )
    lines = [("soak", capacity.command)] * bool(capacity.command)
    if failed := capacity.too_many:
        lines.insert(0, (f"at {counted(failed.streams, 'stream')}", failed.failure))
    if any(load.disturbed for load in capacity.loads):
        lines.append(("*", "other programs took much of the CPU"))
    columns = ("streams", "", "p99 of the slowest model", "p50", "p99", "ran for")
    return Table("Latency against load", columns, rows, 3, lines)


def agreement_row(found: Agreement) -> list[str]:
    shares = {"cosine": (found.cosine, found.worst_cosine), "top": (found.top1, found.top5)}
    cells = [
        "-" if v is None else show_share(kind, v) for kind, pair in shares.items() for v in pair
    ]
    errors = (found.error_p50, found.error_p99, found.error_max)
    return [found.output, *cells, *("-" if error is None else f"{error:.3g}" for error in errors)]


def agreement_notes(agreement: Sequence[Agreement]) -> Iterator[tuple[str, str]]:
    for each in agreement:
        if each.other_shapes:
            inputs = counted(each.other_shapes, "input")
            yield "shapes", f"{each.output} differs in shape on {inputs}: no agreement there"
        if each.parted:
            yield "texts", f"{each.parted} of {each.samples} come to another token, and end there"
        if each.has_one_answer:
            yield "weak", f"{each.output} has one class for every input, so top-1 says little"


def side_by_side(report: Report) -> Table:
    first, second = report.models
    turns = ([stage[m.name] for stage in report.legs if m.name in stage] for m in report.models)
    ratios = [b / a for a, b in zip(*turns, strict=False) if a] or [0.0]
    overall = second.throughput_per_s / (first.throughput_per_s or math.inf)
    speed = f"{overall:.2f}x (turns: {min(ratios):.2f} to {max(ratios):.2f})"
    rows = [["per second", figure(first.throughput_per_s), figure(second.throughput_per_s), speed]]
    for label, show, (a, b) in (
        ("p50", show_ms, [m.latency_ms.p50 for m in report.models]),
        ("p99", show_ms, [m.latency_ms.p99 for m in report.models]),
        ("memory, running", show_bytes, [m.running_memory_bytes or 0 for m in report.models]),
        ("memory, peak", show_bytes, [m.peak_memory_bytes for m in report.models]),
        ("file size", show_bytes, [m.info.size if m.info else 0 for m in report.models]),
    ):
        rows.append([label, show(a), show(b), f"{b / a:.2f}x" if a else "-"])
    if first.generation and second.generation:
        rows.append(["tokens", token_speed(first.generation), token_speed(second.generation), ""])
    return Table("Side by side, timed in turns", ("", first.name, second.name, "ratio"), rows)


def trend(reports: Sequence[Report], label: str) -> Table:
    """One model, from run to run."""
    rows, before = [], None
    for report in reports:
        if model := next((m for m in report.models if m.label == label), None):
            rows.append(
                [report.started[:16].replace("T", " "), report.verdict, *trend_cells(model, before)]
            )
            before = model
    columns = (
        "started, UTC",
        "verdict",
        "outputs",
        "per second",
        "change",
        "p50",
        "p99",
        "peak memory",
    )
    return Table(label, columns, rows, 3)


def trend_cells(model: ModelReport, before: ModelReport | None) -> list[str]:
    digest = model.session.baseline_sha256[:8] if model.session else ""
    was = before.throughput_per_s if before else 0
    return [
        digest or "-",
        figure(model.throughput_per_s),
        f"{model.throughput_per_s / was - 1:+.1%}" if was else "",
        *map(show_ms, (model.latency_ms.p50, model.latency_ms.p99)),
        show_bytes(model.peak_memory_bytes),
    ]
