"""How many new inputs a worker takes at a time, and what share of its calls they get."""

import math

from stress.engine.model import Model
from stress.schema.units import MB
from stress.system.limits import cpu_budget
from stress.tensors.differences import size_of

ROUND_MS = 200
LARGEST_BATCH, BATCH_BYTES = 256, 16 * MB
CALLS_PER_NEW_INPUT = 5  # two of its own, and three of anchors
# Drawing holds the GIL, which stops every other worker whose calls are this short.
SHORT_CALL_MS, CALLS_PER_NEW_INPUT_IF_SHORT = 0.05, 12
SHORT_STEP_MS = 1.0  # a new episode's steps cannot be prepared, so each costs more


def calls_per_new_input(model: Model) -> int:
    shares_gil = model.context.plan.threads_beside(model.index) > 1
    is_bound = shares_gil and model.solo_ms < SHORT_CALL_MS
    is_bound |= bool(model.workload.stepper) and model.solo_ms < SHORT_STEP_MS
    return CALLS_PER_NEW_INPUT_IF_SHORT if is_bound and not model.plan.rate else CALLS_PER_NEW_INPUT


def batch_size(model: Model, quota: int) -> int:
    """How many new inputs a round takes: few enough to be checked soon, in little memory."""
    plan, own = model.context.plan, model.plan
    call_ms = model.solo_ms * max(1.0, plan.threads_at_once / cpu_budget())
    if own.rate:
        call_ms = max(call_ms, 1000 * own.workers / own.rate)
    calls = min(ROUND_MS / call_ms, quota, own.reload_every or math.inf)
    size = max(size_of(step.baseline) for step in model.workload.steps)
    if not (
        model.workload.bindable and model.workload.new_inputs and model.workload.new_inputs.slides
    ):
        size += 2 * max(size_of(step.inputs) for step in model.workload.steps)
    inputs = min(calls / calls_per_new_input(model), LARGEST_BATCH, BATCH_BYTES / (size + 1))
    length = len(model.workload.episodes[0].steps)
    return max(1, int(inputs / length)) * length
