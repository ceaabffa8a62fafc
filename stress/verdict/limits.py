"""How much a run proves, and what its figures mean."""

from collections.abc import Iterator, Sequence

from stress.schema.facts import platform_name
from stress.schema.plan import Plan
from stress.schema.report import Finding, ModelReport, Usage
from stress.schema.units import show_bytes
from stress.verdict.drift import FEWEST_WINDOWS, calls_per_window
from stress.verdict.leaks import FEWEST_CALLS, LEAK_S, held_by_episodes
from stress.verdict.standing import not_judged

HARNESS_SHARE = 0.2
GIL_BOUND_MS = 0.012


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


def empty_audit(model: ModelReport) -> Finding | None:
    if not model.audit or model.audit.against_plain:
        return None
    remedy = "Audit the .onnx file, or give a run a --reference."
    return not_judged(model.name, f"no node could be audited: {model.audit.why_none}", remedy)


def little_overlap(plan: Plan, models: Sequence[ModelReport], time_s: float) -> Finding | None:
    longest = max(model.seconds for model in models)
    early = [
        model.name for model in models if model.state == "done" and model.seconds < longest / 2
    ]
    takes_turns = plan.schedule == "ordered" or plan.script
    if takes_turns or plan.replay or not plan.count or not early or longest < 0.1:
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
    if not (then := plan.replay) or not model.versions:
        return
    if model.info and then.model_sha256 not in (None, model.info.sha256):
        yield Finding("weak-check", "warn", model.name, "this is not the model file that failed")
    now = platform_name(model.versions, model.device)
    if then.platform not in ("", now):
        message = f"it failed on {then.platform}, and this replay ran on {now}"
        advice = "That is right for testing a fix. To repeat the failure, give its --runtime."
        yield Finding("weak-check", "warn", model.name, message, next_step=advice)
    if model.state != "done" or plan.audit_s:
        return
    if (reached := max(worker.inferences for worker in model.workers)) < then.inference:
        reason = f"the replay ended at inference {reached:,}; the failure was at {then.inference:,}"
        count = (then.inference + 1) * len(model.workers)
        yield not_judged(model.name, reason, f"Give --count {count} or more.")
    for condition in then.lacking:
        reason, _, remedy = condition.partition(". ")
        yield not_judged(model.name, f"the replay lacked {reason}", remedy)


def harness_note(plan: Plan, models: Sequence[ModelReport], gil: bool) -> str | None:
    """Say so when the figures are bounded by this program and not by the model."""
    flat_out = [m for m in models if m.session and m.seconds and not m.pacing and not m.reloads]
    shared = gil and any(plan.threads_beside(model) > 1 for model in range(len(models)))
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
        if m.state == "done"
        and m.seconds >= 0.5
        and not m.disturbed
        and (plan.count is None or len(m.workers) == 1)
    }
    if slow := [f"{name} ({share:.0%})" for name, share in shares.items() if share > HARNESS_SHARE]:
        work, remedy = (
            "checking outputs",
            "A larger --batch makes that a smaller share.",
        )
        if not plan.checks_outputs:
            work, remedy = "drawing inputs", "--no-new-inputs reuses samples, and is faster."
        return f"Much of the time for {', '.join(slow)} went to {work}, outside the model. {remedy}"
    return None


def short_recheck(model: ModelReport) -> str | None:
    if not model.recheck_shortfall:
        return None
    extent = "rechecked only in part" if model.rechecked else "not rechecked"
    return f"{model.name} was {extent}: {model.recheck_shortfall}"


def unread_gpu_memory(models: Sequence[ModelReport], was_read: bool) -> str | None:
    if was_read or not any(model.device for model in models):
        return None
    return (
        "GPU memory could not be read, so a leak in it would not show. Only NVIDIA's driver gives "
        "it, and not on Windows or in a container that hides process ids."
    )


def is_crowded(usage: Usage, cpus: int) -> bool:
    """Whether other programs take a quarter of the CPUs, or half of one when none is to spare."""
    others = usage.other_cpu_percent
    return others >= 25 * cpus or (others >= 50 and others + usage.cpu_percent >= 85 * cpus)


def disturbance_note(models: Sequence[ModelReport]) -> str | None:
    if not (disturbed := [model for model in models if model.disturbed]):
        return None
    taken = max(model.other_cpu_percent for model in disturbed) / 100
    return (
        f"* Other programs took {taken:.1f} CPUs on average, so these latencies and throughputs "
        "are not the models' own."
    )


def length_advice(plan: Plan, models: Sequence[ModelReport]) -> list[str]:
    """What a longer run would add to a pass."""
    return list(filter(None, (too_short(models, plan), coarse(models, plan))))


def too_short(models: Sequence[ModelReport], plan: Plan) -> str | None:
    measured = [model for model in models if model.seconds and model.inferences]
    parts, needed_s = [], LEAK_S
    for kind, what in (("leak", "slow leaks"), ("slowdown", "slowdowns")):
        missed = [model for model in measured if kind not in model.trends_judged]
        for model in missed:
            for_windows = (FEWEST_WINDOWS + 2) * calls_per_window(plan, model)
            calls = FEWEST_CALLS if kind == "leak" else for_windows
            needed_s = max(needed_s, calls * model.seconds / model.inferences)
        names = ", ".join(model.name for model in missed[:8])
        parts += [what + f" in {names}" * (len(missed) < len(measured))] * bool(missed)
    if not parts:
        return None
    # Whatever else kept it from being judged, the advice must be more than what was run.
    needed_s = max(needed_s + 1, 1.5 * max(model.seconds for model in measured))
    return (
        f"The run was too short to rule out {' or '.join(parts)}. Give -d {needed_s:.0f}s or more."
    )


def coarse(models: Sequence[ModelReport], plan: Plan) -> str | None:
    """A run with few inferences clears only large leaks, and should say so."""
    judged = [model for model in models if "leak" in model.trends_judged and model.inferences]
    slowest = min(judged, key=lambda model: model.inferences, default=None)
    least = plan.leak_limit + sum(map(held_by_episodes, judged))
    if not slowest or (size := 2 * least / slowest.inferences) < 256:
        return None
    return (
        f"{slowest.name} made too few calls to show a leak of under {show_bytes(size)} per call. "
        f"With -d {10 * slowest.seconds:.0f}s, one of {show_bytes(size / 10)} would show."
    )
