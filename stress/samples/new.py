"""New inputs. Any one of them can be built from the seed and its number alone.

Drawing each one would cost as much as a small model's call. So, where all have one shape, a batch
is a single pool of values for each tensor, and its inputs are windows that slide over the pools.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from stress.graph.hints import Hints
from stress.samples.draw import draw_value, generator
from stress.samples.overrides import draw_sizes, has_ranges, variant_of_sizes
from stress.samples.recipes import Guess, RecipeBuilder
from stress.samples.source import SampleSource
from stress.schema.facts import BATCH_PLACES, FIRST_NEW, Fill, Origin, Recipe, TensorSpec, varies
from stress.schema.plan import ModelPlan
from stress.tensors.types import ALIGNMENT, Array, Values, integer_limits, numpy_dtype

LONGEST_DRAW = 131_071  # values. A larger pool repeats them, which is ten times as fast
MANY_BITS = 64


class Template(Struct, frozen=True):
    recipe: Recipe
    anchor: int  # the sample that supplies the tensors that come from files


class Blueprint(Struct, frozen=True):
    templates: tuple[Template, ...]
    # Only for a --dim range, where each size needs a recipe of its own.
    model: ModelPlan | None = None
    hints: dict[str, Hints] = {}
    guess: Guess | None = None


def make_blueprint(
    source: SampleSource, origins: Sequence[Origin], hints: dict[str, Hints], guess: Guess | None
) -> bytes:
    """Empty if there is nothing to vary."""
    model, specs = source.model, source.specs
    if model.saved_blueprint or not model.new_inputs:
        return model.saved_blueprint
    if source.info.wiring and source.given:  # their episodes differ in length
        return b""
    templates = {
        (origin.recipe, origin.file_sample): Template(origin.recipe, number)
        for number, origin in reversed(list(enumerate(origins)))
        if not origin.twin and any(map(varies, origin.recipe))
    }
    blueprint = Blueprint(tuple(reversed(templates.values())))
    if has_ranges(model, specs):
        blueprint = replace(blueprint, model=model, hints=hints, guess=guess)
    return msgspec.msgpack.encode(blueprint) if templates or blueprint.model else b""


class NewInputs:
    def __init__(
        self, blueprint: bytes, source: SampleSource, anchor: Callable[[int], Values]
    ) -> None:
        self.blueprint = msgspec.msgpack.decode(blueprint, type=Blueprint)
        self.specs, self.key, self.anchor = source.specs, source.key, anchor
        self.templates = [
            replace(template, recipe=self.widened(template.recipe))
            for template in self.blueprint.templates
        ]
        self.recipe_for = lru_cache(256)(self.make_recipe)
        is_plain = not any(spec.containers or spec.dtype == "string" for spec in self.specs)
        self.slides = is_plain and len(self.templates) == 1 and not self.blueprint.model

    def widened(self, recipe: Recipe) -> Recipe:
        """Anchors stay under 128, as the tools before us do. New inputs take all of 8 bits."""
        return tuple(
            Fill(fill.name, fill.shape, "uniform", *integer_limits(spec.dtype))
            if fill.kind == "normal" and spec.dtype in ("int8", "uint8") and not spec.containers
            else fill
            for fill, spec in zip(recipe, self.specs, strict=True)
        )

    def build(self, sample: int) -> Values:
        batch, place = divmod(sample - FIRST_NEW, BATCH_PLACES)
        if self.slides:
            return self.window(self.pools(batch, place + 1), place)
        return self.draw_alone(batch, place)

    def batch(self, batch: int, count: int) -> list[Values]:
        if self.slides:
            pools = self.pools(batch, count)
            return [self.window(pools, place) for place in range(count)]
        return [self.draw_alone(batch, place) for place in range(count)]

    def pools(self, batch: int, count: int) -> dict[str, Array]:
        """A longer pool begins with a shorter one, so `count` changes none of the inputs."""
        pools = {}
        for position, (fill, spec) in enumerate(
            zip(self.templates[0].recipe, self.specs, strict=True)
        ):
            if varies(fill):
                length = math.prod(fill.shape) + (count - 1) * stride_of(spec)
                flat = replace(fill, shape=(min(length, LONGEST_DRAW),))
                drawn = np.asarray(draw_value(flat, spec, generator(*self.key, batch, position, 0)))
                pools[fill.name] = drawn if length <= LONGEST_DRAW else np.resize(drawn, length)
        return pools

    def window(self, pools: dict[str, Array], place: int) -> Values:
        template = self.templates[0]
        values = dict(self.anchor(template.anchor))
        for fill, spec in zip(template.recipe, self.specs, strict=True):
            if fill.name in pools:
                start = place * stride_of(spec)
                values[fill.name] = pools[fill.name][start : start + math.prod(fill.shape)].reshape(
                    fill.shape
                )
        return values

    def draw_alone(self, batch: int, place: int) -> Values:
        rng = generator(*self.key, batch, place, 1)
        if model := self.blueprint.model:
            recipe, given = self.recipe_for(*draw_sizes(model, rng)), {}
        else:
            template = self.templates[rng.integers(len(self.templates))]
            recipe, given = template.recipe, self.anchor(template.anchor)
        return {
            fill.name: given[fill.name] if fill.kind == "file" else draw_value(fill, spec, rng)
            for fill, spec in zip(recipe, self.specs, strict=True)
        }

    def make_recipe(self, sizes: tuple[int, ...], turn: int) -> Recipe:
        model, hints, guess = self.blueprint.model, self.blueprint.hints, self.blueprint.guess
        assert model and guess
        specs = variant_of_sizes(model, self.specs, sizes, turn)
        return self.widened(RecipeBuilder(model, specs, hints, guess).recipe(set()))

    @property
    def may_repeat(self) -> bool:
        """Whether there are so few possible inputs that two draws could give the same one."""
        return not self.templates or any(
            bits_in(each.recipe) < MANY_BITS for each in self.templates
        )


def stride_of(spec: TensorSpec) -> int:
    """Every window is aligned, or its ends might round differently."""
    return ALIGNMENT // numpy_dtype(spec.dtype).itemsize


def bits_in(recipe: Recipe) -> float:
    """At least how much chance there is in one input."""

    def each(fill: Fill) -> float:
        if fill.kind == "choice":
            return math.log2(len(fill.values))
        if fill.kind == "uniform" and isinstance(fill.low, int):
            return math.log2(fill.high - fill.low + 1)
        return 0 if fill.kind == "uniform" and fill.low == fill.high else 4

    return sum(each(fill) * math.prod(fill.shape) for fill in filter(varies, recipe))
