"""What each part of the dashboard says, as lines of text made from a snapshot."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace
from rich.cells import cell_len
from rich.text import Text

from stress.report import words
from stress.report.episodes import token_speed
from stress.report.summary import finding_line, requirement_style
from stress.report.terminal import STYLES, text
from stress.schema.report import Finding, ModelReport, Point, Report, Snapshot, Usage
from stress.schema.units import counted, figure, show_bytes, show_clock, show_ms
from tui import plots

MINUTE_S = 60
ENDED = ("finished", "killed")
VERDICT_COLOURS = {"FAIL": "red", "ERROR": "red", "STARTING": "blue"}
VERDICT_COLOURS |= dict.fromkeys(("PASS", "PASSING", "NO ERRORS (UNCHECKED)"), "green")
STATE_STYLES = {
    "running": "green",
    "done": "",
    "paused": "yellow",
    "waiting": "dim",
    "stopped": "yellow",
}
STATE_STYLES |= dict.fromkeys(("loading", "baseline", "audit", "triage"), "blue")
HEADINGS = ("inferences", "per s", "p50", "p99", "max", "errors", "mismatches")
SHORT_HEADINGS = ("calls", "per s", "p50", "p99", "max", "errors", "wrong")
SORTS: dict[str, Callable[[ModelReport], object]] = {
    "plan": lambda model: 0,
    "failures": lambda m: (m.state not in ("hung", "crashed", "lost"), -m.errors - m.mismatches),
    "p99": lambda model: -model.latency_ms.p99,
    "throughput": lambda model: -model.throughput_per_s,
    "name": lambda model: model.label.casefold(),
}


def banner(snapshot: Snapshot, width: int, tall: bool, stopping: bool) -> list[Text]:
    report, word = snapshot.report, words.verdict_so_far(snapshot)
    if snapshot.activity == "killed" and report.verdict != "fail":
        word = "KILLED"
    warnings = sum(finding.severity == "warn" for finding in report.findings)
    colour = VERDICT_COLOURS.get(word, "yellow")
    detail = [report.reason] if report.verdict == "fail" or snapshot.activity in ENDED else []
    if warnings and not detail:
        colour, detail = "yellow", [counted(warnings, "warning")]
    inputs = sum(model.distinct_inputs for model in report.combined or report.models)
    if inputs and report.reason not in detail:
        detail.append(f"{counted(inputs, 'different input')} checked")
    if snapshot.activity not in ("running", *ENDED):
        detail.append(snapshot.activity)
    if stopping:
        detail = ["stopping; q again ends it at once", *detail]
    style = f"bold reverse {colour}"
    headline = text(f"{' '.join(word) if tall else word}   {'; '.join(detail)}".strip(), style)
    headline.truncate(width - 2, overflow="ellipsis")
    headline.align("center", width)
    edge = [Text(" " * width, style)] * tall
    return [*edge, headline, *edge, status(snapshot, width)]


def key_figures(report: Report) -> list[Text]:
    """A line for each requirement, the worst first, and then for each language model."""
    worst_first = sorted(report.requirements, key=lambda result: (result.met, not result.judged))
    lines = [text(f" {words.requirement(r)}", requirement_style(r)) for r in worst_first]
    for model in report.models:
        if (done := model.generation) and done.itl_ms.max:
            between = f"{show_ms(done.itl_ms.p50)} between tokens"
            lines.append(text(f" {model.label}: {token_speed(done)}, {between}", "blue"))
    return lines


def status(snapshot: Snapshot, width: int) -> Text:
    sensors = Text("  ".join(readings(snapshot.usage, snapshot.report.environment.cpus)))
    line = Text(f" {show_clock(snapshot.report.seconds)} ", "bold")
    if snapshot.progress is None:
        line.append("until you stop it", "not bold dim")
    else:
        left = f", {show_clock(snapshot.left_s)} left" if snapshot.left_s is not None else ""
        after = f" {snapshot.progress:.0%}{left}"
        room = max(6, min(60, width - len(line) - len(sensors) - 26))
        done = round(room * snapshot.progress)
        line.append("━" * done, "blue").append("─" * (room - done), "not bold dim").append(
            after, "not bold"
        )
    return Text.assemble(line, " " * max(2, width - len(line) - len(sensors) - 1), sensors)


def readings(usage: Usage | None, cpus: int) -> list[str]:
    if usage is None:
        return ["CPU N/A", "memory N/A"]
    # Both are shares of all the CPUs that the run may use.
    ours, machine = (
        min(100, n / cpus) for n in (usage.cpu_percent, usage.cpu_percent + usage.other_cpu_percent)
    )
    shown = [
        f"CPU {ours:.0f}% (machine {machine:.0f}%)",
        f"memory {show_bytes(usage.memory_bytes)}",
    ]
    shown += [f"{usage.temperature_c:.0f}°C"] if usage.temperature_c else []
    gpu = [show_bytes(usage.gpu_memory_bytes)] if usage.gpu_memory_bytes else []
    gpu += [f"{usage.gpu_temperature_c:.0f}°C"] if usage.gpu_temperature_c else []
    gpu += [f"{usage.gpu_power_w:.0f} W"] if usage.gpu_power_w else []
    return shown + ([f"GPU {' '.join(gpu)}"] if gpu else [])


def brief(count: int) -> str:
    """At most five characters."""
    for unit, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= scale * 0.9995 and count > 9999:
            return f"{count / scale:.3g}{unit}"
    return str(count)


class ModelTable:
    """Lays the columns out for a width. Narrow terminals get shorter figures."""

    def __init__(self, models: Sequence[ModelReport], width: int) -> None:
        self.roomy = width >= 120
        self.widths = (14, 9, 8, 8, 8, 7, 11) if self.roomy else (6, 5, 7, 7, 7, 6, 5)
        spare = width - sum(self.widths) - len(self.widths) - 12
        longest = max(cell_len(model.label) for model in models)
        self.name = max(6, min(longest, spare - (16 if self.roomy else 6)))
        self.spark = max(1, min(MINUTE_S, spare - self.name))

    def cells(self, cells: Sequence[str]) -> list[str]:
        return [f" {cell:>{width}}" for cell, width in zip(cells, self.widths, strict=True)]

    def heading(self) -> Text:
        figures = "".join(self.cells(HEADINGS if self.roomy else SHORT_HEADINGS))
        trend = "throughput" if self.spark >= 10 else "trend"[: self.spark]
        return Text(f" {'model':<{self.name}} {'state':<8}{figures} {trend}", "bold")

    def row(self, model: ModelReport, recent: Sequence[Point], failing: bool) -> Text:
        rate = recent[-1].throughput_per_s if recent else 0
        rate = (
            rate if model.state == "running" else model.throughput_per_s * (model.state != "paused")
        )
        cells = words.figures(replace(model, disturbed=False))  # the table's title says that
        cells[1] = (
            (figure(rate) if self.roomy or rate < 100 else brief(round(rate))) if rate else "-"
        )
        if not self.roomy:
            cells[0], cells[5], cells[6] = map(
                brief, (model.inferences, model.errors, model.mismatches)
            )
        *speeds, errors, mismatches = self.cells(cells)
        return Text.assemble(
            " ",
            (shortened(text(model.label).plain, self.name), "bold red" if failing else ""),
            (f" {model.state:<8}", STATE_STYLES.get(model.state, "bold red")),
            "".join(speeds),
            (errors, "bold red" if model.errors else ""),
            (mismatches, "bold red" if model.mismatches else ""),
            (" " + plots.sparkline([p.throughput_per_s for p in recent], self.spark), "blue"),
        )


def shortened(name: str, width: int) -> str:
    """Cut from the middle: long names tend to differ at their ends."""
    head, tail = name[: len(name) // 2], name[len(name) // 2 :]
    if cell_len(name) > width:
        while cell_len(head) + cell_len(tail) >= width:
            head, tail = (head[:-1], tail) if cell_len(head) > cell_len(tail) else (head, tail[1:])
        name = f"{head}…{tail}"
    return name + " " * (width - cell_len(name))


def finding_row(finding: Finding) -> Text:
    return Text.assemble((f" {show_clock(finding.time_s)} ", "dim"), finding_line(finding))


def finding_title(finding: Finding) -> Text:
    return Text.assemble(
        (f"{finding.severity.upper()} ", f"bold {STYLES[finding.severity]}"),
        text(f"{words.heading(finding)}, at {show_clock(finding.time_s)}", "bold"),
    )


def failing_rows(report: Report) -> set[tuple[str | None, str | None]]:
    return {(f.model, f.host) for f in report.findings if f.severity == "fail"}
