"""Sort inputs by their shape or size, so that latency can be given for each."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stress.samples.decoding import Decoder
from stress.samples.streams import Stream
from stress.schema.facts import TensorSpec
from stress.schema.messages import ENCODER, PROMPT
from stress.schema.units import show_shape
from stress.tensors.differences import tensors_in
from stress.tensors.types import Values, shapes_of

MOST_SHAPES, BANDS = 16, 4


class ShapeClasses(NamedTuple):
    labels: tuple[str, ...]
    classify: Callable[[Values, int], int]  # from a sample and the number of one of its steps


def shape_classes(
    anchors: Sequence[Values], specs: Sequence[TensorSpec], ranges: dict[str, tuple[int, int]]
) -> ShapeClasses | None:
    """None if all inputs have one shape."""
    for spec in specs:
        for axis, dim in enumerate(spec.shape or ()):
            if isinstance(dim, str) and dim in ranges and not spec.containers:
                return bands(
                    f"{dim} {{}} to {{}}", *ranges[dim], partial(length_along, spec.name, axis)
                )
    shapes = list(dict.fromkeys(map(shapes_of, anchors)))
    if len(shapes) == 1:
        return None
    if len(shapes) > MOST_SHAPES:
        sizes = list(map(elements_in, anchors))
        return bands("{:,} to {:,} elements", min(sizes), max(sizes), elements_in)
    # The first inputs whose shapes tell the samples apart name them.
    shown: list[int] = []
    for position in range(len(specs)):
        if count_kinds(shapes, [*shown, position]) > count_kinds(shapes, shown):
            shown.append(position)
    labels = (", ".join(f"{specs[n].name} {show_shape(each[n])}" for n in shown) for each in shapes)
    return ShapeClasses(tuple(labels), lambda inputs, _: shapes.index(shapes_of(inputs)))


def stream_classes(
    stream: Stream, anchors: Sequence[Values], ranges: dict[str, tuple[int, int]]
) -> ShapeClasses | None:
    """By the shapes of a chunk."""
    first = partial(stream.inputs, number=0, given={}, got={})
    found = shape_classes(list(map(first, anchors)), stream.wiring.sample_inputs, ranges)
    return found and found._replace(classify=lambda sample, _: found.classify(first(sample), 0))


def context_classes(decoder: Decoder, anchors: Sequence[Values]) -> ShapeClasses:
    """The encoder, the prompt, and then bands of context lengths."""
    lengths = [decoder.context(sample, decoder.first) for sample in anchors]
    shortest, longest = min(lengths), max(lengths)
    prompt = f"prompt of {shortest:,}{f' to {longest:,}' * (shortest < longest)} tokens"
    high = max(shortest + 1, longest + decoder.wiring.steps - decoder.first - 1)
    labels, starts = band_labels("context {:,} to {:,}", shortest + 1, high)

    def classify(sample: Values, number: int) -> int:
        if number <= decoder.first:
            return PROMPT if number == decoder.first else ENCODER
        return PROMPT + max(1, bisect_right(starts, decoder.context(sample, number)))

    return ShapeClasses(("encoder", prompt, *labels), classify)


def band_labels(label: str, low: int, high: int) -> tuple[tuple[str, ...], list[int]]:
    starts = sorted({low + (high + 1 - low) * band // BANDS for band in range(BANDS)})
    ends = pairwise([*starts, high + 1])
    return tuple(label.format(start, after - 1) for start, after in ends), starts


def bands(label: str, low: int, high: int, size: Callable[[Values], int]) -> ShapeClasses:
    labels, starts = band_labels(label, low, high)
    return ShapeClasses(labels, lambda inputs, _: max(0, bisect_right(starts, size(inputs)) - 1))


def count_kinds(shapes: Sequence[tuple[object, ...]], positions: list[int]) -> int:
    return len({tuple(each[position] for position in positions) for each in shapes})


def length_along(name: str, axis: int, inputs: Values) -> int:
    return int(np.asarray(inputs[name]).shape[axis])


def elements_in(inputs: Values) -> int:
    return sum(array.size for array in tensors_in(inputs))
