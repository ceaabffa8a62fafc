"""Decide what values each input gets, from the graph's hints and a numbered guess."""

import json
import math
import re
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from stress.graph.hints import Hints
from stress.samples.overrides import Specs
from stress.samples.shapes import Sizing, cached_tokens, choose_shapes, is_length, tokens
from stress.schema.errors import InputError
from stress.schema.facts import Fill, Recipe, TensorSpec, varies
from stress.schema.plan import ModelPlan, Shape
from stress.tensors.conform import converted
from stress.tensors.types import ELEMENT_TYPES, integer_limits, is_float, widened

WORDS = ("alpha", "bravo", "charlie", "delta", "echo", "the quick fox", "Monday", "naïve", "42")
CONTROL_SIZE = 4  # beside a larger input, one this small steers the model and is not data
INTEGER_GUESSES = (AS_HINTED, BINARY, ZEROS, ONES) = range(4)
FLOAT_RANGES = (None, (0.1, 0.9), (-1.0, 1.0), (1.0, 2.0), (0.0, 255.0))
FED_BACK = "at first, and then fed back"
SAMPLE_RATES = (16000, 8000, 22050, 44100)


class Guess(NamedTuple):
    sizing: Sizing
    integers: int = AS_HINTED
    floats: int = 0
    inverted_masks: bool = False


class RecipeBuilder:
    """Writes the recipe for one set of input sizes under one guess."""

    def __init__(
        self, model: ModelPlan, specs: Specs, hints: dict[str, Hints], guess: Guess
    ) -> None:
        self.model, self.specs, self.hints, self.guess = model, specs, hints, guess
        self.shapes = choose_shapes(specs, hints, guess.sizing)

    def recipe(self, from_files: set[str]) -> Recipe:
        return tuple(
            Fill(spec.name, self.shapes[spec.name], "file")
            if spec.name in from_files
            else self.for_each_step(self.asked(spec) or self.derived(spec))
            for spec in self.specs
        )

    def for_each_step(self, fill: Fill) -> Fill:
        steps = self.hints[fill.name].steps
        return replace(fill, shape=(steps, *fill.shape)) if steps and varies(fill) else fill

    def asked(self, spec: TensorSpec) -> Fill | None:
        name, shape = spec.name, self.shapes[spec.name]
        if name in self.model.constants:
            return asked_constant(spec, shape, self.model.constants[name])
        if name in self.model.ranges:
            low, high = widened(converted(np.array(self.model.ranges[name]), spec)).tolist()
            return Fill(name, shape, "uniform", low, high, reason="--range")
        return None

    def derived(self, spec: TensorSpec) -> Fill:
        name, shape, hints = spec.name, self.shapes[spec.name], self.hints[spec.name]
        if "map" in spec.containers:
            keys = hints.vocabulary or (WORDS if spec.key_dtype == "string" else tuple(range(8)))
            return Fill(name, (), "normal", values=keys, reason="map")
        if spec.dtype == "string" or hints.vocabulary:
            return Fill(name, shape, "choice", values=hints.vocabulary or WORDS, reason="words")
        if hints.is_state:
            return constant(name, shape, 0, FED_BACK)
        if hints.turns_dropout_on:
            return constant(name, shape, 0, "training mode")
        if self.is_mask(spec):
            additive = is_float(spec.dtype) and not hints.masks
            hidden = self.guess.inverted_masks != additive
            return constant(name, shape, 0 if hidden else 1, "mask")
        if is_float(spec.dtype) and not hints.is_index:
            return self.floats(spec)
        return self.integers(spec)

    def floats(self, spec: TensorSpec) -> Fill:
        name, shape = spec.name, self.shapes[spec.name]
        if self.is_control(spec) or self.hints[name].is_size:
            return constant(name, shape, (1, 0.5, 0, 2)[self.guess.integers], "control")
        if limits := FLOAT_RANGES[self.guess.floats]:
            return Fill(name, shape, "uniform", *limits)
        return Fill(name, shape, "normal")

    def integers(self, spec: TensorSpec) -> Fill:
        name, shape, hints = spec.name, self.shapes[spec.name], self.hints[spec.name]
        guess, label = self.guess.integers, name.lower()
        if hints.tokens_less is not None and len(shape) < 2:  # a prompt, with no padding
            return constant(
                name, shape, tokens(self.specs, self.shapes) - hints.tokens_less, "tokens"
            )
        if hints.is_target_shape and len(shape) == 1 and shape[0]:
            values = (1,) * (shape[0] - 1) + (-1 if guess % 2 == 0 else 1,)
            return Fill(name, shape, "constant", values=values, reason="target shape")
        if is_length(spec, hints) and (lengths := self.lengths(spec)):
            return constant(name, shape, lengths[guess % len(lengths)], "length of its sequence")
        if "position" in label and shape and guess != ZEROS:
            first = cached_tokens(self.specs, self.shapes)
            return Fill(name, shape, "positions", first, reason="positions")
        if not hints.table_size and (hints.is_size or self.is_control(spec)):
            rates = SAMPLE_RATES if re.search(r"(^|_)(sr|rate)($|_)", label) else ()
            low, high = integer_limits(spec.dtype) if not is_float(spec.dtype) else (0, 2)
            tries = [n for n in (*hints.compared_with, *rates, 1, 0, 2, 16000) if low <= n <= high]
            tries = [n for n in dict.fromkeys(tries) if n or not hints.is_divisor]
            return constant(name, shape, tries[guess % len(tries)], "control")
        # Dividing an integer by zero kills the process, and that would be our doing.
        least = int(hints.is_divisor)
        if guess in (ZEROS, ONES):
            return constant(name, shape, max(least, guess == ONES), "")
        most = 2**24 if is_float(spec.dtype) else integer_limits(spec.dtype)[1]
        if guess == BINARY or spec.dtype == "bool":
            return Fill(name, shape, "uniform", least, 1)
        if hints.table_size:
            high = max(least, min(most, hints.table_size - 1))
            return Fill(name, shape, "uniform", least, high, reason="indexes a table")
        if ELEMENT_TYPES[spec.dtype].bits == 8 and not (least or hints.is_index):
            return Fill(name, shape, "normal")
        return Fill(name, shape, "uniform", least, min(most, 9 if hints.is_index else 99))

    def is_control(self, spec: TensorSpec) -> bool:
        shape = self.shapes[spec.name]
        small = len(shape) <= 1 or math.prod(shape) == 1
        has_data = any(math.prod(other) > CONTROL_SIZE for other in self.shapes.values())
        return small and math.prod(shape) <= CONTROL_SIZE and has_data

    def is_mask(self, spec: TensorSpec) -> bool:
        hints, rank = self.hints[spec.name], len(self.shapes[spec.name])
        if hints.is_index or rank < 2 or len(self.specs) < 2:
            return False
        if "mask" in spec.name.lower():
            return not is_float(spec.dtype) or any(h.is_index for h in self.hints.values())
        return (
            hints.masks
            and not is_float(spec.dtype)
            and self.shapes[spec.name]
            in (self.shapes[name] for name, other in self.hints.items() if other.is_index)
        )

    def lengths(self, spec: TensorSpec) -> list[int]:
        """The sizes that a length input could be the length of, likeliest first."""
        data = [s for s in self.specs if len(self.shapes[s.name]) > 1]
        if not data:
            return []
        sequence = next((s for s in data if spec.name.startswith(s.name)), data[0])
        shape, declared = self.shapes[sequence.name], sequence.shape or ()
        batch = math.prod(self.shapes[spec.name])
        axes = (
            [axis for axis, size in enumerate(shape) if axis != shape.index(batch)]
            if batch in shape[:2]
            else [0, 1]
        )
        axes.sort(key=lambda axis: axis < len(declared) and isinstance(declared[axis], int))
        return list(dict.fromkeys([*(shape[axis] for axis in axes), 1]))


def constant(name: str, shape: Shape, value: float, reason: str) -> Fill:
    return Fill(name, shape, "constant", values=(value + 0,), reason=reason)


def asked_constant(spec: TensorSpec, shape: Shape, text: str) -> Fill:
    if spec.dtype == "string":
        return Fill(spec.name, shape, "constant", values=(text,), reason="--constant")
    try:
        numbers = np.array(json.loads(f"[{text.lower()}]")).reshape(-1)
    except ValueError:
        raise InputError(
            f"--constant {spec.name}={text}: expected a number, or numbers with commas between."
        ) from None
    values = tuple(value + 0 for value in widened(converted(numbers, spec)).tolist())
    if spec.shape and len(spec.shape) == 1 and not isinstance(spec.shape[0], int) and values[1:]:
        shape = (len(values),)
    if len(values) not in (1, math.prod(shape)):
        raise InputError(
            f"--constant {spec.name}: expected 1 or {math.prod(shape)} values, found {len(values)}."
        )
    return Fill(spec.name, shape, "constant", values=values, reason="--constant")
