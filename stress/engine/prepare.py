"""Describe a model and choose its samples on a throwaway session."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from stress.engine.context import Context
from stress.engine.randomness import left_false, noisy_outputs, open_throwaway
from stress.engine.refusals import cause_beyond_inputs
from stress.engine.throwaway import Tryout, writes_in_place
from stress.graph.hints import hints_for
from stress.graph.scaling import with_scaling
from stress.runtime.devices import describe_device
from stress.runtime.model_file import ModelFile, read_model
from stress.runtime.ort import runtime_versions
from stress.runtime.session import Session
from stress.runtime.settings import SessionSettings
from stress.runtime.values import is_plain_tensor
from stress.samples.choose import Chooser, Sample, guesses
from stress.samples.hard import HardInputs
from stress.samples.new import NewInputs, make_blueprint
from stress.samples.overrides import unused_names
from stress.samples.source import SampleSource
from stress.schema.errors import InputError, RuntimeRefusal
from stress.schema.facts import ModelInfo, Origin, Phase, SampleInfo, platform_name, varies
from stress.schema.messages import Chosen, Described, Trying
from stress.schema.plan import ModelPlan
from stress.system.limits import cpu_budget
from stress.system.status import WorkerStatus
from stress.tensors.differences import digest, names_with_infinity, names_with_nan
from stress.tensors.quantize import dequantized
from stress.tensors.types import Values, shapes_of
from stress.workload.baselines import ThrowawayFaults
from stress.workload.checker import without
from stress.workload.episodes import Episode, Step, Workload, distinct
from stress.workload.shapes import shape_classes


def prepare(
    context: Context, index: int, model: ModelPlan, settings: SessionSettings, status: WorkerStatus
) -> tuple[Workload, ThrowawayFaults]:
    plan = context.plan
    if plan.replay and plan.replay.reference_needs_platform:
        here = platform_name(runtime_versions(), describe_device(model, settings.provider))
        model = model if here == plan.replay.platform else replace(model, references=())
    with status.showing(Phase.LOADING):
        file = read_model(Path(model.path))
        random_nodes = file.graph.random_nodes(
            () if model.inputs else left_false(model, file.graph)
        )
        content, throwaway = open_throwaway(
            model, settings, file, bool(random_nodes) and plan.checks_outputs
        )
    limit_s = plan.timeout_s if throwaway.on_cpu else plan.load_timeout_s
    session, tryout = throwaway.session, Tryout(throwaway.session, status, limit_s / 2)

    def run(origin: Origin, values: Values) -> Values:
        context.send(Trying(index, origin))
        return tryout.run(origin, values)

    try:
        info = model_info(model, file, session)
        context.send(Described(index, info))
        source = SampleSource(model, info, plan.seed)
        unused = unused_names(model, info.inputs, source.given[0] if source.given else ())
        if misnamed := sorted(unused.keys() - set(model.shared_names)):
            raise InputError(unused[misnamed[0]])
        hints = {spec.name: hints_for(file.graph, spec.name) for spec in info.inputs}
        cpu_share = min(1.0, (settings.intra_threads or cpu_budget()) / cpu_budget())
        chooser = Chooser(source, hints, run, settings.on_device, cpu_share)
        samples = chooser.choose()
        references = references_for(source, samples)
    except InputError as error:
        if isinstance(error, RuntimeRefusal) and tryout.first_rejected is not None:
            with status.showing(Phase.LOADING):
                cause = cause_beyond_inputs(model, settings, tryout.first_rejected)
            error = type(error)(cause) if cause else error
        raise type(error)(f"{model.name}: {error}") from None
    noisy = frozenset[str]()
    is_users = model.references and not (model.saved_inputs or model.saved_tolerance)
    if content and (is_users or (plan.save_samples and plan.takes_baselines)):
        noisy = noisy_outputs(model, settings, file, samples, status)
    kept = [without(reference, noisy) for reference in references] if is_users else references
    episodes = [
        episode_of(model, number, sample, reference, throwaway.on_cpu)
        for number, (sample, reference) in enumerate(zip(samples, kept, strict=True))
    ]
    if content:  # what had no replacement is still random
        random_nodes = [node for node in random_nodes if node.op == "Sampling"]
    random_outputs = file.graph.made_from(random_nodes) & set(session.output_names)
    with status.showing(Phase.CHOOSING_SAMPLES):
        tensors = (*samples[0].inputs.values(), *samples[0].outputs.values())
        fits = not settings.on_device or all(map(is_plain_tensor, tensors))
        may_bind = fits and not (content or random_outputs)
        bindable = may_bind and writes_in_place(session, samples)
    origins = tuple(sample.origin for sample in samples)
    blueprint = make_blueprint(source, origins, hints, chooser.first_guess)
    inputs = [sample.inputs for sample in samples]
    new_inputs = NewInputs(blueprint, source, inputs.__getitem__) if blueprint else None
    ranges = (
        new_inputs.blueprint.model.dim_ranges if new_inputs and new_inputs.blueprint.model else {}
    )
    if settings.graph_capture and ranges:
        raise InputError(f"{model.name}: {settings.graph_capture} needs one shape. Drop the range.")
    workload = Workload(
        info,
        source,
        episodes,
        distinct(episodes),
        random_outputs,
        bindable,
        new_inputs,
        shape_classes(inputs, info.inputs, ranges),
        content,
        noisy,
        dropped_references=sum(map(len, kept)) < sum(map(len, references)),
        layouts={shapes_of(s.inputs): layout_of(s.outputs) for s in samples if bindable},
        hard_inputs=HardInputs(source, hints, chooser.first_guess or next(guesses())),
        first_rejected=tryout.first_rejected,
    )
    context.send(Chosen(index, summarize(workload, samples[0].outputs), origins, unused, blueprint))
    faults = ThrowawayFaults(tryout.errors, [])
    if plan.checks_outputs and plan.takes_baselines and not random_outputs:
        anchors = {
            s.origin: (e.steps[0], s.outputs) for s, e in zip(samples, episodes, strict=True)
        }
        faults = tryout.faults(anchors, throwaway.gives_the_same_bits)
    with status.showing(Phase.CLEAN_UP):
        session.close()
    return workload, faults


def layout_of(tensors: Values) -> Values:
    """Their types and shapes, in no memory."""
    arrays = {name: np.asarray(value) for name, value in tensors.items()}
    return {name: np.broadcast_to(np.zeros((), a.dtype), a.shape) for name, a in arrays.items()}


def episode_of(
    model: ModelPlan, number: int, sample: Sample, reference: Values, on_cpu: bool
) -> Episode:
    """Infinity that the CPU gives is healthy. So is its NaN, if the input may be to blame."""
    origin, cpu = sample.origin, sample.outputs if on_cpu else {}
    is_users_own = not (origin.twin or model.saved_inputs) and all(
        fill.kind == "file" or fill.reason == "--constant" for fill in origin.recipe
    )
    is_finite = not (names_with_nan(sample.inputs) or names_with_infinity(sample.inputs))
    may_be_nan = set() if model.cpu_reference else names_with_nan(reference)
    if not (is_users_own and is_finite and origin.recipe):
        may_be_nan |= names_with_nan(cpu)
    may_be_infinite = names_with_infinity(reference) | names_with_infinity(cpu)
    return Episode(origin, (Step(number, sample.inputs, reference, may_be_nan, may_be_infinite),))


def model_info(model: ModelPlan, file: ModelFile, session: Session) -> ModelInfo:
    graph = file.graph
    inputs, outputs = session.signature(graph)
    return ModelInfo(
        file.sha256,
        file.size,
        graph.external_files(),
        graph.opsets,
        graph.node_count,
        tuple(sorted({node.op for node in graph.random_nodes()})),
        with_scaling(inputs, model.quantize, graph, "--quantize"),
        with_scaling(outputs, model.dequantize, graph, "--dequantize"),
    )


def references_for(source: SampleSource, samples: list[Sample]) -> list[Values]:
    model = source.model
    if model.cpu_reference:
        return [dequantized(sample.outputs, source.info.outputs) for sample in samples]
    if not model.references:
        return [{} for _ in samples]
    if fill := next(filter(varies, samples[0].origin.recipe), None):
        raise InputError(
            f"a reference belongs to known inputs, and {fill.name!r} is random. Give it with "
            "--input or --constant."
        )
    outputs = [sample.outputs for sample in samples if not sample.origin.twin]
    if not source.info.inputs:  # a test case may hold several data sets for a model like this
        outputs = outputs[:1]
    references = source.read_references(
        outputs[:1] if model.saved_inputs and len(model.inputs) > 1 else outputs
    )
    if not any(references) and not source.info.random_operators:
        raise InputError(f"{model.references[0].path}: it holds no tensor. Check the file.")
    return references + [{} for _ in samples[len(references) :]]


def summarize(workload: Workload, outputs: Values) -> SampleInfo:
    origins = [episode.origin for episode in workload.episodes]
    references = [step.reference for step in workload.steps]
    return SampleInfo(
        count=len(origins),
        from_files=len(workload.source.given),
        twins=sum(origin.twin > 0 for origin in origins),
        references=sum(map(bool, references)),
        unreferenced=tuple(name for name in outputs if not any(name in r for r in references)),
        recipes=tuple(dict.fromkeys(origin.recipe for origin in origins))[:16],
        output_shapes=shapes_of(outputs),
        distinct=len(workload.rotated),
        has_new_inputs=workload.new_inputs is not None,
        shape_labels=workload.shape_classes.labels if workload.shape_classes else (),
        sha256=digest(step.inputs for step in workload.steps),
    )
