"""Where `onnx.reference` has earned a say. `benchmarks/reference_evidence.py` is the evidence."""

import numpy as np

from stress.audit.noise import EXACT
from stress.audit.pooling import windows
from stress.graph.pieces import PlacedNode, Scope
from stress.tensors.types import Array, Values

ALWAYS = """
    Abs Acos Acosh Add AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh BitCast BitShift
    BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow Ceil Celu CenterCropPad Clip Col2Im
    Compress Concat ConstantOfShape Conv ConvInteger Cos Cosh CumProd CumSum DFT DeformConv
    DepthToSpace DequantizeLinear Det Div DynamicQuantizeLinear Einsum Elu Equal Erf Exp Expand
    EyeLike Flatten Floor Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalLpPool
    GlobalMaxPool Greater GreaterOrEqual GroupNormalization HammingWindow HannWindow HardSigmoid
    HardSwish Identity InstanceNormalization IsInf IsNaN LRN LayerNormalization LeakyRelu Less
    LessOrEqual LinearAttention Log LpNormalization MatMul MatMulInteger Max Mean
    MeanVarianceNormalization Min Mish Mod Mul Neg NonMaxSuppression NonZero Not Or PRelu Pad Pow
    QLinearConv QLinearMatMul RMSNormalization Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu
    Reshape ReverseSequence RotaryEmbedding Round STFT Selu Shape Shrink Sigmoid Sign Sin Sinh
    Size Softplus Softsign SpaceToDepth Split SplitToSequence Sqrt Squeeze StringConcat Sub Sum
    Swish Tan Tanh ThresholdedRelu Tile Transpose Trilu Unique Unsqueeze Where Xor
"""
TRUSTED = set(ALWAYS.split())
TAKE_INFINITY = ("Add", "Sub", "Softmax")  # as masks
# Its early forms of these are missing or wrong, and the later ones mean the same.
EVALUATED_AT_OPSET = {"BatchNormalization": 15, "DequantizeLinear": 21, "QuantizeLinear": 21}


def opset_for(scope: Scope, node: PlacedNode) -> dict[str, int]:
    return {"": max(scope.opset, EVALUATED_AT_OPSET.get(node.op, 0))}


def is_trusted(scope: Scope, node: PlacedNode, arguments: Values, results: Values) -> bool:
    if node.proto.domain not in ("", "ai.onnx") or scope.opset < 7:
        return False
    if not all(isinstance(value, np.ndarray) for value in arguments.values()):
        return False
    if not isinstance(results[node.outputs[0]], np.ndarray):
        return False
    given = [np.asarray(arguments.get(name, ())) for name in node.proto.input]
    result = np.asarray(results[node.outputs[0]])
    has_infinity = any(each.dtype.kind == "f" and np.isinf(each).any() for each in given)
    if has_infinity and node.op not in EXACT and node.op not in TAKE_INFINITY:
        return False
    match node.op:
        case "QuantizeLinear":  # it saturates only after a cast to int32
            return bool(np.abs(given[0]).max(initial=0) < 1e9 * float(np.abs(given[1]).min()))
        case "Softmax" | "LogSoftmax" | "Hardmax":  # earlier opsets flatten from the axis on
            return scope.opset >= 13 or node.attribute("axis", 1) in (-1, given[0].ndim - 1)
        case "Cast" | "CastLike":
            return is_specified_cast(given[0], result)
        case "Resize":
            rounds = result.dtype.kind != "f" and node.attribute("mode", b"nearest") != b"nearest"
            return scope.opset >= 11 and not rounds and has_exact_ratios(node, given, result)
        case "MaxPool" | "AveragePool" | "LpPool":
            return is_specified_pooling(scope, node, given[0], result)
        case "ConvTranspose":
            return not node.attribute("output_shape") and node.attribute("group", 1) == 1
        case "TopK":
            return bool(node.attribute("sorted", 1))
        case "Slice":  # numpy does not clamp a start before the first element, going backwards
            return len(given) < 5 or bool(
                (given[4] > 0).all()
                or (given[1] >= -1).all()
                or (given[1] >= -min(given[0].shape)).all()
            )
        case "GridSample":
            return b"cubic" not in node.attribute("mode", b"")
        case "ScatterElements" | "ScatterND":
            return has_one_answer(node, given)
        case "OneHot":
            return given[0].dtype.kind in "iu"
        case "BatchNormalization":
            return len(node.outputs) == 1 and node.attribute("spatial", 1) == 1
        case "LSTM" | "GRU" | "RNN":
            return is_simple_recurrence(node)
    return node.op in TRUSTED


def is_specified_cast(source: Array, result: Array) -> bool:
    """Text and the narrowest types are written and rounded in more than one way."""
    return (
        source.dtype.kind in "biuf" and result.dtype.kind in "biuf" and result.dtype.isbuiltin == 1
    )


def is_specified_pooling(scope: Scope, node: PlacedNode, x: Array, result: Array) -> bool:
    rounds_up = node.attribute("ceil_mode")
    if node.attribute("auto_pad", b"NOTSET") != b"NOTSET":
        return len(node.outputs) == 1 and not (rounds_up or any(node.attribute("pads", ())))
    # Only opset 22 says whether a last window that starts in the padding counts.
    sizes = tuple(len(positions) for positions, _ in windows(node, x.shape))
    return len(node.outputs) == 1 and (
        not rounds_up or scope.opset >= 22 or sizes == result.shape[2:]
    )


def has_exact_ratios(node: PlacedNode, given: list[Array], result: Array) -> bool:
    """Otherwise rounding decides a size, or which of two pixels is nearest."""
    if not result.size:
        return False
    ratios = np.divide(result.shape, given[0].shape)
    scales = given[2] if len(given) > 2 else np.zeros(0)
    if scales.size and not np.allclose(scales, ratios[node.attribute("axes", slice(None))], 1e-6):
        return node.attribute("coordinate_transformation_mode", b"half_pixel") in (
            b"half_pixel",
            b"asymmetric",
        ) and (node.attribute("mode", b"nearest") != b"nearest" or is_dyadic(scales))
    if node.attribute("mode", b"nearest") != b"nearest":
        return True
    return (
        is_dyadic(ratios) and node.attribute("coordinate_transformation_mode") != b"align_corners"
    )


def is_dyadic(ratios: Array) -> bool:
    return bool((ratios * 64 == np.rint(ratios * 64)).all())


def has_one_answer(node: PlacedNode, given: list[Array]) -> bool:
    """With no reduction, the order of two updates to one place is not specified."""
    if (reduction := node.attribute("reduction", b"none")) != b"none":
        return reduction in (b"add", b"mul", b"max", b"min")
    return not has_repeated_targets(node, given[0], given[1])


def has_repeated_targets(node: PlacedNode, data: Array, indices: Array) -> bool:
    if node.op == "ScatterND":
        places = indices.reshape(-1, indices.shape[-1]) % data.shape[: indices.shape[-1]]
        return len(np.unique(places, axis=0)) < len(places)
    axis = node.attribute("axis", 0)
    return bool((np.diff(np.sort(indices % data.shape[axis], axis), axis=axis) == 0).any())


def is_simple_recurrence(node: PlacedNode) -> bool:
    """It ignores lengths, directions and these attributes."""
    ignored = ("activations", "clip", "input_forget", "activation_alpha", "activation_beta")
    has_lengths = any(node.proto.input[4:5])
    is_forward = node.attribute("direction", b"forward") == b"forward"
    return is_forward and not has_lengths and not any(map(node.attribute, ignored))
