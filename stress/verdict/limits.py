"""Judge a model's figures: the user's requirements, its rate, and how much its check proves."""

import operator
from collections.abc import Iterator, Sequence

from stress.schema.plan import ModelPlan, Plan, Requirement
from stress.schema.report import Finding, ModelReport, RequirementResult
from stress.schema.units import counted, figure, show_bytes, show_ms

RELATIONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
UNSERVED_SHARE = 0.05
HICCUP_S = 0.1
HARNESS_SHARE = 0.2
GIL_BOUND_MS = 0.012


def judge_requirement(requirement: Requirement, model: ModelReport) -> RequirementResult:
    if not model.seconds:
        return RequirementResult(model.name, requirement.text, None, "not measured", False)
    observed: float
    if requirement.metric == "throughput":
        observed = model.throughput_per_s
        shown = f"{figure(observed)}/s"
    elif requirement.metric == "memory":
        observed = model.peak_memory_bytes
        shown = show_bytes(observed)
    else:
        observed = getattr(model.latency_ms, requirement.metric)
        shown = show_ms(observed)
    met = RELATIONS[requirement.relation](observed, requirement.limit)
    if not met and 0 < (gap := abs(observed - requirement.limit)) < requirement.limit / 100:
        shown += f" ({gap / requirement.limit:.3%} off)"  # rounding would hide it
    return RequirementResult(model.name, requirement.text, observed, shown, met)


def unmet(result: RequirementResult, time_s: float) -> Finding:
    message = f"required {result.requirement}, observed {result.shown}"
    return Finding("threshold", "fail", result.model, message, time_s=time_s)


def rate_not_held(plan: ModelPlan, model: ModelReport, time_s: float) -> Finding | None:
    pacing = model.pacing
    if not pacing or not pacing.rate_per_s:
        return None
    # The run may end just after a burst falls due, or in a hiccup that it would have ridden out.
    slack = max(((plan.burst or 1) + 2) * plan.workers, pacing.rate_per_s * HICCUP_S)
    unserved = pacing.dropped + max(0, pacing.backlog - slack)
    clearly = unserved > UNSERVED_SHARE * (model.inferences + unserved)
    if not clearly and not pacing.dropped:
        return None
    return Finding(
        "threshold",
        "fail" if clearly else "warn",
        model.name,
        f"the rate of {figure(pacing.rate_per_s)}/s was not held: {figure(model.throughput_per_s)}"
        f"/s achieved, {counted(pacing.dropped, 'request')} dropped, "
        f"{pacing.backlog:,} left waiting",
        next_step=f"One call takes {show_ms(pacing.service_ms.mean)}. Lower --rate, add --workers, "
        "or raise --queue-size to ride out stalls.",
        time_s=time_s,
    )


def weak_baseline(model: ModelReport) -> Finding | None:
    if not model.session or not (found := model.session.weaknesses):
        return None
    return Finding(
        "weak-check",
        "warn",
        model.name,
        f"its check proves little: {'; '.join(weakness for weakness, _ in found)}",
        next_step=" ".join(dict.fromkeys(remedy for _, remedy in found)),
    )


def little_overlap(plan: Plan, models: Sequence[ModelReport], time_s: float) -> Finding | None:
    longest = max(model.seconds for model in models)
    early = [
        model.name for model in models if model.state == "done" and model.seconds < longest / 2
    ]
    if plan.schedule == "ordered" or plan.script or not plan.count or not early or longest < 0.1:
        return None
    return Finding(
        "weak-check",
        "warn",
        None,
        f"the models hardly overlapped: --count ended {', '.join(early)} in under half the run",
        next_step="Use --duration to keep them all running together.",
        time_s=time_s,
    )


def weak_replay(plan: Plan, model: ModelReport) -> Iterator[Finding]:
    if not (then := plan.replay) or model.state != "done":
        return
    if model.info and then.model_sha256 not in (None, model.info.sha256):
        yield Finding("weak-check", "warn", model.name, "this is not the model file that failed")
    if (reached := max(worker.inferences for worker in model.workers)) < then.inference:
        message = (
            f"the replay ended at inference {reached:,}; the failure was at {then.inference:,}"
        )
        yield Finding("weak-check", "warn", model.name, message, next_step="Give a larger --count.")


def harness_note(plan: Plan, models: Sequence[ModelReport], gil: bool) -> str | None:
    """Say so when the figures are bounded by this program and not by the model."""
    flat_out = [m for m in models if m.session and m.seconds and not m.pacing and not m.reloads]
    shared = gil and any(m.workers > 1 for m in plan.models)
    shared |= gil and plan.schedule == "concurrent" and len(plan.models) > 1 and not plan.isolate
    tiny = [m.name for m in flat_out if m.session and m.session.solo_ms < GIL_BOUND_MS]
    if shared and tiny:
        return (
            f"Calls to {', '.join(tiny)} are so short that Python's GIL limits the throughput and "
            "adds to the latency. Use --isolate, a larger --batch, or free-threaded Python."
        )
    if plan.schedule == "interleave":
        return None
    shares = {
        m.name: 1 - m.latency_ms.mean * m.throughput_per_s / 1000 / len(m.workers)
        for m in flat_out
        if m.state == "done" and m.seconds >= 0.5 and (plan.count is None or len(m.workers) == 1)
    }
    if slow := [f"{name} ({share:.0%})" for name, share in shares.items() if share > HARNESS_SHARE]:
        work, remedy = (
            "checking outputs",
            "A larger --batch or more --workers loads the model more.",
        )
        if not plan.checks_outputs:
            work, remedy = "drawing inputs", "--compare 1 reuses samples, and is faster."
        return f"The harness, mostly {work}, took much of the time for {', '.join(slow)}. {remedy}"
    return None
