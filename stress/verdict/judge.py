"""From all that was seen of a run on one machine to its report, while it runs and at its end."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from stress.schema.incidents import Incident
from stress.schema.report import Finding, ModelReport, Report, RequirementResult
from stress.verdict import limits
from stress.verdict.failures import FailedCalls, call_findings
from stress.verdict.incidents import finding_for
from stress.verdict.outcome import Ending, Heading, make_report
from stress.verdict.trends import coarse, too_short


class Observations(NamedTuple):
    heading: Heading
    t: float
    models: tuple[ModelReport, ...]
    failed_calls: Sequence[FailedCalls]  # for each model
    incidents: Sequence[tuple[Incident, float]]
    trends: Sequence[Finding]
    ending: Ending
    has_gil: bool


def judge(seen: Observations) -> Report:
    plan, models, ending, t = seen.heading.plan, seen.models, seen.ending, seen.t
    findings = [
        f for pair in zip(models, seen.failed_calls, strict=True) for f in call_findings(*pair)
    ]
    findings += itertools.starmap(finding_for, seen.incidents)
    findings += seen.trends
    findings += filter(None, map(limits.weak_baseline, models))
    requirements: list[RequirementResult] = []
    notes: list[str | None] = []
    if ending.over and not ending.refusal:
        for wanted, model in zip(plan.models, models, strict=True):
            requirements += (limits.judge_requirement(r, model) for r in wanted.requirements)
            findings += filter(None, [limits.rate_not_held(wanted, model, t)])
        findings += (
            limits.unmet(r, t) for r in requirements if r.observed is not None and not r.met
        )
        findings += filter(None, [limits.little_overlap(plan, models, t)])
        findings += limits.weak_replay(plan, models[0])
        notes.append(limits.harness_note(plan, models, seen.has_gil))
    report = make_report(seen.heading, t, models, findings, ending)
    if report.verdict == "pass" and not plan.replay:
        notes += too_short(models), coarse(models, plan)
    if ending.refusal and report.verdict == "fail":
        notes.append(f"The run could not go on: {ending.refusal}")
    return replace(report, requirements=tuple(requirements), notes=tuple(filter(None, notes)))
