"""From the chosen samples to the episodes that stay all through a run, with their references."""

from stress.samples.choose import Sample
from stress.samples.recipes import FED_BACK
from stress.samples.source import SampleSource
from stress.samples.streams import in_episodes, joined
from stress.schema.errors import InputError
from stress.schema.facts import SampleInfo, varies
from stress.schema.plan import ModelPlan
from stress.tensors.differences import digest, names_with_infinity, names_with_nan
from stress.tensors.quantize import dequantized
from stress.tensors.types import Values, shapes_of
from stress.workload.episodes import Episode, Step, Workload, steps_of


def episode_of(
    model: ModelPlan, number: int, sample: Sample, reference: Values, on_cpu: bool, length: int
) -> Episode:
    """Infinity that the CPU gives is healthy. So is its NaN, if the input may be to blame.

    A `length` is for a model that is fed back, whose steps get their inputs when they first run.
    """
    origin, cpu = sample.origin, sample.outputs if on_cpu else {}
    is_users_own = not (origin.twin or model.saved_inputs) and all(
        fill.kind == "file" or fill.reason in ("--constant", FED_BACK) for fill in origin.recipe
    )
    is_finite = not (names_with_nan(sample.inputs) or names_with_infinity(sample.inputs))
    may_be_nan = set() if model.cpu_reference else names_with_nan(reference)
    if not (is_users_own and is_finite and origin.recipe):
        may_be_nan |= names_with_nan(cpu)
    may_be_infinite = names_with_infinity(reference) | names_with_infinity(cpu)
    steps = tuple(Step(number, {}, {}, may_be_nan, may_be_infinite) for _ in range(length))
    only = Step(number, sample.inputs, reference, may_be_nan, may_be_infinite)
    return Episode(origin, steps or (only,), sample.inputs, reference)


def references_for(source: SampleSource, samples: list[Sample]) -> list[Values]:
    model = source.model
    if model.cpu_reference and not source.info.wiring:
        return [dequantized(sample.outputs, source.info.outputs) for sample in samples]
    if not model.references:
        return [{} for _ in samples]
    if fill := next(filter(varies, samples[0].origin.recipe), None):
        raise InputError(
            f"a reference belongs to known inputs, and {fill.name!r} is random. Give it with "
            "--input or --constant."
        )
    outputs = [sample.outputs for sample in samples if not sample.origin.twin]
    if not source.specs or (model.saved_inputs and len(model.inputs) > 1):
        outputs = outputs[:1]  # a test case may hold several data sets for a model with no input
    if source.info.wiring:
        references = episode_references(source, len(outputs))
    else:
        references = source.read_references(outputs)
    if not any(references) and not source.info.random_operators:
        raise InputError(f"{model.references[0].path}: it holds no tensor. Check the file.")
    return references + [{} for _ in samples[len(references) :]]


def episode_references(source: SampleSource, episodes: int) -> list[Values]:
    """They come file for file with the inputs, and are joined or cut as those were."""
    any_shape: Values = dict.fromkeys(spec.name for spec in source.info.outputs)
    found = source.read_references([any_shape] * (source.files or episodes))
    if len(found) == episodes:
        return found
    ranks = {spec.name: len(spec.shape) for spec in source.info.outputs if spec.shape is not None}
    if len(found := in_episodes(joined(found, ranks), ranks, source.model.steps)) != episodes:
        raise InputError(
            f"{source.model.references[0].path}: its steps are not those of the inputs. Give one "
            "reference for each."
        )
    return found


def summarize(workload: Workload, outputs: Values) -> SampleInfo:
    origins, source = [episode.origin for episode in workload.episodes], workload.source
    references = [episode.reference for episode in workload.episodes]
    if source.model.cpu_reference:
        references = [outputs] * len(origins)
    return SampleInfo(
        count=len(origins),
        from_files=len(source.given),
        twins=sum(origin.twin > 0 for origin in origins),
        references=sum(map(bool, references)),
        unreferenced=tuple(name for name in outputs if not any(name in r for r in references)),
        recipes=tuple(dict.fromkeys(origin.recipe for origin in origins))[:16],
        output_shapes=shapes_of(outputs),
        distinct=len(steps_of(workload.rotated)),
        has_new_inputs=workload.new_inputs is not None,
        shape_labels=workload.shape_classes.labels if workload.shape_classes else (),
        conversions=tuple(source.converter.notes)[:8],
        sha256=digest(episode.sample for episode in workload.episodes),
    )
