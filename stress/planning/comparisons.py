"""The plans that compare two models: one chooses the inputs, and one runs both on them."""

from pathlib import Path

from msgspec.structs import replace

from stress.planning.saved import with_saved_samples
from stress.schema.errors import InputError
from stress.schema.facts import TensorSpec
from stress.schema.plan import Plan, Stage, one_by_one
from stress.schema.report import Report
from stress.schema.units import show_shape

ROUNDS = 5
BOTH = (0, 1)
OF_INPUTS = ("inputs", "shapes", "dims", "ranges", "constants", "batch", "samples", "prompts")


def require_two(plan: Plan) -> None:
    if len(plan.models) != len(BOTH):
        raise InputError(
            f"compare takes two models, and these are {len(plan.models)}. Name two files."
        )
    first, second = plan.models
    if any(getattr(second, key) not in (getattr(first, key), None, (), {}) for key in OF_INPUTS):
        raise InputError(
            f"both run on the inputs of {first.name}. Drop '{second.name}:' from the options for "
            "inputs, shapes and values."
        )
    if not plan.checks_outputs:
        raise InputError("compare needs the outputs, which --compare 0 leaves out. Drop it.")
    if plan.save_samples or plan.schedule == "interleave" or plan.shmsize:
        raise InputError(
            "compare runs each model in a process of its own, and keeps their outputs in its "
            "folder. Drop --save-samples, --shmsize and --schedule."
        )


def choosing_plan(plan: Plan, samples: Path) -> Plan:
    """The second model is only described, on whatever inputs it takes."""
    first, second = (replace(model, twin=False) for model in plan.models)
    models = replace(first, many_samples=True), replace(second, inputs=(), references=())
    return replace(plan, models=models, save_samples=str(samples)).choosing_only()


def require_same_inputs(chosen: Report) -> None:
    one, other = (model.info.sample_inputs if model.info else () for model in chosen.models)
    by_name = {spec.name: spec for spec in other}
    if len(one) != len(other) or not all(
        s.name in by_name and agree(s, by_name[s.name]) for s in one
    ):
        sides = (
            f"{m.name} takes {signature(specs)}"
            for m, specs in zip(chosen.models, (one, other), strict=True)
        )
        raise InputError(
            f"their inputs do not match: {', but '.join(sides)}. Export both with the same inputs, "
            "or give --quantize auto for a second model that takes quantized ones."
        )
    for spec in one:
        mine, theirs = (s.scaling or s.own_scaling for s in (spec, by_name[spec.name]))
        if mine and mine != theirs and "int" in spec.dtype:  # the second would get these integers
            raise InputError(
                f"{chosen.models[0].name} takes {spec.name!r} quantized, and the other model in "
                "another scale or not at all. Name the float model first, with --quantize auto."
            )


def fitted_to_second(plan: Plan, chosen: Report) -> Plan | None:
    """A plan for the sizes that the second model has fixed, if the first was given others."""
    (first, second), (seen, other) = plan.models, chosen.models
    assert seen.samples and other.info
    fixed, shapes = {spec.name: spec.shape or () for spec in other.info.sample_inputs}, {}
    for fill in (fill for recipe in seen.samples.recipes for fill in recipe):
        if len(wanted := fixed[fill.name]) == len(fill.shape):
            sizes = zip(wanted, fill.shape, strict=True)
            if (shape := tuple(n if isinstance(n, int) else own for n, own in sizes)) != fill.shape:
                shapes[fill.name] = (shape,)
    if not shapes:
        return None
    if first.inputs or first.prompts or first.shapes or first.dims or first.batch:
        takes = signature(other.info.sample_inputs)
        raise InputError(f"{second.name} takes only {takes}. Give inputs of that shape.")
    return replace(plan, models=(replace(first, shapes=shapes), second))


def agree(one: TensorSpec, other: TensorSpec) -> bool:
    are_floats = all("float" in spec.dtype or spec.scaling for spec in (one, other))
    if one.containers != other.containers or not (one.dtype == other.dtype or are_floats):
        return False
    if one.shape is None or other.shape is None:
        return True
    sizes = zip(one.shape, other.shape, strict=False)
    return len(one.shape) == len(other.shape) and all(
        a == b for a, b in sizes if isinstance(a, int) and isinstance(b, int)
    )


def signature(specs: tuple[TensorSpec, ...]) -> str:
    return " and ".join(f"{s.name} {s.dtype} {show_shape(s.shape)}" for s in specs[:8]) or "nothing"


def plan_in_turns(plan: Plan, chosen: Report, samples: Path) -> Plan:
    """Each has a process, so that its memory is its own. Turns let the machine's noise cancel."""
    first, seen = plan.models[0], chosen.models[0]
    assert seen.samples and seen.info
    inputs, models = str(samples / first.folder_name / "inputs"), []
    for model in plan.models:
        saved = with_saved_samples(model, seen.samples, seen.info.wiring, inputs)
        models.append(
            replace(
                saved,
                requirements=tuple(r for r in model.requirements if not r.is_about_agreement),
                compared_with=None if model is first else first.path,
            )
        )
    script = one_by_one(("choose", "load", "start"), BOTH)
    script += one_by_one(("audit",), tuple(n for n in BOTH if plan.models[n].audit))
    script += tuple(Stage("run", (model,)) for _ in range(ROUNDS) for model in BOTH)
    script += one_by_one(("explain",), BOTH) + one_by_one(("stop", "unload"), BOTH)
    return replace(
        plan,
        models=tuple(models),
        script=script,
        isolate=True,
        schedule="ordered",
        warmup=min(1, plan.warmup),
        count=plan.count and -(-plan.count // ROUNDS),
        duration_s=plan.duration_s and plan.duration_s / ROUNDS / len(BOTH),
    )
