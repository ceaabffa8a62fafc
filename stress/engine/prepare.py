"""Describe a model and choose its samples on a throwaway session."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from stress.beacons import Beacon, Phase
from stress.engine.context import Context
from stress.engine.throwaway import throwaway_session, trial, writes_in_place
from stress.errors import InputError, accessing
from stress.facts import ModelInfo, Origin, SampleInfo
from stress.graph.graph import Graph
from stress.graph.hints import hints_for
from stress.graph.proto import is_ort_format, parse_model, read_model_file
from stress.graph.scaling import with_scaling
from stress.messages import Chosen, Described, Trying
from stress.runtime.ort_format import parse_ort_model
from stress.runtime.providers import CPU
from stress.samples.choose import Chooser, Sample
from stress.samples.overrides import unused_names
from stress.samples.source import SampleSource, varies
from stress.tensors.compare import digest, nonfinite
from stress.tensors.quantize import dequantized
from stress.tensors.types import Values, shapes_of
from stress.units import MB


class Prepared(NamedTuple):
    info: ModelInfo
    source: SampleSource
    origins: list[Origin]
    samples: list[Values]
    distinct: list[int]  # the samples to rotate: a repeat would hide a stale buffer
    references: list[Values]  # empty for a sample that has none
    may_be_nonfinite: list[set[str]]  # outputs that are so on the CPU or in the reference too
    random_outputs: set[str]
    bindable: bool


def prepare(context: Context, index: int, provider: str, beacon: Beacon) -> Prepared:
    model = context.plan.models[index]
    with beacon.showing(Phase.LOADING):
        graph, sha256, size = read_graph(Path(model.path))
        session, on_cpu = throwaway_session(model, provider, graph, size)
    try:
        inputs, outputs = session.signature(graph)
        info = ModelInfo(
            sha256,
            size,
            graph.external_files(),
            graph.opsets,
            graph.node_count,
            tuple(sorted({node.op for node in graph.random_nodes()})),
            with_scaling(inputs, model.quantize, graph, "--quantize"),
            with_scaling(outputs, model.dequantize, graph, "--dequantize"),
        )
        context.send(Described(index, info))
        source = SampleSource(model, info, context.plan.seed)
        unused = unused_names(model, inputs, set(*source.given[:1]))
        for name in unused.keys() - set(model.shared_names):
            raise InputError(unused[name])

        def run(origin: Origin, values: Values) -> Values:
            context.send(Trying(index, origin))
            with beacon.showing(Phase.CHOOSING_SAMPLES):
                return trial(session, values, context.plan.timeout_s / 2)

        hints = {spec.name: hints_for(graph, spec.name) for spec in inputs}
        samples = Chooser(source, hints, run, on_device=provider != CPU).choose()
        references = references_for(source, samples)
    except InputError as error:
        raise type(error)(f"{model.name}: {error}") from None
    with beacon.showing(Phase.CHOOSING_SAMPLES):
        bindable = provider == CPU and writes_in_place(session, samples)
    prepared = Prepared(
        info,
        source,
        [sample.origin for sample in samples],
        [sample.inputs for sample in samples],
        sorted({digest([sample.inputs]): n for n, sample in enumerate(samples)}.values()),
        references,
        [
            nonfinite_names(reference) | nonfinite_names(sample.outputs if on_cpu else {})
            for sample, reference in zip(samples, references, strict=True)
        ],
        graph.random_tensors() & set(session.output_names),
        bindable,
    )
    context.send(
        Chosen(index, summarize(prepared, samples[0].outputs), tuple(prepared.origins), unused)
    )
    with beacon.showing(Phase.CLEAN_UP):
        session.close()
    return prepared


def read_graph(path: Path) -> tuple[Graph, str, int]:
    data = read_model_file(path)
    graph = Graph(parse_ort_model(data, path) if is_ort_format(data) else parse_model(data, path))
    sha, size = hashlib.sha256(data), len(data)
    for name in graph.external_files():
        weights = path.parent / name
        if Path(name).is_absolute() or ".." in Path(name).parts or not weights.is_file():
            raise InputError(f"{path}: its weights are not in {weights}. Put that file beside it.")
        # Hashing all of the weights would read them a second time.
        with accessing(weights), weights.open("rb") as file:
            length = weights.stat().st_size
            for start in range(0, length, max(MB, length // 16)):
                file.seek(start)
                sha.update(file.read(MB))
        size += length
    return graph, sha.hexdigest(), size


def references_for(source: SampleSource, samples: list[Sample]) -> list[Values]:
    model = source.model
    if model.cpu_reference:
        return [dequantized(sample.outputs, source.info.outputs) for sample in samples]
    if not model.references:
        return [{} for _ in samples]
    for fill in filter(varies, samples[0].origin.recipe):
        raise InputError(
            f"a reference belongs to known inputs, and {fill.name!r} is random. Give it with "
            "--input or --constant."
        )
    outputs = [sample.outputs for sample in samples if not sample.origin.twin]
    if not source.info.inputs:  # a test case may hold several data sets for a model like this
        outputs = outputs[:1]
    references = source.read_references(outputs)
    if not any(references) and not source.info.random_operators:
        raise InputError(f"{model.references[0].path}: it holds no tensor. Check the file.")
    return references + [{} for _ in samples[len(references) :]]


def nonfinite_names(values: Values) -> set[str]:
    return {name for name, value in values.items() if nonfinite(name, value)}


def summarize(prepared: Prepared, outputs: Values) -> SampleInfo:
    origins = prepared.origins
    return SampleInfo(
        count=len(origins),
        from_files=len(prepared.source.given),
        twins=sum(origin.twin > 0 for origin in origins),
        references=sum(map(bool, prepared.references)),
        unreferenced=tuple(n for n in outputs if not any(n in r for r in prepared.references)),
        recipes=tuple(dict.fromkeys(origin.recipe for origin in origins))[:16],
        output_shapes=shapes_of(outputs),
        sha256=digest(prepared.samples),
    )
