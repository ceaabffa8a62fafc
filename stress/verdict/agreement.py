"""Judge how far a second model's outputs agree with a first one's."""

from collections.abc import Sequence

from msgspec.structs import replace

from stress.schema.answers import Agreement
from stress.schema.plan import AGREEMENTS, Requirement
from stress.schema.report import Finding, Report, RequirementResult
from stress.verdict.outcome import Ending, Heading, make_report
from stress.verdict.requirements import RELATIONS, requirement_finding
from stress.verdict.standing import not_judged


def show_share(metric: str, value: float) -> str:
    return f"{value:.6f}" if metric == "cosine" else f"{value:.1%}"


def worst(agreement: Sequence[Agreement], metric: str) -> tuple[float, str] | None:
    """Over the outputs for which it means something, with that output's name."""
    each = ((getattr(output, metric), output.output) for output in agreement)
    return min((pair for pair in each if pair[0] is not None), default=None)


def has_one_answer(agreement: Sequence[Agreement]) -> bool:
    return all(output.has_one_answer for output in agreement if output.top1 is not None)


def with_agreement(
    report: Report,
    agreement: Sequence[Agreement],
    lacking: Sequence[str],
    required: Sequence[Requirement],
    are_generated: bool,
) -> Report:
    """`lacking` names the first model's outputs that the second has no match for."""
    model, findings, results = report.models[1].name, list(report.findings), []
    if lacking:
        reason = f"it has no output to compare with {', '.join(lacking[:8])}"
        findings.append(not_judged(model, reason, "Export both with the same outputs."))
    for each in required:
        result, finding = judged(model, each, agreement, report.seconds)
        if result.met and are_generated and each.metric != "cosine" and has_one_answer(agreement):
            result = replace(result, met=False, judged=False)
            reason = (
                f"{each.text} was not judged, since {report.models[0].name} chose one class for "
                "all generated inputs, and a model that always chose it would pass"
            )
            finding = not_judged(model, reason, "Give real inputs with --input.")
        results.append(result)
        findings += filter(None, [finding])
    heading = Heading(report.plan, report.environment, report.folder, report.started)
    again = make_report(heading, report.seconds, report.models, findings, Ending(over=True))
    figures = [
        f"{m} {show_share(m, found[0])}" for m in AGREEMENTS if (found := worst(agreement, m))
    ]
    summary = (
        f"{', '.join(figures)} at the worst output" if len(agreement) > 1 else ", ".join(figures)
    )
    summary += "" if required else ", of which nothing was required"
    return replace(
        report,
        verdict=again.verdict,
        exit_code=again.exit_code,
        reason=f"{summary}; {again.reason}" if again.verdict == "pass" else again.reason,
        findings=again.findings,
        requirements=(*report.requirements, *results),
        agreement=tuple(agreement),
        notes=tuple(note for note in report.notes if note.startswith("*")),  # it is no soak
    )


def judged(
    model: str, required: Requirement, agreement: Sequence[Agreement], time_s: float
) -> tuple[RequirementResult, Finding | None]:
    if not (found := worst(agreement, required.metric)):
        result = RequirementResult(
            model, required.text, None, "no such figure", False, judged=False
        )
        reason = f"{required.text} was not judged, since it means nothing for any output"
        return result, not_judged(model, reason, "Require a figure that the table has.")
    value, output = found
    met = RELATIONS[required.relation](value, required.limit)
    shown = f"{show_share(required.metric, value)} in {output!r}"
    result = RequirementResult(model, required.text, value, shown, met)
    return result, requirement_finding(required, result, time_s)
