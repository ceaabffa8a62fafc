"""What the graph does with each input, and so which values and sizes it can take."""

import re
from typing import Literal, NamedTuple

from stress.graph.graph import KEEPS_SHAPE, Graph, Node
from stress.tensors.types import DTYPE_BY_CODE

NumberFormat = Literal["single", "half", "quantized"]

# These only move the values of their first input about.
REARRANGES = {
    *("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Slice", "Split", "Expand"),
    *("Tile", "Gather", "GatherElements", "GatherND", "Pad", "Compress", "Abs", "Clip", "Unique"),
    *("OptionalGetElement", "SequenceAt", "ArrayFeatureExtractor", "ReduceMax"),
    *KEEPS_SHAPE,
}
# For each use as an index: which input is the table, and the attribute and default for its axis.
TABLES = {
    ("Gather", 1): (0, "axis", 0),
    ("GatherElements", 1): (0, "axis", 0),
    ("GatherBlockQuantized", 1): (0, "gather_axis", 0),
    ("ScatterElements", 1): (0, "axis", 0),
    ("ArrayFeatureExtractor", 1): (0, "", -1),
    ("EmbedLayerNormalization", 0): (2, "", 0),
    ("EmbedLayerNormalization", 1): (4, "", 0),
    ("EmbedLayerNormalization", 8): (3, "", 0),
    ("QEmbedLayerNormalization", 0): (2, "", 0),
    ("QEmbedLayerNormalization", 1): (4, "", 0),
    ("NegativeLogLikelihoodLoss", 1): (0, "", 1),
    ("SoftmaxCrossEntropyLoss", 1): (0, "", 1),
}
UNORDERED_TABLES = {("GatherND", 1), ("ScatterND", 1)}
RECURRENT = ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM")
LENGTHS = {("ReverseSequence", 1), *((op, 4) for op in RECURRENT)}
TOKEN_COUNTS = {("GroupQueryAttention", 5): 1, ("GroupQueryAttention", 6): 0}
SIZES = {("Expand", 1), ("Tile", 1), ("ConstantOfShape", 0), ("TopK", 1), ("Loop", 0)}
SIZES |= {("Range", 1), ("Range", 2), ("Resize", 2), ("Upsample", 1)}
SIZES |= {("Pad", 1), ("Resize", 3), ("CenterCropPad", 1), ("Slice", 4)}
MASKING = {"Sub", "Mul", "Where", "Not", "And", "CumSum", "ReduceSum", "Attention"}
VOCABULARIES = ["keys_strings", "cats_strings", "pool_strings", "string_vocabulary"]
VOCABULARIES += ["keys_int64s", "cats_int64s", "int64_vocabulary"]


class Hints(NamedTuple):
    table_size: int | None  # the input indexes a table this long
    is_index: bool
    is_length: bool
    is_divisor: bool
    is_size: bool
    is_target_shape: bool
    turns_dropout_on: bool
    masks: bool
    is_signal: bool
    is_time_major: bool
    compared_with: tuple[int, ...]
    vocabulary: tuple[int | str, ...]
    fixed_axes: dict[int, int]  # sizes that a weight settles, by axis
    tokens_less: int | None = None  # it is the number of tokens, less this
    # These come from a model's wiring and its config, and not from its graph.
    is_state: bool = False
    steps: int = 0  # that each get values of their own
    usual_axes: dict[int, int] = {}  # noqa: RUF012


def carries_values(node: Node, position: int) -> bool:
    if node.op == "Where":
        return position > 0
    return node.op in ("Concat", "Min", "Max") or (node.op in REARRANGES and position == 0)


def hints_for(graph: Graph, name: str) -> Hints:
    uses = list(graph.follow([name], carries_values))
    roles = {(node.op, position) for node, position in uses}
    compared = [
        value
        for node, position in uses
        if node.op == "Equal"
        for value in graph.small_constant(node.inputs[1 - position])
        if isinstance(value, int)
    ]
    words = [
        word.decode(errors="replace") if isinstance(word, bytes) else word
        for node, _ in uses
        for key in VOCABULARIES
        if key in node.attributes
        for word in (*node.attributes[key].strings, *node.attributes[key].ints)
    ]
    sizes = table_sizes(graph, uses)
    return Hints(
        table_size=max(1, min(sizes)) if sizes else None,
        is_index=bool(sizes or roles & {*TABLES, *UNORDERED_TABLES}),
        is_length=bool(roles & LENGTHS),
        is_divisor=bool(roles & {("Div", 1), ("Mod", 1)}),
        is_size=bool(roles & SIZES),
        is_target_shape=("Reshape", 1) in roles,
        turns_dropout_on=("Dropout", 2) in roles,
        masks=any(op in MASKING for op, _ in roles),
        is_signal=bool(roles & {("Conv", 0), ("STFT", 0), ("DFT", 0), ("ReduceMean", 0)}),
        is_time_major=any(
            node.op in RECURRENT and position == 0 and not node.integer("layout", 0)
            for node, position in graph.consumers.get(name, ())
        ),
        compared_with=tuple(sorted(set(compared), reverse=True)),
        vocabulary=tuple(dict.fromkeys(words))[:256],
        fixed_axes=fixed_axes(graph, name),
        tokens_less=next((TOKEN_COUNTS[role] for role in roles & TOKEN_COUNTS.keys()), None),
    )


def positions_known(graph: Graph) -> int | None:
    """The rows of GroupQueryAttention's tables of rotations."""
    nodes = (node for node in graph.nodes if node.op == "GroupQueryAttention")
    return next((graph.size_along(node.input(7), 0) for node in nodes), None)


def table_sizes(graph: Graph, uses: list[tuple[Node, int]], shifts: int = 2) -> list[int]:
    sizes: list[int | None] = []
    for node, position in uses:
        if table := TABLES.get((node.op, position)):
            data, attribute, axis = table
            sizes.append(graph.size_along(node.input(data), node.integer(attribute, axis)))
        elif (node.op, position) in UNORDERED_TABLES:
            depth = graph.size_along(node.inputs[1], -1) or 1
            sizes += (graph.size_along(node.inputs[0], axis) for axis in range(depth))
        elif (node.op, position) == ("OneHot", 0):
            sizes += map(int, graph.small_constant(node.inputs[1]))
        elif node.op == "Add" and shifts:  # an offset into the table leaves less of it
            offsets = graph.small_constant(node.inputs[1 - position])
            later = list(graph.follow(list(node.outputs), carries_values)) if offsets else []
            sizes += (n - int(max(offsets)) for n in table_sizes(graph, later, shifts - 1))
    return [size for size in sizes if size is not None]


def fixed_axes(graph: Graph, name: str) -> dict[int, int]:
    axes: dict[int, int | None] = {}
    for node, position in graph.follow([name], lambda node, at: node.op in KEEPS_SHAPE and not at):
        weights = node.input(1)
        if position != 0:
            continue
        if node.op in ("Conv", "FusedConv", "ConvInteger"):
            axes[1] = (graph.size_along(weights, 1) or 0) * node.integer("group", 1)
        elif node.op == "MatMul":
            axes[-1] = graph.size_along(weights, -2)
        elif node.op in ("Gemm", "FusedGemm") and not node.integer("transA", 0):
            axes[-1] = graph.size_along(weights, node.integer("transB", 0))
        elif node.op in ("LSTM", "GRU", "RNN"):
            axes[-1] = graph.size_along(weights, 2)
    return {axis: size for axis, size in axes.items() if size}


def number_format(graph: Graph) -> NumberFormat:
    """The coarsest that the model computes in."""
    if any(re.search("Quant|^QLinear|Integer|NBits|Bnb4|^Q[A-Z]", node.op) for node in graph.nodes):
        return "quantized"
    types = {DTYPE_BY_CODE.get(tensor.data_type) for tensor in graph.constants.values()}
    return "half" if types & {"float16", "bfloat16"} else "single"
