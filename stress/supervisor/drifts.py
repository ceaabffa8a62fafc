"""Which of a model's calls are held to each other, to see whether it slows down."""

from functools import partial

from msgspec.structs import replace

from stress.schema.histogram import Histogram
from stress.schema.messages import Interval
from stress.schema.plan import ModelPlan, Plan
from stress.schema.report import ModelReport
from stress.supervisor.generation import later_tokens
from stress.verdict.drift import TAIL_CALLS, Drift, calls_per_window


def drifts_for(plan: Plan, wanted: ModelPlan, model: ModelReport) -> list[Drift]:
    """For the body of its calls, for their tail in longer windows, and for a decoder's prompts."""
    session, calls = model.session, calls_per_window(plan, model)
    has_pool = not session or session.intra_threads != 1
    drift = partial(Drift, plan, wanted, has_pool)
    drifts = [drift(calls), drift(max(calls, TAIL_CALLS), tail=True)]
    if session and session.decoded:
        drifts.append(drift(calls // len(session.decoded.token_ids), calls="prompt"))
    return drifts


def calls_for_drifts(interval: Interval) -> list[Interval]:
    if interval.first_tokens is None:
        return [interval, interval]
    tokens, prompts = later_tokens(interval.by_shape), interval.first_tokens
    later = only(interval, tokens, prompts)
    return [later, later, only(interval, prompts, tokens)]


def only(interval: Interval, calls: Histogram, others: Histogram) -> Interval:
    """Some of its calls, with their share of the CPU time. Any wait may have been theirs."""
    if not calls.count:
        return replace(interval, service=None)
    share = usual_ms(calls) / (usual_ms(calls) + usual_ms(others))
    return replace(interval, service=calls, cpu_ns=int(interval.cpu_ns * share))


def usual_ms(calls: Histogram) -> float:
    """What they would have taken together, had none of them waited."""
    return calls.count * calls.summary().p50
