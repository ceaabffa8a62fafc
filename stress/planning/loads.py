"""The plan for some number of streams, each of which is every model at its rate."""

import math

from msgspec.structs import replace

from stress.schema.errors import InputError
from stress.schema.plan import FEWEST_CALLS_FOR, MAX_WORKERS, ModelPlan, Plan
from stress.system.limits import cpu_budget

SEARCH_S = 60.0


def require_streams(plan: Plan) -> None:
    if unpaced := [model.name for model in plan.models if not model.rate]:
        raise InputError(f"{unpaced[0]}: a stream needs a rate. Give --rate, as in --rate 15.")
    if any("threshold" in model.allow for model in plan.models):
        raise InputError("with --allow threshold, no load would be too much. Drop it.")
    if not plan.checks_outputs or plan.schedule != "concurrent" or plan.save_samples:
        raise InputError(
            "capacity runs all models together and checks every output. Drop --compare 0, "
            "--schedule and --save-samples."
        )


def loaded(plan: Plan, streams: int, seconds: float, audits: bool) -> Plan:
    """It runs long enough for every percentile that is required."""
    models = tuple(model_at(model, streams, len(plan.models), audits) for model in plan.models)
    needed = (
        1.1 * FEWEST_CALLS_FOR.get(required.metric, 2) / (model.rate or 1)
        for model in models
        for required in model.requirements
    )
    seconds = max(seconds, *needed, *(2 / (model.rate or 1) for model in models))
    return replace(plan, models=models, count=None, duration_s=math.ceil(seconds * 10) / 10)


def model_at(model: ModelPlan, streams: int, models: int, audits: bool) -> ModelPlan:
    """Streams share a worker for each CPU. On a device a call mostly waits, so each has its own."""
    assert model.rate
    pool = MAX_WORKERS // models if model.on_device else len(model.pin) or cpu_budget()
    workers = model.workers if model.has_own_workers else min(streams, pool)
    # What a stream must deliver, all of them must deliver together.
    scaled = (
        replace(r, limit=r.limit * streams, text=f"{r.metric}{r.relation}{r.limit * streams:g}/s")
        if r.metric in ("throughput", "tokens")
        else r
        for r in model.requirements
    )
    return replace(
        model,
        rate=model.rate * streams,
        workers=workers,
        requirements=tuple(scaled),
        audit=model.audit and audits,
    )


def load_flags(plan: Plan) -> list[str]:
    """Those that turn one stream's command line into this load's."""
    words = []
    for model in plan.models:
        own = f"{model.name}:" * (len(plan.models) > 1)
        words += ["--rate", f"{own}{model.rate:.10g}", "--workers", f"{own}{model.workers}"]
        rates = (r for r in model.requirements if r.metric in ("throughput", "tokens"))
        words += (word for r in rates for word in ("--require", f"{own}{r.text}"))
    return words
