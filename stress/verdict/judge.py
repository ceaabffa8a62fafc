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
from stress.verdict.requirements import judge_requirement, rate_finding, requirement_finding


class Observations(NamedTuple):
    heading: Heading
    t: float
    models: tuple[ModelReport, ...]
    failed_calls: Sequence[FailedCalls]  # for each model
    incidents: Sequence[tuple[Incident, float]]
    trends: Sequence[Finding]
    ending: Ending
    has_gil: bool
    read_gpu_memory: bool


def judge(seen: Observations) -> Report:
    plan, models, ending, t = seen.heading.plan, seen.models, seen.ending, seen.t
    findings = [
        f for pair in zip(models, seen.failed_calls, strict=True) for f in call_findings(*pair)
    ]
    findings += itertools.starmap(finding_for, seen.incidents)
    # Saving and explaining a failure takes memory, which is not worth a warning of its own.
    has_failed = any(finding.severity == "fail" for finding in findings)
    findings += (f for f in seen.trends if not has_failed or f.kind != "leak" or f.figures)
    findings += filter(None, map(limits.weak_baseline, models))
    cpus = seen.heading.environment.cpus
    requirements: list[RequirementResult] = []
    notes = [limits.disturbance_note(models)]
    for wanted, model in zip(plan.models, models, strict=True) if not ending.refusal else ():
        ended = ending.over or (model.state == "done" and not plan.script)
        # One that was given for all models is about those that decode.
        has_tokens = bool(model.info and model.info.wiring and model.info.wiring.decodes)
        for required in (r for r in wanted.requirements if has_tokens or not r.is_about_tokens):
            requirements.append(result := judge_requirement(required, model, plan, ended))
            findings += filter(None, [requirement_finding(required, result, t)])
        findings += filter(None, [rate_finding(model, plan, cpus, ended, t)])
    if ending.over and not ending.refusal:
        findings += filter(None, [limits.little_overlap(plan, models, t)])
        findings += limits.weak_replay(plan, models[0])
        findings += filter(None, (limits.empty_audit(model) for model in models if plan.audit_s))
        notes += map(limits.short_recheck, models)
        notes.append(limits.unread_gpu_memory(models, seen.read_gpu_memory))
        notes.append(limits.harness_note(plan, models, seen.has_gil))
    report = make_report(seen.heading, t, models, findings, ending)
    if report.verdict == "pass" and not (plan.replay or plan.audit_s):
        notes += limits.length_advice(plan, models)
    if ending.refusal and report.verdict == "fail":
        notes.append(f"The run could not go on: {ending.refusal}")
    return replace(report, requirements=tuple(requirements), notes=tuple(filter(None, notes)))
