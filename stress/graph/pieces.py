"""Cut any nodes out of a model as a model of their own."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stress.tensors.types import (
    DTYPE_BY_CODE,
    ELEMENT_TYPES,
    Array,
    Value,
    Values,
    dtype_name,
    from_raw,
    raw_size,
)

OVERRIDABLE_IR = 4  # from this version on, an initializer that is also an input is no constant


@dataclass(eq=False)
class PlacedNode:
    """A node, and where it stands: a number for each graph around it, and its own."""

    proto: onnx.NodeProto
    place: tuple[int, ...]

    @property
    def op(self) -> str:
        return self.proto.op_type

    @cached_property
    def bodies(self) -> dict[str, onnx.GraphProto]:
        return {each.name: each.g for each in self.proto.attribute if each.HasField("g")}

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """With those that its subgraphs take from outside."""
        outer = (name for body in self.bodies.values() for name in outer_names(body))
        return tuple(dict.fromkeys(filter(None, (*self.proto.input, *outer))))

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(filter(None, self.proto.output))

    def attribute(self, name: str, default: Any = None) -> Any:
        found = (helper.get_attribute_value(a) for a in self.proto.attribute if a.name == name)
        return next(found, default)


class Scope:
    """One graph of a model, with all the constants that it can see."""

    def __init__(
        self,
        model: onnx.ModelProto,
        graph: onnx.GraphProto,
        folder: Path,
        place: tuple[int, ...] = (),
        outer: "Scope | None" = None,
    ) -> None:
        self.model, self.graph, self.folder = model, graph, folder
        self.content: bytes | None = None  # what the runtime is given in the place of the file
        self.constants: dict[str, Any] = dict(outer.constants) if outer else {}
        self.constants |= {tensor.name: tensor for tensor in graph.initializer}
        nodes = []
        for number, proto in enumerate(graph.node):
            if proto.op_type == "Constant" and proto.attribute[0].name == "value":
                self.constants[proto.output[0]] = proto.attribute[0].t
            else:
                nodes.append(PlacedNode(proto, (*place, number)))
        self.producers = {name: node for node in nodes for name in node.outputs}
        self.nodes = self.in_order(nodes)
        self.consumers: dict[str, list[PlacedNode]] = {}
        for node in nodes:
            for name in node.inputs:
                self.consumers.setdefault(name, []).append(node)
        self.declared = {} if outer else {info.name: info for info in graph.input}
        self.outputs = [info.name for info in graph.output]
        standard = (each for each in model.opset_import if each.domain in ("", "ai.onnx"))
        self.opset = max((each.version for each in standard), default=0)
        self.functions = {(each.domain, each.name) for each in model.functions}

    def in_order(self, nodes: list[PlacedNode]) -> list[PlacedNode]:
        """The runtime also takes graphs whose nodes are not sorted."""
        needs = {node: self.sources_of(node) for node in nodes}
        if all(source.place < node.place for node in nodes for source in needs[node]):
            return nodes
        return list(TopologicalSorter(needs).static_order())

    def sources_of(self, node: PlacedNode) -> list[PlacedNode]:
        return [self.producers[name] for name in node.inputs if name in self.producers]

    def users_of(self, node: PlacedNode) -> list[PlacedNode]:
        return [user for name in node.outputs for user in self.consumers.get(name, ())]

    def leading_to(self, names: Iterable[str]) -> list[PlacedNode]:
        needed, found = set(names), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                found.append(node)
        return found[::-1]

    def whole(self) -> "Piece":
        return Piece(self, self.nodes, self.outputs)

    def cut(self, nodes: Collection[PlacedNode]) -> "Piece":
        """As few tensors as possible become outputs, since an output can prevent a fusion."""
        chosen = set(nodes)
        ordered = [node for node in self.nodes if node in chosen]

        def leaves_it(name: str) -> bool:
            users = self.consumers.get(name, ())
            return name in self.outputs or (bool(users) and chosen.isdisjoint(users))

        outputs = [name for node in ordered for name in node.outputs if leaves_it(name)]
        return Piece(self, ordered, outputs or list(ordered[-1].outputs[:1]))

    def constant(self, name: str) -> Array:
        """External weights are mapped, and take no memory once they are dropped."""
        tensor = self.constants[name]
        where = {entry.key: entry.value for entry in tensor.external_data}
        if not where:
            return numpy_helper.to_array(tensor)
        dtype, shape = DTYPE_BY_CODE[tensor.data_type], tuple(tensor.dims)
        offset, size = int(where.get("offset", 0)), raw_size(dtype, shape)
        mapped = np.memmap(self.folder / where["location"], np.uint8, "r", offset, (size,))
        return from_raw(mapped.data, dtype, shape)

    def constant_bytes(self, names: Iterable[str]) -> int:
        tensors = (self.constants[name] for name in names if name in self.constants)
        return sum(raw_size(DTYPE_BY_CODE[t.data_type], (math.prod(t.dims),)) for t in tensors)

    def is_function(self, node: PlacedNode) -> bool:
        return (node.proto.domain, node.op) in self.functions

    def inner_scopes(self, node: PlacedNode) -> dict[str, "Scope"]:
        """Its subgraphs by attribute, or the body of the function that it calls."""
        bodies = node.bodies
        if self.is_function(node):
            body = self.function_body(node)
            is_inlined = all(
                (n.domain, n.op_type) != (node.proto.domain, node.op) for n in body.node
            )
            bodies = {node.op: body} if is_inlined else {}  # its opsets are not the model's
        return {
            name: Scope(self.model, body, self.folder, (*node.place, number), self)
            for number, (name, body) in enumerate(bodies.items())
        }

    def function_body(self, node: PlacedNode) -> onnx.GraphProto:
        from onnx.inliner import inline_local_functions

        inputs, outputs = (
            [onnx.ValueInfoProto(name=name) for name in side]
            for side in (node.inputs, node.outputs)
        )
        call = self.model_of(helper.make_graph([node.proto], "call", inputs, outputs), True)
        body: onnx.GraphProto = inline_local_functions(call).graph
        del body.input[:]  # they are the caller's tensors, under the caller's names
        return body

    def model_of(self, graph: onnx.GraphProto, with_functions: bool) -> onnx.ModelProto:
        return onnx.ModelProto(
            ir_version=max(OVERRIDABLE_IR, self.model.ir_version),
            opset_import=self.model.opset_import,
            functions=self.model.functions if with_functions else (),
            graph=graph,
        )


@dataclass(eq=False)
class Piece:
    scope: Scope
    nodes: Sequence[PlacedNode]
    outputs: list[str]
    is_the_model: bool = False  # as the user gave it, annotations and all

    @cached_property
    def members(self) -> dict[PlacedNode, int]:
        return {node: number for number, node in enumerate(self.nodes)}

    @cached_property
    def taken(self) -> list[str]:
        """The tensors that it does not make: its inputs and its constants."""
        made = {name for node in self.nodes for name in node.outputs}
        used = (*(name for node in self.nodes for name in node.inputs), *self.outputs)
        return [name for name in dict.fromkeys(used) if name not in made]

    @cached_property
    def inputs(self) -> list[str]:
        return [name for name in self.taken if name not in self.scope.constants]

    def can_run_on(self, values: Values) -> bool:
        return all(isinstance(values.get(name), np.ndarray | list) for name in self.inputs)

    def inputs_from(self, values: Values) -> Values:
        return {name: values[name] for name in self.inputs}

    def to_model(self, values: Values, results: Values | None = None) -> onnx.ModelProto:
        """Without the model's annotations of inner shapes. Outputs get the types of `results`."""
        scope = self.scope
        inputs = [scope.declared.get(n) or value_info(n, values[n]) for n in self.inputs]
        constants = [name for name in self.taken if name in scope.constants]
        if scope.model.ir_version >= OVERRIDABLE_IR:
            inputs += [scope.declared[name] for name in constants if name in scope.declared]
        outputs = [
            value_info(name, results[name], sized=False)
            if results and name in results
            else onnx.ValueInfoProto(name=name)
            for name in self.outputs
        ]
        weights = [numpy_helper.from_array(scope.constant(name), name) for name in constants]
        graph = helper.make_graph([n.proto for n in self.nodes], "piece", inputs, outputs, weights)
        calls_out = any(node.bodies or scope.is_function(node) for node in self.nodes)
        return scope.model_of(graph, with_functions=calls_out)


def outer_names(graph: onnx.GraphProto) -> Iterator[str]:
    own = {each.name for each in graph.input} | {each.name for each in graph.initializer}
    own.update(name for node in graph.node for name in node.output)
    used = (name for node in graph.node for name in PlacedNode(node, ()).inputs)
    return (name for name in (*used, *(info.name for info in graph.output)) if name not in own)


def value_info(name: str, value: Value, sized: bool = True) -> onnx.ValueInfoProto:
    return helper.make_value_info(name, type_of(value, sized))


def type_of(value: Value, sized: bool) -> onnx.TypeProto:
    if isinstance(value, list):
        item = type_of(value[0] if value else np.zeros(0, np.float32), sized=False)
        item.tensor_type.ClearField("shape")
        return helper.make_sequence_type_proto(item)
    if not isinstance(value, np.ndarray):
        raise TypeError("only tensors and sequences of them can enter a piece")
    code = ELEMENT_TYPES[dtype_name(value.dtype)].code
    return helper.make_tensor_type_proto(code, value.shape if sized else [None] * value.ndim)
