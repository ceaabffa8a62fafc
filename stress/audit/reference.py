"""The second opinion that shares no code with the runtime: `onnx.reference`, node by node.

It is no authority, so it is asked only about what `trusted.py` lists, and only those elements count
on which it agrees with itself in double precision.
"""

import ctypes
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.shape_inference import infer_shapes

from stress.audit.noise import EXACT, fits_in, has_floats
from stress.audit.plain import Method, Plain, arguments_of, graph_of, signature
from stress.audit.pooling import POOLS, pooled
from stress.audit.rounding import allowance, are_alike, gap_between, is_close, precision_of
from stress.audit.trusted import is_trusted, opset_for
from stress.graph.graph import SMALL_CONSTANT, declared_shape
from stress.graph.pieces import Piece, PlacedNode, Scope, value_info
from stress.schema.units import KB, MB
from stress.tensors.differences import names_with_nan, size_of
from stress.tensors.types import DTYPE_BY_CODE, Array, Value, Values, numpy_dtype

LARGEST_ARGUMENTS = 256 * MB
SMALL_NODE, SMALL_NODE_S = 64 * KB, 2.0  # a busy machine must not cost a small node its check
OVERFLOWING = ("Add", "Sub", "Mul", "Pow", "Abs", "Neg", "Sum", "Mean", "MatMul", "Gemm", "Einsum")
SUMMING = ("ReduceSum", "ReduceProd", "ReduceMean", "ReduceL", "CumSum", "CumProd")


@cache
def evaluator_class() -> Any:
    """Its operators load on first use, which must be neither timed nor interrupted."""
    from onnx.reference import ReferenceEvaluator

    ReferenceEvaluator(helper.make_node("Neg", ["x"], ["y"]))
    return ReferenceEvaluator


class TooSlow(BaseException):
    """Not an Exception, which the reference's own code might catch."""


class Reference:
    def __init__(self) -> None:
        self.evaluators: dict[object, Any] = {}
        self.has_answered: set[PlacedNode] = set()
        # By operator: a size, and a time limit that it missed.
        self.slow: dict[str, tuple[int, float]] = {}

    def opinion(
        self, scope: Scope, node: PlacedNode, arguments: Values, known: Values, limit_s: float
    ) -> Values | None:
        """`known`, the runtime's results, with every element corrected that it is sure is wrong."""
        size = size_of(arguments) + size_of(known)
        limit_s = max(limit_s, SMALL_NODE_S) if size < SMALL_NODE else limit_s
        slow_size, slow_s = self.slow.get(node.op, (0, 0.0))
        if size > LARGEST_ARGUMENTS or (size >= slow_size and limit_s <= slow_s):
            return None
        try:
            if not is_trusted(scope, node, arguments, known) or names_with_nan(arguments):
                return None
            with limited_to(limit_s):
                results = self.corrected(scope, node, arguments, known)
            self.has_answered.add(node)
            return results
        except TooSlow:
            self.slow[node.op] = size, limit_s
        except Exception:  # it lacks this form of the operator
            pass
        return None

    def correcting(self, plain: Plain, limit_s: float) -> Method:
        """The plain CPU's results, as far as the reference has nothing to say against them."""

        def results(scope: Scope, node: PlacedNode, arguments: Values) -> Values:
            known = plain.alone(scope, node, arguments)
            return self.opinion(scope, node, arguments, known, limit_s) or known

        return results

    def valid_results(
        self, scope: Scope, node: PlacedNode, arguments: Values, limit_s: float
    ) -> Values:
        """With no result of the runtime's to go by. Raises unless the specification allows it."""
        try:
            with limited_to(limit_s):
                results = self.run(scope, node, arguments)
        except TooSlow:
            raise TimeoutError from None
        if not is_trusted(scope, node, arguments, results):
            raise NotImplementedError
        # It is lenient about shapes, which the specification's own inference is not.
        small = {n: v for n, v in arguments.items() if np.asarray(v).size <= SMALL_CONSTANT}
        weights = [numpy_helper.from_array(np.asarray(v), n) for n, v in small.items()]
        inputs = [value_info(n, v) for n, v in arguments.items() if n not in small]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.outputs]
        graph = helper.make_graph([node.proto], "node", inputs, outputs, weights)
        inferred = infer_shapes(scope.model_of(graph, False), check_type=True, strict_mode=True)
        for info in inferred.graph.output:
            dtype = numpy_dtype(DTYPE_BY_CODE[info.type.tensor_type.elem_type])
            results[info.name] = array = np.asarray(results[info.name]).astype(dtype)
            if declared_shape(info.type) != array.shape:
                raise ValueError("the two disagree on the shape")
        return results

    def evaluate(self, piece: Piece, inputs: Values, limit_s: float) -> Values:
        values = dict(inputs)
        for node in piece.nodes:
            arguments = arguments_of(piece.scope, node, values)
            values |= self.valid_results(piece.scope, node, arguments, limit_s)
        return {name: values[name] for name in piece.outputs}

    def corrected(self, scope: Scope, node: PlacedNode, arguments: Values, known: Values) -> Values:
        own = {n: in_type_of(known[n], v) for n, v in self.run(scope, node, arguments).items()}
        precision = precision_of(scope, [node], [*arguments.values(), *known.values()], False)
        if all(is_close(own[name], value, precision) for name, value in known.items()):
            return own
        wide = widened_arguments(node, arguments)
        exact = self.run(scope, node, wide) if wide else own
        results: Values = {}
        for name, theirs in known.items():
            ours, best = own[name], in_type_of(theirs, exact[name])
            if isinstance(theirs, np.ndarray) and isinstance(best, np.ndarray):
                assert isinstance(ours, np.ndarray)
                sure = is_sure(ours, best, np.asarray(exact[name]), allowance(best, precision))
                if node.op in ("Cast", "CastLike"):
                    sure = sure & fits_in(np.asarray(arguments[node.inputs[0]]), ours)
                ours = best if has_floats(best) else ours
                ours = np.where(sure, ours, theirs) if are_alike(ours, theirs) else ours
            results[name] = ours
        return results

    def run(self, scope: Scope, node: PlacedNode, arguments: Values) -> Values:
        if node.op in POOLS:
            with np.errstate(all="ignore"):
                return {node.outputs[0]: pooled(node, np.asarray(arguments[node.inputs[0]]))}
        names = {name: f"t{n}" for n, name in enumerate((*node.inputs, *node.outputs))}
        fed = {names[name]: value for name, value in arguments.items()}
        if (key := signature(node, arguments)) not in self.evaluators:
            graph = graph_of(node, names, fed)
            self.evaluators[key] = evaluator_class()(graph, opset_for(scope, node))
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results = self.evaluators[key].run(None, read_only(fed))
        arrays = (value if isinstance(value, list) else np.asarray(value) for value in results)
        return dict(zip(node.outputs, arrays, strict=True))


def read_only(values: Values) -> Values:
    views: Values = dict(values)
    for name, value in values.items():
        if isinstance(value, np.ndarray):
            view = views[name] = value.view()
            view.flags.writeable = False
    return views


def in_type_of(known: Value, value: Value) -> Value:
    if not (isinstance(known, np.ndarray) and isinstance(value, np.ndarray)):
        return value
    with np.errstate(all="ignore"):
        return value.astype(known.dtype, copy=False)


def widened_arguments(node: PlacedNode, arguments: Values) -> Values | None:
    """In double precision, which shows up both cancellation and integer overflow."""
    if node.op in EXACT or "Quantize" in node.op or node.op.startswith("QLinear"):
        return None
    numbers = node.inputs if node.op in OVERFLOWING else node.inputs[: node.op.startswith(SUMMING)]
    scales = node.inputs[1:] if node.op in ("Resize", "Upsample", "Range") else ()
    return {
        name: np.asarray(value, np.float64)
        if name in numbers or (has_floats(value) and name not in scales)
        else value
        for name, value in arguments.items()
    }


def is_sure(ours: Array, best: Array, exact: Array, allowed: Array) -> Array:
    if not are_alike(ours, best):
        raise ValueError("even its shape depends on the precision")
    if has_floats(ours):
        return np.asarray(np.isfinite(best) & (gap_between(best, ours) <= 4 * allowed))
    if has_floats(exact):  # integers, which may have overflowed
        return np.asarray(np.abs(exact - ours) < 1 + 1e-12 * np.abs(exact))
    return np.asarray(ours == best)


@contextmanager
def limited_to(seconds: float) -> Iterator[None]:
    """Some of its operators loop in Python for minutes, and have no way to be stopped."""
    thread, lock, running = ctypes.c_ulong(threading.get_ident()), threading.Lock(), [True]
    evaluator_class()
    raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc

    def expire() -> None:
        with lock:
            if running:
                raise_in(thread, ctypes.py_object(TooSlow))

    (timer := threading.Timer(seconds, expire)).start()
    try:
        yield
    finally:
        with lock:
            running.clear()
        timer.cancel()
