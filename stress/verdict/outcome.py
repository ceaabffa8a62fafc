"""The verdict. A pass has to be earned: every other path ends as something else."""

import math
import signal
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from stress.schema.audits import AuditInfo
from stress.schema.plan import ModelPlan, Plan
from stress.schema.report import (
    ENDED_STATES,
    SCHEMA,
    Environment,
    Finding,
    ModelReport,
    Report,
    Verdict,
)
from stress.schema.units import counted, show_clock
from stress.verdict.standing import as_the_user_weighs

STILL_GOING = "the run is still going"
APART = "Give each model a process of its own with --isolate."


class Ending(Struct, frozen=True):
    """How a run ended, as far as that is known."""

    over: bool = False
    cut_short: bool = False  # some of what was asked for was not done, or not seen to end
    signal: int | None = None
    refusal: str | None = None


class Outcome(NamedTuple):
    verdict: Verdict
    exit_code: int
    reason: str


class Heading(NamedTuple):
    """What a report says of a run from its start."""

    plan: Plan
    environment: Environment
    folder: str | None
    started: str


def make_report(
    heading: Heading,
    t: float,
    models: tuple[ModelReport, ...],
    findings: Iterable[Finding],
    ending: Ending,
) -> Report:
    """A report with its verdict, for one machine or a cluster. The caller adds what else it has."""
    weighed = (as_the_user_weighs(finding, heading.plan) for finding in findings)
    in_order = sorted(weighed, key=lambda finding: (finding.severity, finding.time_s))
    return Report(
        SCHEMA,
        *decide(heading.plan, models, in_order, ending),
        complete=ending.over,
        seed=heading.plan.seed,
        started=heading.started,
        seconds=round(t, 3),
        models=models,
        findings=tuple(in_order),
        environment=heading.environment,
        plan=heading.plan,
        folder=heading.folder,
        stopped_by=ending.signal,
    )


def decide(
    plan: Plan, models: Sequence[ModelReport], findings: Sequence[Finding], ending: Ending
) -> Outcome:
    if failing := [finding for finding in findings if finding.severity == "fail"]:
        return Outcome("fail", 1, kinds_of(failing))
    if ending.refusal:
        return Outcome("error", 2, ending.refusal)
    if not ending.over:
        return Outcome("interrupted", 137, "the run had not ended when this was written")
    # A plan that only chooses samples has no folder, and its verdict is only an exit code.
    measures = plan.measures
    idle = [m.label for m in models if not did_its_work(plan, m)]
    if ending.signal and (idle or ending.cut_short):
        name = signal.Signals(ending.signal).name
        return Outcome(
            "interrupted", 128 + ending.signal, f"stopped early by {name}; nothing failed"
        )
    if idle or ending.cut_short:
        return Outcome(
            "error", 2, f"nothing was measured for {', '.join(idle) or 'part of the plan'}"
        )
    if stopped := [model.label for model in models if measures and model.state == "stopped"]:
        return Outcome(
            "error", 2, f"an allowed failure ended {', '.join(stopped[:8])} early. {APART}"
        )
    if measures and not any(ran_to_the_end(plan, model, ending) for model in models):
        return Outcome("error", 2, "an allowed failure ended the run before any model had finished")
    if unjudged := next((finding for finding in findings if finding.unjudged), None):
        where = f"{unjudged.model}: " if unjudged.model else ""
        return Outcome("error", 2, f"{where}{unjudged.message}. {unjudged.next_step}")
    checked = what_was_audited(plan, models) if plan.audit_s else what_was_checked(plan, models)
    return Outcome("pass", 0, checked + what_was_let_through(findings))


def as_killed(checkpoint: Report) -> Report:
    """What stands of a run that wrote no last report. Its failures still do."""
    ending = f"the run was killed, or lost its machine, after {show_clock(checkpoint.seconds)}"
    reason = f"{checkpoint.reason}; {ending}" if checkpoint.verdict == "fail" else ending
    models = (
        m if m.state in ENDED_STATES else replace(m, state="stopped") for m in checkpoint.models
    )
    return replace(checkpoint, reason=reason, models=tuple(models))


def as_still_going(checkpoint: Report) -> Report:
    """For a person who looks at it, and asks for no verdict."""
    going = f"{STILL_GOING}, after {show_clock(checkpoint.seconds)}"
    if checkpoint.verdict == "fail":
        return replace(checkpoint, reason=f"{checkpoint.reason}; {going}")
    return replace(checkpoint, reason=f"{going}; nothing has failed so far", exit_code=0)


def did_its_work(plan: Plan, model: ModelReport) -> bool:
    if plan.audit_s:
        return model.state == "done" and bool(model.audit)
    return bool(model.inferences if plan.measures else model.samples)


def ran_to_the_end(plan: Plan, model: ModelReport, ending: Ending) -> bool:
    if model.state == "done" or (ending.signal and not plan.bounded):
        return True
    return model.inferences >= (plan.count or math.inf) or model.seconds >= (
        plan.duration_s or math.inf
    )


def kinds_of(findings: Iterable[Finding]) -> str:
    kinds = list(dict.fromkeys(f"{f.kind}{f' in {f.model}' if f.model else ''}" for f in findings))
    return ", ".join(kinds[:4]) + (", ..." if kinds[4:] else "")


def what_was_let_through(findings: Sequence[Finding]) -> str:
    text = f"; {counted(len(findings), 'warning')}" if findings else ""
    allowed = kinds_of(finding for finding in findings if finding.allowed)
    return text + (f"; allowed by --allow: {allowed}" if allowed else "")


def what_was_checked(plan: Plan, models: Sequence[ModelReport]) -> str:
    text = counted(sum(model.inferences for model in models), "inference")
    # A cluster's hosts draw the same inputs, so each model counts once.
    by_count = sorted(models, key=lambda model: model.distinct_inputs)
    if inputs := sum({model.name: model.distinct_inputs for model in by_count}.values()):
        text += f" on {counted(inputs, 'different input')}"
    excused = dict.fromkeys(
        f"{model.name}:{name}"
        for model in models
        if model.session
        for name in model.session.excused
    )
    if not plan.checks_outputs:
        text += "; output values were not checked (--compare 0), only errors and NaN"
    elif excused:
        text += (
            f", {sum(model.checked for model in models):,} checked; random outputs excused from "
        )
        text += f"value checks: {', '.join(excused)}"
    elif (checked := sum(model.checked for model in models)) < sum(m.inferences for m in models):
        text += f", {checked:,} of them checked"
    elif any(model.run_tolerance for model in plan.models):
        text += ", every output checked, within the tolerance given"
    else:
        text += ", every output checked bit for bit"
    if plan.checks_outputs and any(map(has_several_builds, plan.models, models)):
        text += "; on a device, one session's outputs were held to another's only within rounding"
    if noisy := dict.fromkeys(m.name for m in models if m.session and m.session.fixed_noise):
        text += f"; fixed noise stood in for the random operators of {', '.join(noisy)}"
    if plan.checks_outputs:
        text += audit_clause(plan, models) + recheck_clause(models)
    return text


def recheck_clause(models: Sequence[ModelReport]) -> str:
    with_new_inputs = (m for m in models if m.samples and m.distinct_inputs > m.samples.distinct)
    gaps = {
        "no recheck": [m.name for m in with_new_inputs if not m.rechecked],
        "only a partial recheck": [m.name for m in models if m.rechecked and m.recheck_shortfall],
    }
    listed = {gap: [*dict.fromkeys(names)][:8] for gap, names in gaps.items() if names}
    return "".join(f"; {gap} of {', '.join(names)}" for gap, names in listed.items())


def audit_clause(plan: Plan, models: Sequence[ModelReport]) -> str:
    audits = {model.name: model.audit or AuditInfo() for model in models}
    left_out = [name for name, audit in audits.items() if not audit.against_plain]
    if len(left_out) == len(audits):
        return "; answers not audited"
    inputs = counted(sum(audit.inputs for audit in audits.values()), "input")
    text = f"; answers to {inputs} audited{in_part(audits.values())}"
    text += f", but not those of {', '.join(left_out[:8])}" if left_out else ""
    return text + unaudited_caches(models)


def unaudited_caches(models: Sequence[ModelReport]) -> str:
    names = dict.fromkeys(m.name for m in models if m.audit and m.audit.cache.startswith("not "))
    return f"; the cache of {', '.join(names)} not audited" if names else ""


def in_part(audits: Iterable[AuditInfo]) -> str:
    done = [audit for audit in audits if audit.against_plain]
    covered, nodes = sum(audit.against_plain for audit in done), sum(audit.nodes for audit in done)
    return f" in {covered:,} of {nodes:,} nodes" if covered < nodes else ""


def what_was_audited(plan: Plan, models: Sequence[ModelReport]) -> str:
    audits = [model.audit for model in models if model.audit]
    inputs, hard = sum(audit.inputs for audit in audits), sum(audit.hard_inputs for audit in audits)
    text = f"no fault{in_part(audits)} on {counted(inputs, 'input')}"
    if plan.replay:
        return text
    text += f", {hard:,} of them hard"
    if without := [model.name for model in models if model.audit and not model.audit.hard_inputs]:
        text += f"; no hard input for {', '.join(without[:8])}, which may need a longer -d"
    return text + unaudited_caches(models)


def has_several_builds(wanted: ModelPlan, model: ModelReport) -> bool:
    several = wanted.reload_every or (model.session and model.session.sessions > 1)
    return wanted.on_device and bool(several)
