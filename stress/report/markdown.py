"""summary.md: the verdict and the main figures, for a CI job's page."""

import re
from collections.abc import Iterator

from stress.report import answers, words
from stress.report.episodes import token_speed
from stress.schema.report import Report
from stress.schema.units import counted, printable, show_clock

MOST_ROWS, MOST_FINDINGS = 64, 30


def to_markdown(report: Report) -> bytes:
    parts = [f"## modelstress: {report.verdict.upper()}", escaped(report.reason)]
    for finding in report.findings[:MOST_FINDINGS]:
        heading = f"**{finding.severity.upper()} {escaped(words.heading(finding))}**"
        lines = (
            f"- {label}: {escaped(text)}"
            for label, text in words.explanation(report, finding)
            if label != "stack"
        )
        parts += f"{heading}: {escaped(finding.message)}", "\n".join(lines)
    if more := report.findings[MOST_FINDINGS:]:
        parts.append(f"report.html has {counted(len(more), 'more finding')}.")
    for table in (*answers.tables(report), *own_tables(report)):
        parts += f"### {escaped(table.title)}", as_table(table)
        for label, line in table.lines:  # a command is indented as code, so that it can be copied
            is_command = label == "soak"
            parts.append(
                f"    {printable(line)}" if is_command else f"{escaped(label)}: {escaped(line)}"
            )
    parts += map(escaped, report.notes)
    where = f"{words.versions(report.environment)}; {words.machine(report.environment)}"
    parts.append(escaped(f"Seed {report.seed}, {show_clock(report.seconds)}; {where}"))
    return ("\n\n".join(filter(None, parts)) + "\n").encode()


def own_tables(report: Report) -> Iterator[answers.Table]:
    models = (*report.combined, *report.models)[:MOST_ROWS]
    if report.plan.audit_s:
        rows = [[model.label, words.audit(model.audit)] for model in models if model.audit]
        yield answers.Table("What was audited", ("model", ""), rows, 2)
        return
    rows = [[model.label, model.state, *words.figures(model)] for model in models]
    speeds = [("tokens", f"{m.label}: {token_speed(m.generation)}") for m in models if m.generation]
    yield answers.Table("Models", ("model", "state", *words.COLUMNS), rows, 2, speeds)
    if rows := [
        [r.model, r.requirement, r.shown, r.state] for r in report.requirements[:MOST_ROWS]
    ]:
        yield answers.Table("Requirements", ("model", "required", "observed", ""), rows, 4)


def as_table(table: answers.Table) -> str:
    rule = ["---" if n < table.left else "--:" for n in range(len(table.columns))]
    head, *body = ([escaped(cell) for cell in row] for row in (table.columns, *table.rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *body))


def escaped(text: str) -> str:
    """On one line, and with nothing that could become markup, a link or a mention."""
    line = " ".join(printable(text).split())
    return re.sub(r"[\\`*_\[\]<>|#!~&$@]|:(?=//)|(?<=www)\.|^[-+]", r"\\\g<0>", line)
