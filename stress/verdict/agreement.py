"""Judge how far a second model's outputs agree with a first one's."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from stress.schema.answers import Agreement
from stress.schema.plan import AGREEMENTS, SHARES, Requirement
from stress.schema.report import Finding, Report, RequirementResult
from stress.verdict.limits import disturbance_note
from stress.verdict.outcome import Ending, Heading, make_report
from stress.verdict.requirements import RELATIONS, requirement_finding
from stress.verdict.standing import not_judged

SAME_SCALE = 1.25


def show_share(metric: str, value: float) -> str:
    return format(value, {"cosine": ".6f", "error": ".3g"}.get(metric, ".1%"))


def worst(agreement: Sequence[Agreement], metric: str) -> tuple[float, str] | None:
    """Over the outputs for which it means something, with that output's name."""
    each = ((getattr(output, metric), output.output) for output in agreement)
    pick = min if metric in SHARES else max
    return pick((pair for pair in each if pair[0] is not None), default=None)


def with_agreement(
    report: Report,
    agreement: Sequence[Agreement],
    lacking: Sequence[str],
    required: Sequence[Requirement],
    are_generated: bool,
) -> Report:
    """`lacking` names the first model's outputs that the second has no match for."""
    first, second = report.models
    outcomes = [judged(second.name, each, agreement, report.seconds) for each in required]
    doubts = [*blind_spots(agreement, {each.metric for each in required}, are_generated)]
    if unmatched := [*lacking, *(a.output for a in agreement if a.other_shapes == a.samples)]:
        reason = f"it has no output with the name, shape and keys of {', '.join(unmatched[:8])}"
        doubts = [(reason, "Export both with the same outputs.")]
    findings = [*report.findings, *(not_judged(second.name, *doubt) for doubt in doubts)]
    findings += (finding for _, finding in outcomes if finding)
    heading = Heading(report.plan, report.environment, report.folder, report.started)
    models = first, replace(second, distinct_inputs=0)  # they are the first one's
    again = make_report(heading, report.seconds, models, findings, Ending(over=True))
    shown = ((metric, worst(agreement, metric)) for metric in AGREEMENTS)
    summary = ", ".join(f"{m} {show_share(m, found[0])}" for m, found in shown if found)
    summary += " at the worst output" * (len(agreement) > 1)
    summary += "" if required else ", of which nothing was required"
    wiring, compared = first.info and first.info.wiring, {each.output for each in agreement}
    if wiring and not wiring.decodes and (state := [n for n in wiring.pairs if n not in compared]):
        summary += f"; the state {', '.join(state[:8])} was compared only through the other outputs"
    return replace(
        report,
        verdict=again.verdict,
        exit_code=again.exit_code,
        reason=f"{summary}; {again.reason}" if again.verdict == "pass" else again.reason,
        findings=again.findings,
        requirements=(*report.requirements, *(result for result, _ in outcomes)),
        agreement=tuple(agreement),
        notes=tuple(filter(None, [disturbance_note(report.models)])),  # the others are for a soak
    )


def blind_spots(
    agreement: Sequence[Agreement], metrics: set[str], are_generated: bool
) -> Iterator[tuple[str, str]]:
    """Ways in which a broken model could meet these requirements, each with its remedy."""
    for each in agreement if metrics else ():
        possible = [metric for metric in AGREEMENTS if getattr(each, metric) is not None]
        held = metrics.intersection(possible)
        if possible and not held:
            remedy = f"Require {' or '.join(possible)} too."
            yield f"no requirement covers {each.output!r}", remedy
        elif held & {"top1", "top5"} and each.has_one_answer and are_generated:
            reason = (
                f"{each.output!r} has one class for all generated inputs, so top-1 proves nothing"
            )
            yield reason, "Give real inputs with --input."
        elif "cosine" in held and "error" not in held and has_other_scale(each):
            reason = f"{each.output!r} is {each.scale:.3g} times as large, which cosine cannot see"
            yield reason, "Require a largest error too, as in 'error<0.1'."


def has_other_scale(found: Agreement) -> bool:
    return found.scale is not None and not 1 / SAME_SCALE < found.scale < SAME_SCALE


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
