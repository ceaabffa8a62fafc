"""Which tensors have float32 files, and with what scale and zero point."""

from msgspec.structs import replace

from stress.graph.graph import Graph
from stress.schema.errors import InputError, suggest
from stress.schema.facts import TensorSpec
from stress.schema.plan import EVERY_TENSOR, Scaling
from stress.tensors.quantize import SCALED_TYPES
from stress.tensors.types import integer_limits

LAYOUT_ONLY = {"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity", "MaxPool"}
# Where a node keeps the scale of its first input, or of its output. The zero point comes next.
INPUT_SCALE = {"DequantizeLinear": 1, "QLinearConv": 1, "QLinearMatMul": 1, "QLinearAdd": 1}
OUTPUT_SCALE = {"QuantizeLinear": 1, "QLinearConv": 6, "QLinearMatMul": 6, "QLinearAdd": 6}
INPUT_SCALE |= {"QGemm": 1}
OUTPUT_SCALE |= {"QGemm": 7, "QLinearSoftmax": 3, "QLinearSigmoid": 3}


def with_scaling(
    specs: tuple[TensorSpec, ...], asked: dict[str, Scaling], graph: Graph, flag: str
) -> tuple[TensorSpec, ...]:
    names = [spec.name for spec in specs]
    if unknown := asked.keys() - {EVERY_TENSOR, *names}:
        name = min(unknown)
        raise InputError(f"{flag} names {name!r}, which is not there. {suggest(name, names)}")
    result = []
    for spec in specs:
        own = own_scaling(graph, spec.name) if spec.dtype in SCALED_TYPES else None
        wanted = asked.get(spec.name, asked.get(EVERY_TENSOR))
        scaling = scaling_for(spec, wanted, own, flag) if wanted else None
        result.append(
            replace(spec, own_scaling=own if own and own.scale else None, scaling=scaling)
        )
    return tuple(result)


def scaling_for(
    spec: TensorSpec, wanted: Scaling, own: Scaling | None, flag: str
) -> Scaling | None:
    if spec.containers or spec.dtype in ("string", "float32"):
        return None
    if spec.dtype not in SCALED_TYPES:
        return Scaling()
    if wanted.scale is None and own is None:
        raise InputError(
            f"{spec.name!r} has no single, constant scale in the model. Give one: {flag} SCALE."
        )
    low, high = integer_limits(spec.dtype)
    if not low <= wanted.zero_point <= high:
        raise InputError(
            f"{flag}: the zero point {wanted.zero_point} is outside {spec.dtype}, the type of "
            f"{spec.name!r}. Give one from {low} to {high}."
        )
    return wanted if wanted.scale else own


def own_scaling(graph: Graph, name: str) -> Scaling | None:
    """No scale where the tensor is not quantized at all; None where no one scale describes it."""
    maker = graph.producers.get(name)
    while maker and maker.op in LAYOUT_ONLY:
        maker = graph.producers.get(maker.inputs[0])
    places = [(maker, OUTPUT_SCALE[maker.op])] if maker and maker.op in OUTPUT_SCALE else []
    uses = graph.follow([name], lambda node, at: node.op in LAYOUT_ONLY and at == 0)
    places += [
        (node, INPUT_SCALE[node.op]) for node, at in uses if node.op in INPUT_SCALE and not at
    ]
    if not places:
        return Scaling()
    node, position = places[0]
    scales = graph.small_constant(node.input(position))
    zero_points = graph.small_constant(node.input(position + 1)) or [0]
    return Scaling(float(scales[0]), int(zero_points[0])) if len(scales) == 1 else None
