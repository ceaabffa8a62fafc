"""Pooling as the specification has it. `onnx.reference` misplaces pads, and loops in Python."""

import itertools
import math

import numpy as np

from stress.graph.pieces import PlacedNode
from stress.tensors.types import Array

POOLS = ("MaxPool", "AveragePool", "LpPool")


def windows(node: PlacedNode, shape: tuple[int, ...]) -> list[tuple[Array, int]]:
    kernel = node.attribute("kernel_shape")
    ones = [1] * len(kernel)
    strides, dilations = node.attribute("strides", ones), node.attribute("dilations", ones)
    return [
        window_positions(node, axis, shape[2 + axis], *sizes)
        for axis, sizes in enumerate(zip(kernel, strides, dilations, strict=True))
    ]


def pooled(node: PlacedNode, x: Array) -> Array:
    kernel, axes = node.attribute("kernel_shape"), windows(node, x.shape)
    shape = (*x.shape[:2], *(len(positions) for positions, _ in axes))
    is_max, power = node.op == "MaxPool", node.attribute("p", 2)
    total, counts = np.full(shape, -np.inf if is_max else 0.0), np.zeros(shape[2:])
    for offset in itertools.product(*map(range, kernel)):
        taken, is_real, is_counted = x, np.asarray(True), np.asarray(True)
        for axis, ((positions, end), n) in enumerate(zip(axes, offset, strict=True)):
            at = positions[:, n]
            along = (-1, *[1] * (len(kernel) - 1 - axis))
            taken = taken.take(at, 2 + axis, mode="clip")
            is_real = is_real & ((at >= 0) & (at < x.shape[2 + axis])).reshape(along)
            is_counted = is_counted & (at < end).reshape(along)
        if is_max:
            np.maximum(total, taken, out=total, where=is_real)
        else:
            term = taken if node.op == "AveragePool" else np.abs(taken, dtype=float) ** power
            np.add(total, term, out=total, where=is_real)
        counts += is_counted if node.attribute("count_include_pad") else is_real
    return total if is_max else total / counts if node.op == "AveragePool" else total ** (1 / power)


def window_positions(
    node: PlacedNode, axis: int, size: int, kernel: int, stride: int, dilation: int
) -> tuple[Array, int]:
    """For each window along one axis, the places that it reads; and where the padding ends."""
    span, mode = (kernel - 1) * dilation + 1, node.attribute("auto_pad", b"NOTSET")
    pads = node.attribute("pads", [])
    before, after = pads[axis :: len(pads) // 2] if pads else (0, 0)
    if mode.startswith(b"SAME"):
        needed = max(0, (math.ceil(size / stride) - 1) * stride + span - size)
        before = needed // 2 if mode == b"SAME_UPPER" else needed - needed // 2
        after = needed - before
    if (room := size + before + after - span) < 0:
        raise ValueError("the window is larger than the padded input")
    count = (math.ceil if node.attribute("ceil_mode") else math.floor)(room / stride) + 1
    starts = np.arange(count) * stride - before
    if node.attribute("ceil_mode"):  # a window that would start in the padding is dropped
        starts = starts[starts < size]
    return starts[:, None] + dilation * np.arange(kernel), size + after
