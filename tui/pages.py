"""The pages that open over the lists: a model, a finding, and help."""

from rich.console import Group, RenderableType

from stress.report import words
from stress.report.terminal import labelled, table, text
from stress.schema.facts import sample_name
from stress.schema.report import Finding, ModelReport, Report
from stress.schema.units import show_ms

HELP = (
    ("↑ ↓ j k", "select a model or a finding; also Page Up, Page Down, Home and End"),
    ("Tab", "switch between the models and the findings"),
    ("Enter", "open the selected model or finding"),
    ("Esc", "go back"),
    ("s", "sort by plan order, failures, p99, throughput or name"),
    ("w", "chart the last minute or the whole run"),
    ("p", "pause or resume the selected model"),
    ("a", "pause or resume all models"),
    ("q Ctrl-C", "stop and write the reports; again, to stop at once"),
    ("", ""),
    ("figures", "Per second is the last second's; p50, p99 and max are the whole run's."),
    ("pauses", "Paused time counts toward neither throughput, duration nor a hang."),
    ("causes", "A mismatch's cause is settled when the workers end, in the summary."),
)


def help_page() -> RenderableType:
    return labelled(HELP)


def model_page(report: Report, model: ModelReport) -> RenderableType:
    latency = model.latency_ms
    spread = ", ".join(
        f"{n} {show_ms(getattr(latency, n))}" for n in latency.__struct_fields__ if n != "mean"
    )
    spread += ", while other programs took much of the CPU" * model.disturbed
    counts = f"{model.inferences:,} inferences, {model.checked:,} checked, "
    counts += f"{model.errors:,} errors, {model.mismatches:,} mismatches"
    measured = [("counts", counts), ("latency", spread)] if model.inferences else []
    measured += [
        ("shape", f"{row[0]}: p50 {row[3]}, p99 {row[4]}") for row in words.shape_figures(model)
    ]
    own = (r for r in report.requirements if (r.model, r.host) == (model.name, model.host))
    required = [("required", f"{r.requirement} {r.state} ({r.shown})") for r in own]
    return labelled([*required, *words.details(report, model), *measured])


def finding_page(report: Report, finding: Finding) -> RenderableType:
    lines = [("what", finding.message), *words.explanation(report, finding)]
    parts: list[RenderableType] = [labelled(lines)]
    if failure := finding.failure:
        sample = [] if failure.sample is None else [sample_name(failure.sample)]
        where = {
            "time": failure.time,
            "worker": failure.worker,
            "CPU": failure.cpu,
        }
        parts[0] = labelled(
            [
                *lines,
                (
                    "where",
                    ", ".join([*(f"{k} {v}" for k, v in where.items() if v is not None), *sample]),
                ),
            ]
        )
        for difference in failure.differences[:8]:
            rows = [
                [str(list(e.index)), e.expected, text(e.actual, "bold red"), e.differing_bits]
                for e in difference.elements
            ]
            columns = (f"index in {difference.output}", "expected", "actual", "differing bits")
            parts += ["", table(columns, rows)] if rows else []  # type: ignore[arg-type]
    return Group(*parts)
