"""Which of a model's calls are held to each other, to see whether it slows down."""

from msgspec.structs import replace

from stress.schema.histogram import Histogram
from stress.schema.messages import Interval
from stress.schema.plan import ModelPlan, Plan
from stress.schema.report import ModelReport
from stress.supervisor.generation import later_tokens
from stress.verdict.drift import TAIL_CALLS, Drift

UNEVEN_CALLS = 32
EPISODES_PER_WINDOW = 2  # a step takes longer as its cache grows, which is no slowdown
WITH_PROMPTS = 3


def drifts_for(plan: Plan, wanted: ModelPlan, model: ModelReport) -> list[Drift]:
    """For the body of its calls, for their tail in longer windows, and for a decoder's prompts."""
    session, samples = model.session, model.samples
    has_pool, calls = not session or session.intra_threads != 1, 1
    if session and session.uneven and samples:
        calls = max(UNEVEN_CALLS, 2 * samples.count)  # or a window might hold only the cheap ones
    if model.info and (wiring := model.info.wiring) and (wiring.decodes or calls > 1):
        has_sizes = samples and len({f.shape for r in samples.recipes for f in r[:1]}) > 1
        episodes = max(UNEVEN_CALLS, calls) if has_sizes else EPISODES_PER_WINDOW
        calls = episodes * wiring.steps
    drifts = [Drift(plan, wanted, has_pool, False, calls)]
    drifts.append(Drift(plan, wanted, has_pool, True, max(calls, TAIL_CALLS)))
    if session and session.decoded:
        drifts.append(Drift(plan, wanted, has_pool, False, episodes))
    return drifts


def calls_for_drifts(interval: Interval, drifts: int) -> list[Interval]:
    if drifts < WITH_PROMPTS:
        return [interval] * drifts
    later = only(interval, later_tokens(interval.by_shape))
    return [later, later, only(interval, interval.first_tokens or Histogram())]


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
