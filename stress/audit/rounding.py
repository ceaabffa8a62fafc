"""Tell a wrong answer from rounding, however much a model amplifies that.

A plain allowance settles most cases. For the rest, the piece is computed again with noise somewhat
above rounding in every inexact node, and what that noise can move is allowed too.
"""

import itertools
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from stress.audit.noise import NOISE_BY_TYPE, has_floats, unrounded, with_noise
from stress.audit.plain import Method, Plain
from stress.graph.pieces import Piece, PlacedNode, Scope
from stress.schema.facts import Difference
from stress.tensors.differences import difference, gaps, leaves, same_bits
from stress.tensors.types import Array, Value, Values, dtype_name, is_float, shapes_of

FLOOR = 1e-6  # absolute: functions such as Sigmoid are approximated to about a tenth of it
HUGE = 1e30  # values beyond this are masks, and say nothing about a tensor's scale
NOISE_PAIRS, NOISE_MARGIN = 3, 3.0
DENSE = 0.02  # noise that moves this share of a tensor could have moved any of it
SUMS = ("Reduce", "CumSum", "GlobalAveragePool", "GlobalLpPool")


class Precision(NamedTuple):
    relative: float  # the plain allowance
    noise: float


SINGLE = Precision(1e-3, NOISE_BY_TYPE["float32"])
HALF = Precision(2e-2, NOISE_BY_TYPE["float16"])  # also what devices use by default, as TF32
EIGHT_BITS = Precision(8e-2, 1e-2)  # bfloat16, and products with low-bit weights

NARROW_FLOATS = {TensorProto.FLOAT16: HALF, TensorProto.BFLOAT16: EIGHT_BITS}


class Dispute(NamedTuple):
    differences: list[Difference]
    expected: Values
    actual: Values
    allowed: dict[str, Array]  # the gap for each element of each tensor output


def precision_of(
    scope: Scope, nodes: Iterable[PlacedNode], tensors: Iterable[Value], on_device: bool
) -> Precision:
    found, largest = HALF if on_device else SINGLE, 0
    for tensor in tensors:
        if isinstance(tensor, np.ndarray) and is_float(name := dtype_name(tensor.dtype)):
            own = SINGLE if tensor.itemsize > 2 else HALF if name == "float16" else EIGHT_BITS
            found, largest = max(found, own), max(largest, tensor.size)
    for node in nodes:
        if node.op == "Cast" and node.attribute("to") in NARROW_FLOATS:
            found = max(found, NARROW_FLOATS[node.attribute("to")])
        if is_quantized_on_one_side(scope, node):
            found = EIGHT_BITS  # the runtime then quantizes the other side too, by design
        if node.op in ("DFT", "STFT"):  # each bin's error follows the largest bin
            found = max(found, found._replace(relative=HALF.relative))
        if node.op.startswith(SUMS):  # a running sum drifts with its length
            found = max(found, found._replace(relative=min(0.1, largest * 1e-8)))
    return found


def is_quantized_on_one_side(scope: Scope, node: PlacedNode) -> bool:
    if node.op not in ("MatMul", "Gemm", "Conv", "ConvTranspose"):
        return node.op == "MatMulNBits"
    makers = (getattr(scope.producers.get(name), "op", "") for name in node.proto.input[:2])
    data, weights = (maker == "DequantizeLinear" for maker in makers)
    return data != weights and (data or node.op in ("MatMul", "Gemm"))


def allowance(expected: Array, precision: Precision, steps: int = 0) -> Array:
    """Where the expected value is not finite, the mathematics has no answer to hold anyone to."""
    if not is_float(dtype_name(expected.dtype)):
        return np.full(expected.shape, steps, np.float32)
    with np.errstate(all="ignore"):
        size = np.abs(expected.astype(np.float32 if expected.itemsize < 8 else np.float64))
        usual = size < HUGE
        typical = size.sum(where=usual, dtype=np.float64) / max(1, np.count_nonzero(usual))
        allowed = precision.relative * (size + size.dtype.type(typical)) + FLOOR
    return np.asarray(np.where(np.isfinite(size), allowed, np.inf))


def gap_between(expected: Array, actual: Array) -> Array:
    if expected.dtype.hasobject or expected.dtype == bool:
        return np.asarray(expected != actual).astype(np.float32)
    if expected.dtype == np.float32:
        with np.errstate(all="ignore"):
            if np.isfinite(gap := np.abs(actual - expected)).all():
                return np.asarray(gap)
    return gaps(expected.reshape(-1), actual.reshape(-1))[0].reshape(expected.shape)


def are_alike(one: Array, other: Array) -> bool:
    return (one.shape, one.dtype) == (other.shape, other.dtype)


def is_close(expected: Value, actual: Value, precision: Precision, steps: int = 0) -> bool:
    if same_bits(expected, actual):
        return True
    wanted, got = dict(leaves("", expected)), dict(leaves("", actual))
    return wanted.keys() == got.keys() and all(
        are_alike(array, got[label])
        and (gap_between(array, got[label]) <= allowance(array, precision, steps)).all()
        for label, array in wanted.items()
    )


def relative_error(expected: Value, actual: Value) -> float:
    """In the L2 norm, and at most 1."""
    if same_bits(expected, actual) or not isinstance(expected, np.ndarray):
        return 0.0
    if not isinstance(actual, np.ndarray) or not are_alike(expected, actual):
        return 1.0
    if expected.dtype.hasobject:
        return float(np.mean(expected != actual))
    with np.errstate(all="ignore"):
        wanted = expected.astype(np.float32)
        usual = np.abs(wanted) < HUGE
        gap, size = gap_between(expected, actual)[usual], np.linalg.norm(wanted[usual])
        return float(np.fmin(1.0, np.linalg.norm(gap) / max(float(size), FLOOR)))


class Judge:
    def __init__(self, plain: Plain, on_device: bool) -> None:
        self.plain, self.on_device = plain, on_device
        # Their results differed, and rounding changes shapes in them: neither right nor wrong.
        self.undecided: set[PlacedNode] = set()

    def on_cpu(self) -> "Judge":
        return Judge(self.plain, False)

    def dispute(
        self,
        piece: Piece,
        inputs: Values,
        expected: Values,
        actual: Values,
        method: Method | None = None,
    ) -> Dispute | None:
        """None if `actual` is not shown to be beyond rounding of `expected`, from `method`."""
        tensors = [*inputs.values(), *expected.values()]
        precision = precision_of(piece.scope, piece.nodes, tensors, self.on_device)
        if all(is_close(value, actual[name], precision) for name, value in expected.items()):
            return None
        # Each run can only excuse more, and one of a whole model may take a minute.
        weigh = partial(self.beyond_noise, piece, expected, actual, precision)
        runs = [] if method else [expected]
        try:
            for each in with_and_without_noise(method or self.plain.alone, precision)[len(runs) :]:
                runs.append(self.plain.evaluate(piece, inputs, each))
                if len(runs) > 1 and not weigh(runs):
                    return None
        except Exception:  # noise made a node fail
            return weigh([])
        if precision != SINGLE:  # the runtime may keep more bits between nodes than they say
            with suppress(Exception):
                wide = partial(unrounded, method or self.plain.alone)
                runs.append(self.plain.evaluate(piece, inputs, wide))
        return weigh(runs)

    def beyond_noise(
        self,
        piece: Piece,
        expected: Values,
        actual: Values,
        precision: Precision,
        runs: list[Values],
    ) -> Dispute | None:
        """The first of the `runs` has no noise."""
        far = [name for name, v in expected.items() if not is_close(v, actual[name], precision)]
        found: list[Difference] = []
        allowed: dict[str, Array] = {}
        for name, value in expected.items():
            wanted, got = dict(leaves(name, value)), dict(leaves(name, actual[name]))
            results = [dict(leaves(name, run[name])) for run in runs]
            if len({(*each, shapes_of(dict(each))) for each in results}) != 1:
                allowed |= {label: np.full(array.shape, np.inf) for label, array in wanted.items()}
                upstream = piece.scope.leading_to([name]) if name in far else ()
                self.undecided.update(piece.members.keys() & upstream)
            elif wanted.keys() != got.keys():
                found += filter(None, [difference(name, value, actual[name], None)])
            else:
                for label, array in wanted.items():
                    own = [each[label] for each in results if label in each]
                    allowed[label] = allowing_noise(array, own, precision)
                    found += filter(None, [beyond(label, array, got[label], allowed[label])])
        return Dispute(found, expected, actual, allowed) if found else None


def with_and_without_noise(method: Method, precision: Precision) -> list[Method]:
    seeds = itertools.product(range(NOISE_PAIRS), (1, -1))
    return [method, *(partial(with_noise, method, precision.noise, *seed) for seed in seeds)]


def allowing_noise(expected: Array, runs: list[Array], precision: Precision) -> Array:
    allowed = allowance(expected, precision)
    if not runs or not are_alike(expected, runs[0]):
        return allowed
    with np.errstate(all="ignore"):
        runs = [run.astype(expected.dtype) for run in runs]
    moved = np.maximum.reduce([gap_between(runs[0], run) for run in runs[1:]])
    # Quantized values are graded too. A class, a position or a truth value has no "near".
    is_graded = has_floats(expected) or (expected.itemsize <= 2 and expected.dtype != bool)
    is_large = (moved > allowed / 4) & np.isfinite(moved)
    if np.count_nonzero(is_large) > DENSE * moved.size and is_graded:
        moved = np.maximum(moved, np.max(moved, where=is_large, initial=0))
    if not is_graded:
        moved = np.where(moved > 0, np.inf, 0)
    return np.asarray(allowed + NOISE_MARGIN * moved)


def beyond(name: str, expected: Array, actual: Array, allowed: Array) -> Difference | None:
    if not are_alike(expected, actual):
        is_unstable = allowed.size and np.isinf(allowed).all()
        return None if is_unstable else difference(name, expected, actual, None)
    wrong = gap_between(expected, actual) > allowed
    return difference(name, expected, np.where(wrong, actual, expected), None)
