"""Runs in simulated time, through the code that a real one uses."""

from stress.schema.histogram import Histogram
from stress.schema.messages import Interval
from stress.schema.plan import ModelPlan, Plan
from stress.supervisor.events import RunEnded
from stress.supervisor.state import RunState
from stress.system.sensors import describe_machine


def simulated_run(names, **settings):
    models = tuple(
        name if isinstance(name, ModelPlan) else ModelPlan(name, "m.onnx") for name in names
    )
    return RunState(Plan(models, **settings), describe_machine(), "out")


def interval(model, seconds, ns, state="running", calls=1000, **more):
    times = Histogram({ns: calls}, calls, calls * ns, ns, ns)
    return Interval(model, 0, state, seconds, calls, calls, service=times, **more)


def final_report(state, t):
    state.apply(RunEnded(), t)
    return state.snapshot(t).report
