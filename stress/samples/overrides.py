"""Apply the user's shapes, dimensions and batch size to what the model declares."""

from collections.abc import Collection

import numpy as np
from msgspec.structs import replace

from stress.schema.errors import InputError, suggest
from stress.schema.facts import Dim, TensorSpec
from stress.schema.plan import ModelPlan
from stress.schema.units import show_shape
from stress.tensors.conform import fits

Specs = tuple[TensorSpec, ...]


def unused_names(
    model: ModelPlan, specs: Specs, from_files: Collection[str] = ()
) -> dict[str, str]:
    """Overrides that match nothing here, each with the message to give if no model takes it."""
    tensors = [spec.name for spec in specs]
    dims = sorted({dim for spec in specs for dim in spec.shape or () if isinstance(dim, str)})
    unused = {
        name: f"there is no input named {name!r}. {suggest(name, tensors)}"
        for name in (*model.shapes, *model.ranges, *model.constants)
        if name not in tensors
    }
    unused |= {
        name: f"{name!r} has both a file and --constant or --range. Keep one."
        for name in (*model.ranges, *model.constants)
        if name in from_files
    }
    return unused | {
        name: f"there is no dynamic dimension named {name!r}. {suggest(name, dims)}"
        for name in model.dims
        if name not in dims
    }


def variants(model: ModelPlan, specs: Specs) -> list[Specs]:
    """The inputs as the user sized them: once for each set of shapes that the run rotates."""
    absent = unused_names(model, specs)
    lists = [
        len(sizes) for n, sizes in (*model.shapes.items(), *model.dims.items()) if n not in absent
    ]
    return [variant(model, specs, turn) for turn in range(max(lists, default=1))]


def draw_sizes(model: ModelPlan, rng: np.random.Generator) -> tuple[tuple[int, ...], int]:
    """A size in each --dim range, and a turn among the shapes that are listed."""
    ranges = model.dim_ranges.values()
    sizes = tuple(int(rng.integers(low, high, endpoint=True)) for low, high in ranges)
    return sizes, int(rng.integers(max(map(len, (*model.dims.values(), *model.shapes.values())))))


def variant_of_sizes(model: ModelPlan, specs: Specs, sizes: tuple[int, ...], turn: int) -> Specs:
    drawn = {name: (size,) for name, size in zip(model.dim_ranges, sizes, strict=True)}
    return variant(replace(model, dims=model.dims | drawn), specs, turn)


def has_ranges(model: ModelPlan, specs: Specs) -> bool:
    return bool(model.dim_ranges.keys() - unused_names(model, specs).keys())


def variant(model: ModelPlan, specs: Specs, turn: int) -> Specs:
    shapes = {name: each[turn % len(each)] for name, each in model.shapes.items()}
    dims = {name: each[turn % len(each)] for name, each in model.dims.items()}
    sized = with_shapes(specs, shapes, dims)
    if model.batch is None:
        return sized
    batched = tuple(with_batch(spec, batch_axis(spec, sized), model.batch) for spec in sized)
    leading = {spec.shape[0] for spec in sized if spec.shape}
    if batched == sized and model.batch != 1 and leading != {model.batch}:
        found = ", ".join(f"{spec.name} {show_shape(spec.shape)}" for spec in sized)
        raise InputError(
            f"it cannot take a batch of {model.batch}: no batch dimension is dynamic ({found}). "
            "Drop the batch size, or export the model with a dynamic one."
        )
    return with_shapes(batched, {}, named_sizes(sized, [spec.shape for spec in batched]))


def with_shapes(specs: Specs, shapes: dict[str, tuple[int, ...]], dims: dict[str, int]) -> Specs:
    """Fix these tensors' shapes, and each named dimension wherever else it appears."""
    for spec in specs:
        if spec.name in shapes and not fits(shapes[spec.name], spec):
            raise InputError(
                f"{spec.name!r}: expected shape {show_shape(spec.shape)}, found "
                f"{show_shape(shapes[spec.name])}. Change only its dynamic dimensions."
            )
    sizes = dims | named_sizes(specs, [shapes.get(spec.name) for spec in specs])

    def sized(spec: TensorSpec) -> tuple[Dim, ...] | None:
        if spec.name in shapes or spec.shape is None:
            return shapes.get(spec.name)
        return tuple(sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in spec.shape)

    return tuple(replace(spec, shape=sized(spec)) for spec in specs)


def named_sizes(specs: Specs, shapes: list[tuple[Dim, ...] | None]) -> dict[str, int]:
    return {
        dim: size
        for spec, shape in zip(specs, shapes, strict=True)
        for dim, size in zip(spec.shape or (), shape or (), strict=False)
        if isinstance(dim, str) and isinstance(size, int)
    }


def with_batch(spec: TensorSpec, axis: int | None, batch: int) -> TensorSpec:
    if axis is None or spec.shape is None:
        return spec
    return replace(spec, shape=(*spec.shape[:axis], batch, *spec.shape[axis + 1 :]))


def batch_axis(spec: TensorSpec, specs: Specs) -> int | None:
    """The dynamic dimension that is called a batch, or else leads and is not called a length."""
    labels = [dim.lower() if isinstance(dim, str) else "" for dim in spec.shape or ()]
    for axis, label in enumerate(labels):
        if "batch" in label:
            return axis
    if not spec.shape:
        return None
    if isinstance(spec.shape[0], int):
        # Recurrent state is layers x batch x width, and must follow the first input's batch.
        is_state = [isinstance(dim, int) for dim in spec.shape] == [True, False, True]
        follows = spec.name != specs[0].name and batch_axis(specs[0], specs) is not None
        if not (is_state and follows):
            return None
        shared = spec.shape[1] is not None and spec.shape[1] in (specs[0].shape or ())
        return None if shared else 1
    is_length = any(word in labels[0] for word in ("seq", "time", "len", "frame", "height"))
    if is_length or labels[0] in ("t", "h"):
        return 1 if len(labels) == 3 and spec.shape[1] is None else None
    return 0
