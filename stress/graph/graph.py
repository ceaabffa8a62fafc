"""A model's nodes as one flat graph, subgraphs and functions included."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from stress.schema.facts import Dim
from stress.tensors.types import DTYPE_BY_CODE, from_raw

RANDOM_OPERATORS = {"Bernoulli", "Multinomial", "Sampling"} | {
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
}
KEEPS_SHAPE = {"Cast", "CastLike", "Identity", "DequantizeLinear", "QuantizeLinear"}
READS_ONLY_SHAPE = {"Shape", "Size", "EyeLike"}
# From this input on, an operator's values decide the shape of its output.
SETS_SHAPE = dict.fromkeys(
    ("NonZero", "Unique", "NonMaxSuppression", "Range", "ConstantOfShape"), 0
)
SETS_SHAPE |= dict.fromkeys(("If", "Loop", "LoopCondition", "Sampling"), 0)
SETS_SHAPE |= dict.fromkeys(("Compress", "Reshape", "Expand", "Tile", "Slice", "TopK", "Pad"), 1)
SETS_SHAPE |= dict.fromkeys(("Resize", "Split", "OneHot", "Squeeze", "Unsqueeze"), 1)
SMALL_CONSTANT = 64
MAX_FUNCTION_DEPTH = 8


class Node(NamedTuple):
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    def integer(self, name: str, default: int) -> int:
        return int(self.attributes[name].i) if name in self.attributes else default

    def input(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else ""


class Graph:
    def __init__(self, model: Any) -> None:
        self.opsets = {opset.domain or "ai.onnx": opset.version for opset in model.opset_import}
        self.ir_version: int = model.ir_version
        self.node_count = 0
        self.nodes: list[Node] = []
        self.constants: dict[str, Any] = {}
        self.shapes: dict[str, tuple[Dim, ...]] = {}
        self.consumers: dict[str, list[tuple[Node, int]]] = defaultdict(list)
        self.producers: dict[str, Node] = {}
        self._functions = {(f.domain, f.name): f for f in model.functions}
        self._add_graph(model.graph, "")

    def _add_graph(self, graph: Any, scope: str) -> None:
        self.constants |= {scope + tensor.name: tensor for tensor in graph.initializer}
        for info in (*graph.value_info, *graph.output, *graph.input):
            if (shape := declared_shape(info.type)) is not None:
                self.shapes[scope + info.name] = shape
        self._add_nodes(graph.node, scope)

    def _add_nodes(self, protos: Any, scope: str) -> None:
        for proto in protos:
            self.node_count += 1
            inputs = tuple(name and scope + name for name in proto.input)
            outputs = tuple(scope + name for name in proto.output)
            node = Node(proto.op_type, inputs, outputs, {a.name: a for a in proto.attribute})
            function = self._functions.get((proto.domain, proto.op_type))
            if function and scope.count("\n") < MAX_FUNCTION_DEPTH:
                inner = f"{scope}{self.node_count}\n"
                self._link(inputs, [inner + name for name in function.input])
                self._add_nodes(function.node, inner)
                self._link([inner + name for name in function.output], outputs)
                continue
            self._add(node)
            for attribute in proto.attribute:
                if attribute.HasField("g"):
                    self._add_body(node, attribute.g, scope)

    def _add_body(self, node: Node, body: Any, scope: str) -> None:
        self._add_graph(body, scope)
        takes = [scope + info.name for info in body.input]
        gives = [scope + info.name for info in body.output]
        if node.op == "Loop":  # its body also takes a counter, and passes a condition along
            self._link(node.inputs[1:], takes[1:])
            self._link(gives, takes[1:])
            self._add(Node("LoopCondition", tuple(gives[:1]), node.outputs, {}))
            self._link(gives[1:], node.outputs)
        else:
            self._link(node.inputs, takes)
            self._link(gives, node.outputs)

    def _link(self, sources: Any, targets: Any) -> None:
        for source, target in zip(sources, targets, strict=False):
            self._add(Node("Link", (source,), (target,), {}))

    def _add(self, node: Node) -> None:
        self.nodes.append(node)
        if node.op == "Constant" and "value" in node.attributes:
            self.constants[node.outputs[0]] = node.attributes["value"].t
        for position, name in enumerate(node.inputs):
            self.consumers[name].append((node, position))
        for name in node.outputs:
            self.producers.setdefault(name, node)

    def _sources(self, name: str) -> Iterator[str]:
        """The tensor, then those that it is a plain copy or conversion of."""
        for _ in range(32):
            yield name
            node = self.producers.get(name)
            if not node or (node.op not in KEEPS_SHAPE and node.op != "Link"):
                return
            name = node.inputs[0]

    def size_along(self, name: str, axis: int) -> int | None:
        for source in self._sources(name):
            tensor = self.constants.get(source)
            shape = self.shapes.get(source, ()) if tensor is None else tuple(tensor.dims)
            if -len(shape) <= axis < len(shape) and isinstance(size := shape[axis], int):
                return size
        return None

    def small_constant(self, name: str) -> list[Any]:
        """Its values; none if it is large, stored outside the file, or not a constant."""
        for source in self._sources(name):
            if (tensor := self.constants.get(source)) is not None:
                size, dtype = math.prod(tensor.dims), DTYPE_BY_CODE.get(tensor.data_type)
                if size > SMALL_CONSTANT or dtype is None:
                    return []
                if tensor.raw_data:
                    return list(from_raw(tensor.raw_data, dtype, (-1,)).tolist())
                return [*tensor.int64_data, *tensor.int32_data, *tensor.float_data]
        return []

    def follow(
        self, names: list[str], passes: Callable[[Node, int], bool]
    ) -> Iterator[tuple[Node, int]]:
        """Each use of these tensors, and of whatever nodes that `passes` make of them."""
        seen, pending = set(names), list(names)
        while pending:
            for node, position in self.consumers.get(pending.pop(), ()):
                yield node, position
                if node.op == "Link" or passes(node, position):
                    fresh = [name for name in node.outputs if name and name not in seen]
                    seen.update(fresh)
                    pending += fresh

    def random_nodes(self, false_inputs: Collection[str] = ()) -> list[Node]:
        def may_be_true(name: str) -> bool:
            is_false = any(source in false_inputs for source in self._sources(name))
            return bool(name) and not is_false and all(self.small_constant(name))

        return [
            node
            for node in self.nodes
            if node.op in RANDOM_OPERATORS or (node.op == "Dropout" and may_be_true(node.input(2)))
        ]

    def made_from(self, nodes: list[Node]) -> set[str]:
        """The tensors that depend on these nodes' values, and not only on their shapes."""
        sources = [name for node in nodes for name in node.outputs]

        def reads_values(node: Node, position: int) -> bool:
            return node.op not in READS_ONLY_SHAPE and (node.op, position) != ("CastLike", 1)

        uses = [use for use in self.follow(sources, reads_values) if reads_values(*use)]
        if any(position >= SETS_SHAPE.get(node.op, math.inf) for node, position in uses):
            uses = list(self.follow(sources, lambda node, position: True))
        return {*sources, *(name for node, _ in uses for name in node.outputs)}

    def external_files(self) -> tuple[str, ...]:
        entries = (entry for tensor in self.constants.values() for entry in tensor.external_data)
        return tuple(sorted({entry.value for entry in entries if entry.key == "location"}))


def declared_shape(kind: Any) -> tuple[Dim, ...] | None:
    """The shape of the tensors in a TypeProto; None where even their rank is open."""
    for container in ("optional_type", "sequence_type"):
        if kind.HasField(container):
            return declared_shape(getattr(kind, container).elem_type)
    if not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    return tuple(as_dim(d.dim_value if d.HasField("dim_value") else d.dim_param) for d in dims)


def as_dim(dim: Dim) -> Dim:
    """Exporters write -1 or ? for a dimension that they leave open."""
    return None if dim in ("", "?", "-1", "None") or (isinstance(dim, int) and dim < 0) else dim
