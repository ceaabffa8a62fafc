"""Runs in simulated time, through the code that a real one uses."""

from msgspec.structs import replace

from stress.schema.histogram import Histogram
from stress.schema.messages import Interval
from stress.schema.plan import ModelPlan, Plan, Stage
from stress.supervisor.events import RunEnded, StageBegan
from stress.supervisor.state import RunState
from stress.system.sensors import describe_machine


def simulated_run(names, **settings):
    """A run whose workers have just started, on two CPUs."""
    models = tuple(m if isinstance(m, ModelPlan) else ModelPlan(m, "m.onnx") for m in names)
    state = RunState(Plan(models, **settings), replace(describe_machine(), cpus=2), "out")
    state.apply(StageBegan(Stage("run", tuple(range(len(models))))), 0)
    return state


def histogram(counts):
    """From nanoseconds to the number of calls that took that long."""
    counts = {int(ns): count for ns, count in counts.items() if count}
    total = sum(ns * count for ns, count in counts.items())
    return Histogram(counts, sum(counts.values()), total, min(counts), max(counts))


def interval(model, seconds, ns, state="running", calls=1000, waited=0.0, **more):
    """`waited` is the share of the calls' time for which their thread had no CPU."""
    times = histogram(ns if isinstance(ns, dict) else {ns: calls})
    clocks = {
        "cpu_ns": int(times.total_ns * (1 - waited)),
        "waited_ns": int(times.total_ns * waited),
    }
    return Interval(
        model, 0, state, seconds, times.count, times.count, service=times, **clocks | more
    )


def final_report(state, t):
    state.apply(RunEnded(), t)
    return state.snapshot(t).report


def ticks(seconds):
    """Every quarter second at the end, and fewer before that in a long run."""
    step = max(0.25, seconds / 600)
    early = [n * step for n in range(1, int(max(0, seconds - 30) / step) + 1)]
    start = early[-1] if early else 0
    return early + [start + n / 4 for n in range(1, int((seconds - start) * 4) + 1)]
