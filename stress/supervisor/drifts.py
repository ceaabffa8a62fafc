"""Which of a model's calls are held to each other, to see whether it slows down."""

from msgspec.structs import replace

from stress.schema.histogram import Histogram
from stress.schema.messages import Interval
from stress.schema.plan import ModelPlan, Plan
from stress.schema.report import ModelReport
from stress.supervisor.generation import later_tokens
from stress.verdict.drift import TAIL_CALLS, Drift, calls_per_window


def drifts_for(plan: Plan, wanted: ModelPlan, model: ModelReport) -> list[Drift]:
    """For the body of its calls, for their tail in longer windows, and for a decoder's prompts."""
    session, calls = model.session, calls_per_window(model)
    has_pool = not session or session.intra_threads != 1
    drifts = [Drift(plan, wanted, has_pool, False, calls)]
    drifts.append(Drift(plan, wanted, has_pool, True, max(calls, TAIL_CALLS)))
    if session and session.decoded:
        drifts.append(Drift(plan, wanted, has_pool, False, calls // len(session.decoded.token_ids)))
    return drifts


def calls_for_drifts(interval: Interval) -> list[Interval]:
    if interval.first_tokens is None:
        return [interval, interval]
    later = only(interval, later_tokens(interval.by_shape))
    return [later, later, only(interval, interval.first_tokens)]


def only(interval: Interval, calls: Histogram) -> Interval:
    """Some of its calls, with their share of the CPU time. Any wait may have been theirs."""
    if not (calls.count and interval.service):
        return replace(interval, service=None)
    share = usual_ms(calls) / sum(map(usual_ms, interval.by_shape.values()))
    return replace(interval, service=calls, cpu_ns=int(interval.cpu_ns * min(1.0, share)))


def usual_ms(calls: Histogram) -> float:
    """What they would have taken together, had none of them waited."""
    return calls.count * calls.quantiles_ms(0.5)[0]
