"""Inputs at the edges of what a model may be given. What the user has fixed stays as it is."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from stress.graph.hints import Hints
from stress.samples.overrides import Specs
from stress.samples.recipes import INTEGER_GUESSES, Guess, RecipeBuilder
from stress.samples.shapes import is_total
from stress.samples.source import SampleSource
from stress.schema.errors import InputError
from stress.schema.facts import Dim, Fill, Origin, Recipe, TensorSpec, varies
from stress.schema.units import MB
from stress.tensors.types import Array, Values, dtype_name, integer_limits, is_float, is_integer

LARGEST_INPUT = 16 * MB
MOST_DIMENSIONS = 4  # that are varied one by one
Draw = Callable[[np.random.Generator, tuple[int, ...]], Array]
FLOATS: dict[str, Draw] = {
    "values around 0": lambda rng, shape: rng.normal(0, 2, shape),
    "a mean of 30,000": lambda rng, shape: rng.normal(30_000, 1, shape),
    "large magnitudes": lambda rng, shape: rng.normal(0, 3000, shape),
    "negative values": lambda rng, shape: -rng.uniform(0.1, 8, shape),
    "ties, zeros and halves": lambda rng, shape: rng.integers(-6, 7, shape) / 2,
    "a mean of 1,000": lambda rng, shape: rng.normal(1000, 1, shape),
    "mixed magnitudes": lambda rng, shape: rng.normal(size=shape) * 10 ** rng.uniform(-4, 3, shape),
    "a mean of -300": lambda rng, shape: rng.normal(-300, 30, shape),
}


class HardInputs:
    def __init__(self, source: SampleSource, hints: dict[str, Hints], guess: Guess) -> None:
        self.source, self.guess = source, guess
        self.hints = {name: each._replace(steps=0, is_state=False) for name, each in hints.items()}
        self.specs = source.variants[0]
        self.draws = itertools.count(1000)

    def round(self, number: int) -> Iterator[tuple[str, Values]]:
        """Values and sizes take turns, so that a short audit has some of each."""
        pairs = itertools.zip_longest(self.by_value(number), self.by_size(number))
        cases = filter(None, itertools.chain.from_iterable(pairs))
        return itertools.chain(self.by_control() if number == 0 else (), cases)

    def by_control(self) -> Iterator[tuple[str, Values]]:
        """Other values of the inputs that steer a model lead into its other branches."""
        usual = self.recipe(self.specs)
        controls = [position for position, fill in enumerate(usual) if fill.reason == "control"]
        for position, integers in itertools.product(controls, INTEGER_GUESSES):
            guess = self.guess._replace(integers=integers)
            fill = RecipeBuilder(self.source.model, self.specs, self.hints, guess).recipe(set())[
                position
            ]
            if fill != usual[position]:
                recipe = (*usual[:position], fill, *usual[position + 1 :])
                yield (
                    f"{fill.name} = {fill.values[0]}",
                    self.source.build(Origin(recipe, next(self.draws))),
                )

    def recipe(self, specs: Specs) -> Recipe:
        """Inputs that steer the model keep their values, however small the others get."""
        usual, sized = (
            RecipeBuilder(self.source.model, each, self.hints, self.guess).recipe(set())
            for each in (self.specs, specs)
        )
        return tuple(
            replace(old, shape=new.shape) if old.reason == "control" else new
            for old, new in zip(usual, sized, strict=True)
        )

    def by_value(self, number: int) -> Iterator[tuple[str, Values]]:
        recipe, rng = self.recipe(self.specs), np.random.default_rng([*self.source.key, number])
        free = [fill for fill in recipe if varies(fill) and fill.reason != "--range"]
        for turn, (label, draw) in enumerate(FLOATS.items()):
            values, labels = self.source.build(Origin(recipe, next(self.draws))), {}
            for fill in free:
                usual = np.asarray(values[fill.name])
                if is_float(name := dtype_name(usual.dtype)) and not self.hints[fill.name].is_index:
                    values[fill.name], labels[label] = (
                        np.asarray(draw(rng, usual.shape), usual.dtype),
                        1,
                    )
                elif is_integer(name) and turn < 3 and fill.kind != "choice":
                    values[fill.name] = self.integers(fill, usual, rng, turn)
                    labels[("small integers of both signs", "whole integer ranges")[turn > 0]] = 1
            if labels:
                yield " and ".join(labels), values

    def integers(self, fill: Fill, usual: Array, rng: np.random.Generator, turn: int) -> Array:
        hints, (low, high) = self.hints[fill.name], integer_limits(dtype_name(usual.dtype))
        if hints.is_index or hints.is_size or hints.is_length:
            # Only Gather and its kin count from the end, and the runtime fuses them with others.
            low, high = int(fill.low), int(fill.high)
        elif turn == 0:
            low, high = max(low, -9), min(high, 9)
        drawn = np.asarray(rng.integers(low, high, usual.shape, usual.dtype, endpoint=True))
        if turn == 2:
            ends = np.array([low, high, min(high, low + 1), max(low, high - 1)], usual.dtype)
            drawn = np.where(rng.random(usual.shape) < 0.5, rng.choice(ends, usual.shape), drawn)
        if hints.is_divisor:  # dividing by 0, or the least integer by -1, has no answer
            drawn = np.where((drawn == 0) | (drawn == -1), usual.dtype.type(3), drawn)
        return drawn

    def by_size(self, number: int) -> Iterator[tuple[str, Values]]:
        usual = self.open_dimensions()
        groups = [[dimension] for dimension in list(usual)[:MOST_DIMENSIONS]]
        groups += [list(usual)] if len(usual) > 1 else []
        sizes: list[Callable[[int], int]] = [
            lambda size: 3 + 4 * number,
            lambda size: 1 if number == 0 else 2 ** (number + 1) + 1,
            lambda size: 0 if number == 0 else 2 * number,
            lambda size: size + 32 * number + 1 if size > 1 else 2 + number,
            lambda size: (2 + number) * size if size > 16 else 67 + 62 * number,
        ]
        for size, group in itertools.product(sizes, groups):
            wanted = {dimension: size(usual[dimension]) for dimension in group}
            with suppress(InputError, ValueError):
                recipe = self.recipe(tuple(self.sized(usual | wanted)))
                if (
                    wanted.items() - usual.items()
                    and self.source.recipe_size(recipe) <= LARGEST_INPUT
                ):
                    label = ", ".join(f"{name} = {n}" for name, n in wanted.items())
                    yield label, self.source.build(Origin(recipe, next(self.draws)))

    def open_dimensions(self) -> dict[str, int]:
        """Each with its usual size. One with no name goes by its place."""
        return {
            name_of(spec.name, axis, dim): fill.shape[axis]
            for spec, fill in zip(self.specs, self.recipe(self.specs), strict=True)
            for axis, dim in enumerate(spec.shape or ())
            if self.is_open(spec, axis)
        }

    def is_open(self, spec: TensorSpec, axis: int) -> bool:
        assert spec.shape
        dim, fixed = spec.shape[axis], self.hints[spec.name].fixed_axes
        is_fixed = isinstance(dim, int) or {axis, axis - len(spec.shape)} & fixed.keys()
        return not is_fixed and not is_total(dim)

    def sized(self, sizes: dict[str, int]) -> Iterator[TensorSpec]:
        for spec in self.specs:
            dims = (sizes.get(name_of(spec.name, a, d), d) for a, d in enumerate(spec.shape or ()))
            yield replace(spec, shape=spec.shape and tuple(dims))


def name_of(tensor: str, axis: int, dim: Dim) -> str:
    return dim if isinstance(dim, str) else f"{tensor}[{axis}]"
