"""The summary that ends every run, and the progress line of a headless one."""

import time
from collections.abc import Iterator

from msgspec.structs import replace
from rich.console import RenderableType
from rich.text import Text

from stress.report import answers, words
from stress.report.episodes import token_speed
from stress.report.terminal import STYLES, labelled, table, text
from stress.schema.report import Finding, ModelReport, Report, RequirementResult, Snapshot, label_of
from stress.schema.units import counted, figure, show_bytes, show_clock, show_ms
from stress.verdict.outcome import STILL_GOING
from stress.verdict.requirements import DISTURBED

MOST_ROWS = 64
MOST_FINDINGS = 30
MODELS_IN_A_LINE = 8


def summary(report: Report) -> Iterator[RenderableType]:
    facts = [("versions", words.versions(report.environment))]
    facts += [("machine", words.machine(report.environment))] * (not report.hosts)
    run = f"seed {report.seed}, {report.plan.schedule}, {show_clock(report.seconds)}"
    facts += [("run", run + (f", {counted(len(report.hosts), 'host')}" if report.hosts else ""))]
    yield labelled(facts)
    described = {model.name: model for model in reversed(report.models) if model.samples}
    for wanted in report.plan.models[:MOST_ROWS]:
        if model := described.get(wanted.name):
            yield text(f"\n{model.name}", "bold")
            yield labelled(words.details(report, model), indent=2)
    if not report.plan.audit_s:
        yield from figures_and_limits(report)
    for found in answers.tables(report):
        yield from titled(found)
    yield from verdict(replace(report, notes=tuple(n for n in report.notes if n[0] != "*")))


def titled(found: answers.Table) -> Iterator[RenderableType]:
    yield text(f"\n{found.title}", "bold")
    yield table(found.columns, found.rows, found.left)
    yield from (f"{label}: {line}" for label, line in found.lines)


def figures_and_limits(report: Report) -> Iterator[RenderableType]:
    yield ""
    rows = report.models if not report.hosts or len(report.models) <= MOST_ROWS else ()
    yield table(
        ("model", *words.COLUMNS), (r for m in (*rows, *report.combined) for r in model_rows(m))
    )
    yield from (text(note, "yellow") for note in report.notes if note.startswith("*"))
    if not report.hosts:
        yield text(f"\nmemory: {words.memory(report.memory)}")
    if report.requirements:
        yield ""
        yield requirements(report)
    if report.plan.save_samples and report.verdict == "fail":
        yield text("\nThe saved samples come from a run that failed: do not trust them.", "yellow")


def verdict(report: Report) -> Iterator[RenderableType]:
    """The findings, the notes and the verdict line."""
    for finding in report.findings[:MOST_FINDINGS]:
        yield from finding_lines(report, finding)
    yield ""
    if more := report.findings[MOST_FINDINGS:]:
        yield f"The reports have {counted(len(more), 'more finding')}."
    for note in report.notes:
        yield text(f"note: {note}", "dim")
    if report.folder:
        yield f"reports: {report.folder}"
    yield verdict_line(report)


def verdict_line(report: Report) -> Text:
    name = "RUNNING" if report.reason.startswith(STILL_GOING) else report.verdict.upper()
    word = text(name, f"bold {STYLES[report.verdict]}")
    return Text.assemble(word, ": ", text(report.reason))


def without_advice(report: Report) -> Report:
    """For the other tools' short output: a pass keeps only the note about its figures."""
    notes = tuple(note for note in report.notes if note.startswith("*") or report.verdict != "pass")
    return replace(report, notes=notes)


def plain_verdict(report: Report) -> str:
    """The same as plain text, with the verdict line first."""
    *lines, last = (str(part) for part in verdict(report))
    return "\n".join([last, *lines])


def model_rows(model: ModelReport) -> Iterator[list[str | Text]]:
    *speeds, errors, mismatches = words.figures(model)
    name = model.label if model.state == "done" else f"{model.label} ({model.state})"
    counts = [text(count, "" if count == "0" else "bold red") for count in (errors, mismatches)]
    yield [name, *speeds, *counts]
    for label, *cells in words.shape_figures(model):
        yield [f"  {label}", *cells]
    for number, worker in enumerate(model.workers if len(model.workers) > 1 else ()):
        times = words.latencies(worker.latency_ms, model.disturbed)
        cells = [f"  worker {number}", f"{worker.inferences:,}", figure(worker.throughput_per_s)]
        yield [text(cell, "dim") for cell in (*cells, *times, "", "")]


def requirements(report: Report) -> RenderableType:
    rows = [
        [
            label_of(result.model, result.host),
            result.requirement,
            result.shown,
            text(result.state, requirement_style(result)),
        ]
        for result in sorted(report.requirements, key=lambda result: result.met)[:MOST_ROWS]
    ]
    return table(("model", "required", "observed", ""), rows, left=3)  # type: ignore[arg-type]


def requirement_style(result: RequirementResult) -> str:
    if result.met:
        return "green"
    return "bold red" if result.judged and result.settled else "yellow"


def finding_line(finding: Finding) -> Text:
    label = text(finding.severity.upper(), f"bold {STYLES[finding.severity]}")
    return Text.assemble(
        label, " ", text(words.heading(finding), "bold"), ": ", text(finding.message)
    )


def finding_lines(report: Report, finding: Finding) -> Iterator[RenderableType]:
    yield ""
    yield finding_line(finding)
    for label, content in words.explanation(report, finding):
        shown = content.replace("\n", "\n" + " " * 11)
        line = Text.assemble(text(f"  {label:<9}", "dim"), text(shown))
        yield line.plain if label == "replay" else line


def activity(snapshot: Snapshot) -> str:
    """Beside a progress bar."""
    if not snapshot.report.plan.audit_s:
        return snapshot.activity
    inputs = sum(model.audit.inputs for model in snapshot.report.models if model.audit)
    found = counted(len(snapshot.report.findings), "finding")
    return f"{snapshot.activity}: {counted(inputs, 'input')}, {found}"


def local_time() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S%z")


def step_line(snapshot: Snapshot) -> str:
    return f"{local_time()} {snapshot.progress or 0:.0%} {activity(snapshot)}"


def progress_line(snapshot: Snapshot) -> str:
    report = snapshot.report
    if report.plan.audit_s:
        return step_line(snapshot)
    parts = [f"{local_time()} {show_clock(report.seconds)}"]
    parts[0] += f" {words.verdict_so_far(snapshot)}"
    if snapshot.progress is not None:
        parts[0] += f" {snapshot.progress:.0%}"
    if snapshot.activity != "running":
        parts.append(snapshot.activity)
    measured = [model for model in report.combined or report.models if model.inferences]
    if len(measured) <= MODELS_IN_A_LINE:
        parts += (
            f"{m.name} {figure(m.throughput_per_s)}/s p99 {show_ms(m.latency_ms.p99)}"
            + (f" ({token_speed(m.generation)})" if m.generation else "")
            for m in measured
        )
    worst_first = sorted(report.requirements, key=lambda result: (result.met, not result.judged))
    required = map(words.requirement, worst_first[:MODELS_IN_A_LINE])
    parts += (line.replace(f" {DISTURBED}", "") for line in required)
    parts += ["other programs are busy"] * any(model.disturbed for model in measured)
    totals = {
        "inference": sum(model.inferences for model in report.models),
        "different input": sum(model.distinct_inputs for model in report.combined or report.models),
        "error": sum(model.errors for model in report.models),
        "mismatch": sum(model.mismatches for model in report.models),
    }
    parts.append(", ".join(counted(count, noun) for noun, count in totals.items()))
    if snapshot.usage:
        parts.append(show_bytes(snapshot.usage.memory_bytes))
    return " | ".join(parts)
