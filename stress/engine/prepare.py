"""Describe a model and choose its samples on a throwaway session."""

import hashlib
import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from stress.beacons import Beacon, Phase
from stress.engine.context import Context
from stress.errors import InputError, accessing
from stress.facts import ModelInfo, Origin, SampleInfo
from stress.graph.graph import Graph
from stress.graph.hints import hints_for
from stress.graph.proto import is_ort_format, parse_model, read_model_file
from stress.graph.scaling import with_scaling
from stress.machine import cpu_budget
from stress.messages import Chosen, Described, Trying
from stress.plan import ModelPlan
from stress.runtime.ort import error_text, ort
from stress.runtime.ort_format import parse_ort_model
from stress.runtime.providers import CPU
from stress.runtime.session import Session, Settings, can_bind
from stress.samples.choose import Chooser, Rejected, Sample
from stress.samples.overrides import unused_names
from stress.samples.source import SampleSource, varies
from stress.tensors.compare import digest, nonfinite, same_bits
from stress.tensors.poison import poison_for
from stress.tensors.quantize import dequantized
from stress.tensors.types import Values, copied, shapes_of
from stress.units import GB, MB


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
        session = None  # type: ignore[assignment]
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


def throwaway_session(
    model: ModelPlan, provider: str, graph: Graph, size: int
) -> tuple[Session, bool]:
    """A CPU session, since devices hide bad indices; the provider's if only it takes the model."""
    plain = replace(model, provider_options={}, session_config={})
    if size > GB and not model.cpu_reference:  # then the weights are mapped and not copied
        plain = replace(
            plain, optimization="none", session_config={"session.disable_prepacking": "1"}
        )
    settings = Settings(CPU, cpu_budget(), spin=False, throwaway=True)
    try:
        return open_or_refuse(plain, settings, graph.ir_version), True
    except InputError:
        if provider == CPU or model.cpu_reference:
            raise
    return open_or_refuse(model, settings._replace(provider=provider), graph.ir_version), False


def open_or_refuse(model: ModelPlan, settings: Settings, ir_version: int = 0) -> Session:
    try:
        return Session(model, settings)
    except InputError as error:
        raise InputError(f"{model.path}: {error}") from None
    except Exception as error:
        cause, remedy = error_text(error), "Check the model and the provider's options."
    if "IR version" in cause:
        remedy = f"Upgrade onnxruntime, or save the model with an IR version below {ir_version}."
    elif "not a registered function/op" in cause:
        remedy = "If it is a custom operator, name its library with --custom-ops."
    elif settings.shared_arena and "alloc" in cause.lower():
        remedy = "Raise --shmsize."
    raise InputError(
        f"{model.path}: ONNX Runtime {ort.__version__} cannot load it: "
        f"{cause.rstrip('.')}. {remedy}"
    )


def trial(session: Session, inputs: Values, limit_s: float) -> Values:
    """Run a candidate. It is invalid only if it fails twice, or runs far too long."""
    options = session.run_options
    timer = threading.Timer(limit_s, setattr, (options, "terminate", True))
    timer.daemon = True
    timer.start()
    try:
        for _ in range(2):
            try:
                return session.run(inputs)
            except Exception as error:
                reason = error_text(error).rstrip(".") + "."
        if options.terminate:
            reason = f"one inference took over {limit_s:g} s, half of --timeout."
        raise Rejected(reason)
    finally:
        timer.cancel()
        timer.join()
        options.terminate = False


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


def writes_in_place(session: Session, samples: list[Sample]) -> bool:
    """Whether outputs can go to preallocated buffers: their shapes follow from the inputs'."""
    layouts: dict[object, object] = {}
    for _, inputs, outputs in samples:
        if not all(map(can_bind, (*inputs.values(), *outputs.values()))):
            return False
        given, got = (shapes_of(values) for values in (inputs, outputs))
        if layouts.setdefault(given, got) != got:
            return False
    poison = {name: poison_for(np.asarray(value)) for name, value in samples[-1].outputs.items()}
    buffers = {name: copied(value) for name, value in poison.items()}
    try:
        session.bound(samples[-1].inputs, buffers)()
    except Exception:
        return False
    # The runtime leaves a bound output untouched when it is also an input.
    return not any(array.size and same_bits(array, buffers[name]) for name, array in poison.items())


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
