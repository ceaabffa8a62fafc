"""The first second opinion: each node alone in an unoptimized CPU session with one thread.

Nothing can be fused or packed that way, and a model of any size runs in little memory.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stress.audit.subject import Subject
from stress.graph.graph import RANDOM_OPERATORS
from stress.graph.pieces import Piece, PlacedNode, Scope, value_info
from stress.runtime.session import Session
from stress.system.memory import available_memory
from stress.tensors.differences import size_of
from stress.tensors.types import Values

KNOWN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
# From a node and its arguments to its results.
Method = Callable[[Scope, PlacedNode, Values], Values]


class Plain:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject.plain().with_settings(reuses_memory=False)
        self.sessions: dict[object, Session] = {}
        self.inner_scopes = cache(Scope.inner_scopes)
        self.entered: set[Scope] = set()  # the branches that have run

    def is_opaque(self, scope: Scope, node: PlacedNode) -> bool:
        """A custom operator has only its own kernel, and a random one no right answer."""
        if inner := self.inner_scopes(scope, node).values():
            return any(self.is_opaque(body, each) for body in inner for each in body.nodes)
        if node.op == "Dropout" and (switch := "".join(node.proto.input[2:])):
            return switch not in scope.constants or bool(scope.constant(switch).any())
        return node.proto.domain not in KNOWN_DOMAINS or node.op in RANDOM_OPERATORS

    def evaluate(self, piece: Piece, inputs: Values, method: Method | None = None) -> Values:
        """Raises what the runtime does."""
        values, scope = dict(inputs), piece.scope
        for node, spent in with_spent_tensors(piece):
            values |= self.results(scope, node, arguments_of(scope, node, values), method)
            for name in spent:
                values.pop(name, None)
        return {n: values[n] if n in values else scope.constant(n) for n in piece.outputs}

    def all_tensors(self, piece: Piece, inputs: Values) -> Values:
        """As many as can be computed, custom operators' too, in a share of the free memory."""
        values, room = dict(inputs), available_memory() // 4
        for node in piece.nodes:
            with suppress(Exception):
                results = self.results(piece.scope, node, arguments_of(piece.scope, node, values))
                if (room := room - size_of(results)) < 0:
                    break
                values |= results
        return values

    def results(
        self, scope: Scope, node: PlacedNode, arguments: Values, method: Method | None = None
    ) -> Values:
        if (node.op == "If" or scope.is_function(node)) and self.inner_scopes(scope, node):
            body = self.body_run(scope, node, arguments)
            results = self.evaluate(body.whole(), arguments, method)
            return dict(zip(node.outputs, (results[name] for name in body.outputs), strict=True))
        return (method or self.alone)(scope, node, arguments)

    def body_run(self, scope: Scope, node: PlacedNode, arguments: Values) -> Scope:
        """The subgraph or function that these arguments lead into."""
        bodies = self.inner_scopes(scope, node)
        if node.op != "If":
            return next(iter(bodies.values()))
        is_true = np.asarray(arguments[node.inputs[0]]).all()
        self.entered.add(branch := bodies["then_branch" if is_true else "else_branch"])
        return branch

    def alone(self, scope: Scope, node: PlacedNode, arguments: Values) -> Values:
        try:
            return self.in_session(scope, node, arguments, embedded=())
        except Exception:  # a few operators take their weights only as constants
            if not (constants := tuple(name for name in node.inputs if name in scope.constants)):
                raise
        return self.in_session(scope, node, arguments, constants)

    def in_session(
        self, scope: Scope, node: PlacedNode, arguments: Values, embedded: tuple[str, ...]
    ) -> Values:
        """Nodes that are alike share a session, so tensors go by their positions."""
        tensors = (*node.inputs, *node.outputs)
        names = {name: name if node.bodies else f"t{n}" for n, name in enumerate(tensors)}
        fed = {names[name]: arguments[name] for name in node.inputs if name not in embedded}
        key = signature(node, arguments), node.place if node.bodies or embedded else None
        if not (session := self.sessions.get(key)):
            weights = [
                numpy_helper.from_array(np.asarray(arguments[n]), names[n]) for n in embedded
            ]
            (graph := graph_of(node, names, fed)).initializer.extend(weights)
            session = self.subject.load(
                scope.model_of(
                    graph, bool(node.bodies) or scope.is_function(node)
                ).SerializeToString()
            )
            if not embedded:
                self.sessions[key] = session
        with self.subject.calling():
            return dict(zip(node.outputs, session.runner(fed)(), strict=True))


def signature(node: PlacedNode, arguments: Values) -> object:
    """Equal for nodes that differ only in their tensors' names, sizes and values."""
    proto = node.proto
    positions = tuple(node.inputs.index(name) if name else -1 for name in proto.input)
    firsts = (v[0] if isinstance(v, list) and v else v for v in arguments.values())
    types = tuple((getattr(v, "dtype", None), getattr(v, "ndim", None)) for v in firsts)
    containers = tuple(map(type, arguments.values()))
    attributes = tuple(a.SerializeToString() for a in proto.attribute if not a.HasField("g"))
    outputs = tuple(map(bool, proto.output))
    return proto.domain, node.op, attributes, positions, types, containers, outputs


def graph_of(node: PlacedNode, names: dict[str, str], fed: Values) -> onnx.GraphProto:
    """The node alone, with its tensors under other `names`, for inputs of any size."""
    proto = node.proto
    taken, made = ([names.get(n, "") for n in side] for side in (proto.input, proto.output))
    renamed = onnx.NodeProto(
        op_type=node.op, domain=proto.domain, input=taken, output=made, attribute=proto.attribute
    )
    inputs = [value_info(name, value, sized=False) for name, value in fed.items()]
    outputs = [onnx.ValueInfoProto(name=names[name]) for name in node.outputs]
    return helper.make_graph([renamed], "node", inputs, outputs)


def arguments_of(scope: Scope, node: PlacedNode, values: Values) -> Values:
    return {name: values[name] if name in values else scope.constant(name) for name in node.inputs}


def with_spent_tensors(piece: Piece) -> Iterator[tuple[PlacedNode, list[str]]]:
    """Each node, and the tensors that nothing needs after it."""
    last_use = {name: node for node in piece.nodes for name in (*node.outputs, *node.inputs)}
    kept = set(piece.outputs)
    for node in piece.nodes:
        names = (*node.inputs, *node.outputs)
        yield node, [name for name in names if last_use[name] is node and name not in kept]
