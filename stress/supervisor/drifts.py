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
    """Some of its calls, with their share of the thread's time."""
    if not (calls.count and interval.service):
        return replace(interval, service=None)
    share = calls.total_ns / interval.service.total_ns
    return replace(
        interval,
        service=calls,
        cpu_ns=int(interval.cpu_ns * share),
        waited_ns=interval.waited_ns and int(interval.waited_ns * share),
        turn_waits_ns=int(interval.turn_waits_ns * share),
    )
