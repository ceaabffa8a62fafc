"""Sizes for the dimensions that the model and the user leave open."""

from typing import NamedTuple

from stress.graph.hints import Hints
from stress.samples.overrides import Specs, batch_axis
from stress.schema.facts import TensorSpec
from stress.schema.plan import Shape
from stress.tensors.types import is_float

# Each ladder starts with realistic work, then covers the usual minimum and multiple-of rules.
SIDES = (224, 256, 512, 64, 384, 320, 640, 32, 28, 299, 96, 48, 1024, 16, 8, 4, 2, 1)
LENGTHS = (128, 64, 32, 16, 512, 256, 100, 77, 1024, 3000, 96, 48, 12, 8, 4, 3, 2, 1)
SIGNALS = (16000, 512, 256, 1024, 1536, 4096, 32000, 48000, 480000, 128, 64, 32, 16, 8, 4, 3, 2, 1)
VOLUMES = (32, 64, 16, 96, 128, 112, 48, 24, 80, 160, 40, 20, 12, 8, 4, 3, 2, 1)
ANY_RANK: tuple[Shape, ...] = ((1, 128), (1, 3, 224, 224), (128,), (1, 128, 128), (16, 16), ())
REALISTIC, TINY = range(14), range(14, 18)


class Sizing(NamedTuple):
    rung: int
    # Where inputs' unrelated dimensions get the same size, these try the other readings.
    reading: int


READINGS = (AS_NAMED, OTHERS_ARE_ONE, ONE_TOKEN) = range(3)


def choose_shapes(specs: Specs, hints: dict[str, Hints], sizing: Sizing) -> dict[str, Shape]:
    named: dict[str, int] = {}
    for spec in specs:
        for axis, size in hints[spec.name].fixed_axes.items():
            if spec.shape and axis < len(spec.shape) and isinstance(spec.shape[axis], str):
                named[str(spec.shape[axis])] = size
    shapes: dict[str, Shape] = {}
    # Matrices say best what a shared name means, and totals depend on everything else.
    for spec in sorted(specs, key=lambda s: (has_total(s), len(s.shape or ()) < 2)):
        if spec.shape is None:
            shapes[spec.name] = ANY_RANK[sizing.rung % len(ANY_RANK)]
            continue
        sizes = []
        for axis, dim in enumerate(spec.shape):
            if isinstance(dim, int):
                size = dim
            elif is_total(dim) or (dim is None and axis == 1 and masks_a_cache(spec, specs)):
                size = tokens(specs, shapes) + cached_tokens(specs, shapes)
            else:
                size = open_size(spec, axis, specs, hints[spec.name], sizing)
            sizes.append(named.setdefault(dim, size) if isinstance(dim, str) else size)
        shapes[spec.name] = tuple(sizes)
    return shapes


def open_size(spec: TensorSpec, axis: int, specs: Specs, hints: Hints, sizing: Sizing) -> int:
    assert spec.shape is not None
    rank, label = len(spec.shape), str(spec.shape[axis] or "").lower()
    rung, leads = sizing.rung, spec is specs[0]
    if fixed := hints.fixed_axes.get(axis) or hints.fixed_axes.get(axis - rank):
        return fixed
    if axis in hints.usual_axes and (rung == 0 or not is_float(spec.dtype)):
        return hints.usual_axes[axis]
    if hints.is_time_major:
        return 1 if axis == 1 else LENGTHS[rung]
    if axis == batch_axis(spec, specs) and (rank > 1 or "batch" in label or is_length(spec, hints)):
        return 1
    if is_cache(spec) and "encoder" not in label:
        return 0 if sizing.reading == OTHERS_ARE_ONE else max(1, LENGTHS[rung] // 4)
    if is_cache(spec):
        return LENGTHS[rung]
    if sizing.reading == OTHERS_ARE_ONE and not leads and not any(map(is_cache, specs)):
        return 1
    if sizing.reading == ONE_TOKEN and any(map(is_cache, specs)) and "encoder" not in label:
        return 1
    if "chan" in label or (rank == 4 and axis == 1 and spec.shape[3] not in (1, 3, 4)):
        return (3, 1)[rung % 2]
    if rank >= 4 or any(word in label for word in ("height", "width")):
        return (VOLUMES if rank > 4 else SIDES)[rung]
    is_waveform = is_float(spec.dtype) and axis == rank - 1 and hints.is_signal
    return (SIGNALS if is_waveform and (rank < 3 or spec.shape[1] == 1) else LENGTHS)[rung]


def is_length(spec: TensorSpec, hints: Hints) -> bool:
    vector = "int" in spec.dtype and len(spec.shape or ()) <= 1
    return vector and (hints.is_length or "len" in spec.name.lower())


def is_cache(spec: TensorSpec) -> bool:
    named = any(word in spec.name.lower() for word in ("past", "cache"))
    named = named or any("past" in str(dim) and not is_total(dim) for dim in spec.shape or ())
    return named and len(spec.shape or ()) >= 3


def is_total(dim: object) -> bool:
    return isinstance(dim, str) and ("total" in dim or ("past" in dim and "+" in dim))


def masks_a_cache(spec: TensorSpec, specs: Specs) -> bool:
    return "mask" in spec.name.lower() and len(spec.shape or ()) == 2 and any(map(is_cache, specs))


def has_total(spec: TensorSpec) -> bool:
    return "mask" in spec.name.lower() or any(map(is_total, spec.shape or ()))


def tokens(specs: Specs, shapes: dict[str, Shape]) -> int:
    """How many new positions one inference takes."""
    fed = [s.name for s in specs if len(shapes.get(s.name, ())) > 1 and not is_cache(s)]
    return shapes[fed[0]][1] if fed else LENGTHS[0]


def cached_tokens(specs: Specs, shapes: dict[str, Shape]) -> int:
    for spec in filter(is_cache, specs):
        if shape := shapes.get(spec.name):
            dims = spec.shape or ()
            dynamic = [
                a
                for a, d in enumerate(dims)
                if not isinstance(d, int) and a != batch_axis(spec, specs)
            ]
            return shape[dynamic[-1] if dynamic else -2]
    return 0
