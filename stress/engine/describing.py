"""What a model takes and gives, how its calls feed each other, and where its samples come from."""

from typing import NamedTuple

from msgspec.structs import replace

from stress.graph.hints import Hints, hints_for, positions_known
from stress.graph.scaling import with_scaling
from stress.runtime.model_file import ModelFile
from stress.runtime.session import Session
from stress.samples.episodes import (
    Stepper,
    find_wiring,
    make_decoder,
    unused_flags,
    with_usual_sizes,
)
from stress.samples.overrides import unused_names
from stress.samples.roles import Roles
from stress.samples.source import SampleSource
from stress.samples.streams import Stream
from stress.samples.wiring import Signature, united
from stress.schema.errors import InputError
from stress.schema.facts import ModelInfo
from stress.schema.plan import ModelPlan


class Description(NamedTuple):
    source: SampleSource
    signature: Signature  # of all its files together
    hints: dict[str, Hints]
    unused: dict[str, str]  # names given for all models that mean nothing here, with messages
    stepper: Stepper | None
    context: int | None  # a decoder's, in tokens


def describe(model: ModelPlan, file: ModelFile, session: Session, seed: int) -> Description:
    graphs = (file.graph, *file.decoders)
    parts = [Signature(*session.part(n).signature(graph)) for n, graph in enumerate(graphs)]
    first, last = ({s.name: hints_for(graphs[n], s.name) for s in parts[n].inputs} for n in (0, -1))
    signature, (wiring, roles) = united(parts), find_wiring(model, parts, last)
    info = ModelInfo(
        file.sha256,
        file.size,
        file.other_files,
        file.graph.opsets,
        sum(graph.node_count for graph in graphs),
        tuple(sorted({node.op for graph in graphs for node in graph.random_nodes()})),
        inputs := with_scaling(parts[0].inputs, model.quantize, file.graph, "--quantize"),
        with_scaling(signature.outputs, model.dequantize, file.graph, "--dequantize"),
        wiring if not wiring or roles else replace(wiring, sample_inputs=inputs),
    )
    context = context_of(model, roles, last, positions_known(graphs[-1])) if roles else None
    source = SampleSource(model, info, seed)
    hints = with_usual_sizes(source, first, context)
    stepper: Stepper | None = Stream(info.wiring) if info.wiring else None
    if roles:
        stepper = make_decoder(source, roles, hints, context)
    if stepper:
        steps = max(map(stepper.length, source.given), default=stepper.wiring.steps)
        source.info = replace(info, wiring=replace(stepper.wiring, steps=steps))
    unused = unused_names(model, source.specs, source.given[0] if source.given else ())
    if roles:  # the sizes of a cache's heads, which no sample holds
        dims = {
            dim for spec in signature.inputs for dim in spec.shape or () if "seq" not in str(dim)
        }
        unused = {name: message for name, message in unused.items() if name not in dims}
    unused |= unused_flags(source, signature)
    if misnamed := sorted(unused.keys() - set(model.shared_names)):
        raise InputError(unused[misnamed[0]])
    return Description(source, signature, hints, unused, stepper, context)


def context_of(
    model: ModelPlan, roles: Roles, hints: dict[str, Hints], rotations: int | None
) -> int | None:
    tables = (hints[spec.name].table_size for spec, role in roles.inputs[-1] if role == "positions")
    return min(filter(None, (model.config.context, rotations, *tables)), default=None)
