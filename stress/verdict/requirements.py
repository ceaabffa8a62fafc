"""The user's requirements and rates, judged alike during a run and at its end."""

import math
import operator

from msgspec.structs import replace

from stress.schema.plan import FEWEST_CALLS_FOR, Plan, Requirement
from stress.schema.report import Finding, ModelReport, RequirementResult
from stress.schema.units import counted, figure, show_bytes, show_ms
from stress.verdict.standing import not_judged, provisional

RELATIONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
UNSERVED_SHARE = 0.05
SHARE_ALLOWED = {"max": 0.0} | {name: 1 / calls for name, calls in FEWEST_CALLS_FOR.items()}
SETTLING_S = 2.0  # until then, a model's fastest call says little about how fast it can be
DISTURBED = "while other programs took much of the CPU"


def judge_requirement(
    required: Requirement, model: ModelReport, plan: Plan, ended: bool
) -> RequirementResult:
    if required.is_about_tokens:
        return judge_tokens(required, model, ended)
    observed, shown = observe(required.metric, model)
    result = RequirementResult(model.name, required.text, observed, shown, False, settled=ended)
    if observed is None:
        return replace(result, judged=False)
    met = RELATIONS[required.relation](observed, required.limit)
    if not met and 0 < (gap := abs(observed - required.limit)) < required.limit / 100:
        shown += f" ({gap / required.limit:.3%} off)"  # rounding would hide it
    if met and (unserved := unserved_beyond(required, model, plan)):
        met, shown = False, f"{shown}, but {counted(unserved, 'request')} got no answer in time"
    if model.disturbed and required.metric != "memory":
        shown += f" {DISTURBED}"
    fewest = FEWEST_CALLS_FOR.get(required.metric, 0)
    if model.inferences < fewest and RELATIONS[required.relation](
        model.latency_ms.min, required.limit
    ):
        return replace(result, shown=f"only {model.inferences} of {fewest} calls", judged=False)
    hopeless = not met and not RELATIONS[required.relation](
        best_case(required, model, plan), required.limit
    )
    return replace(result, shown=shown, met=met, settled=ended or hopeless)


def unserved_beyond(required: Requirement, model: ModelReport, plan: Plan) -> int:
    """The requests that have no latency, if the limit is missed once they count as too slow."""
    pacing, share = model.pacing, SHARE_ALLOWED.get(required.metric)
    if not (pacing and pacing.rate_per_s and model.histogram) or share is None:
        return 0
    wanted = next(each for each in plan.models if each.name == model.name)
    still_in_time = pacing.rate_per_s * required.limit / 1000 + wanted.workers * (wanted.burst or 1)
    waiting = min(pacing.backlog, plan.count - model.inferences) if plan.count else pacing.backlog
    unserved = pacing.dropped + max(0, waiting - math.ceil(still_in_time))
    slow = unserved + model.histogram.count_above(required.limit)
    return unserved if slow > share * (model.inferences + unserved) else 0


def judge_tokens(required: Requirement, model: ModelReport, ended: bool) -> RequirementResult:
    result = RequirementResult(
        model.name, required.text, None, "not measured", False, settled=ended
    )
    kind, _, figure_name = required.metric.partition("_")
    if not (done := model.generation):
        return replace(result, judged=False)
    count = done.prompts if kind == "ttft" else done.tokens - done.prompts
    observed, shown = done.tokens_per_s, f"{figure(done.tokens_per_s)} tokens/s"
    if figure_name:
        observed = getattr(done.ttft_ms if kind == "ttft" else done.itl_ms, figure_name)
        shown = f"{figure_name} {show_ms(observed)}"
    met = RELATIONS[required.relation](observed, required.limit)
    if count < (fewest := fewest_for(required)) and (met or not count):
        shown = f"only {count} of {counted(fewest, 'prompt' if kind == 'ttft' else 'later token')}"
        return replace(result, observed=observed, shown=shown, judged=False)
    shown += f" {DISTURBED}" * model.disturbed
    is_final = ended or (figure_name == "max" and not met)
    return replace(result, observed=observed, shown=shown, met=met, settled=is_final)


def fewest_for(required: Requirement) -> int:
    """A prompt can take seconds, so one is enough for the median of those."""
    name = required.metric.rpartition("_")[2]
    return 1 if required.metric == "ttft_p50" else FEWEST_CALLS_FOR.get(name, 1)


def observe(metric: str, model: ModelReport) -> tuple[float | None, str]:
    if metric == "memory" and model.peak_memory_bytes:
        return model.peak_memory_bytes, show_bytes(model.peak_memory_bytes)
    if metric == "memory" or not (model.seconds and model.inferences):
        return None, "not measured"
    if metric == "throughput":
        return model.throughput_per_s, f"{figure(model.throughput_per_s)}/s"
    return getattr(model.latency_ms, metric), show_ms(getattr(model.latency_ms, metric))


def best_case(required: Requirement, model: ModelReport, plan: Plan) -> float:
    """The figure at the end, if every call still to come is as fast as the fastest so far."""
    metric, latency, calls = required.metric, model.latency_ms, model.inferences
    if metric in ("memory", "max"):
        return model.peak_memory_bytes if metric == "memory" else latency.max
    if model.seconds < SETTLING_S:
        return math.inf if metric == "throughput" else 0.0
    per_second = most_per_second(model)
    if model.pacing and model.pacing.rate_per_s:
        per_second = min(per_second, 1.1 * model.pacing.rate_per_s)  # it may have to catch up
    to_come = min(
        (plan.count or 1e18) - calls,
        per_second * max(0.0, (plan.duration_s or 1e12) - model.seconds),
    )
    if metric == "throughput":
        return (calls + to_come) / (model.seconds + to_come / per_second)
    if metric == "mean":
        return (latency.mean * calls + latency.min * to_come) / (calls + to_come)
    slow = model.histogram.count_above(required.limit) if model.histogram else 0
    too_many = metric != "min" and slow > (calls + to_come) / FEWEST_CALLS_FOR[metric]
    return math.inf if too_many else latency.min


def most_per_second(model: ModelReport) -> float:
    return len(model.workers) * 1000 / max(model.service_ms.min, 1e-6)


def requirement_finding(
    required: Requirement, result: RequirementResult, time_s: float
) -> Finding | None:
    if result.judged and not result.met:
        message = f"required {result.requirement}, observed {result.shown}"
        finding = Finding("threshold", "fail", result.model, message, time_s=time_s)
        return finding if result.settled else provisional(finding)
    if not result.judged and result.settled and result.observed is not None:
        reason = f"{result.requirement} was not judged, with {result.shown}"
        remedy = f"Give --count {fewest_for(required)} or more, or require max instead."
        if required.is_about_tokens:
            remedy = (
                "Run for longer, with --new-tokens of 2 or more, or require the median instead."
            )
        return not_judged(result.model, reason, remedy)
    return None


def rate_finding(
    model: ModelReport, plan: Plan, cpus: int, ended: bool, time_s: float
) -> Finding | None:
    pacing = model.pacing
    if not pacing or not (rate := pacing.rate_per_s):
        return None
    # A queue that the model is too slow ever to clear is late, however patient its requests.
    is_overloaded = pacing.service_ms.mean * rate / 1000 > (1 + UNSERVED_SHARE) * len(model.workers)
    late = max(pacing.late, pacing.backlog if is_overloaded and ended else 0)
    if not (missed := pacing.dropped + late):
        return None
    requests = model.inferences + pacing.dropped + pacing.backlog
    message = (
        f"the rate of {figure(rate)}/s was not held: of {counted(requests, 'request')}, "
        f"{late:,} waited too long and {pacing.dropped:,} were dropped"
    )
    if model.disturbed:
        message += f", {DISTURBED}"
    finding = Finding(
        "threshold",
        "fail" if missed > UNSERVED_SHARE * requests else "warn",
        model.name,
        message,
        evidence=f"{figure(model.throughput_per_s)}/s were served. One call takes "
        f"{show_ms(pacing.service_ms.mean)} on average, "
        f"and {show_ms(pacing.service_ms.max)} at worst.",
        next_step=rate_advice(model, rate, plan.threads_at_once >= cpus),
        time_s=time_s,
    )
    planned = min((plan.count or math.inf) + pacing.dropped, rate * (plan.duration_s or math.inf))
    too_slow = model.seconds >= SETTLING_S and most_per_second(model) < rate * (1 - UNSERVED_SHARE)
    hopeless = too_slow or missed > UNSERVED_SHARE * planned
    return finding if ended or hopeless or finding.severity == "warn" else provisional(finding)


def rate_advice(model: ModelReport, rate: float, machine_is_full: bool) -> str:
    if model.disturbed:
        return "Stop the other programs and run it again, or lower --rate."
    if model.service_ms.p50 * rate / 1000 < 0.8 * len(model.workers):
        return "Its usual call is fast enough, so look for what makes the slow ones stall."
    return (
        "Lower --rate: every CPU is in use."
        if machine_is_full
        else "Lower --rate, or add --workers."
    )
