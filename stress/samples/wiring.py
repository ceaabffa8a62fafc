"""Decide which outputs are fed back, and whether a model decodes or streams."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from stress.samples.overrides import Specs
from stress.schema.errors import InputError, suggest
from stress.schema.facts import TensorSpec
from stress.schema.plan import ModelPlan
from stress.schema.units import show_shape

# Without these words, and a last letter that says the same, the two names of a pair are equal.
SIDE_WORDS = {"in", "out", "input", "output", "new", "next", "prev", "previous", "old", "updated"}
SIDE_WORDS |= {"init", "initial", "final", "n", "past", "present"}
STATE_WORDS = {"state", "states", "cache", "cached", "caches", "past", "hidden", "cell", "memory"}
STATE_WORDS |= {"h", "c", "hx", "cx", "mem", "mems", "r", "kv"}
SIDE_LETTERS = r"^(states?|h|c)[n0]$|^(r\d)[io]$"


class Signature(NamedTuple):
    """Of one of a model's files."""

    inputs: Specs
    outputs: Specs


def united(parts: Sequence[Signature]) -> Signature:
    sides = zip(*parts, strict=True)
    return Signature(*(tuple({s.name: s for own in side for s in own}.values()) for side in sides))


def words_in(name: str) -> list[str]:
    plain = re.sub(SIDE_LETTERS, r"\1\2", name.lower()).replace("key_values", "")
    return re.findall(r"[a-z]+|\d+", re.sub(r"^([hc])_0$", r"\1", plain))


def stem(name: str) -> tuple[str, ...]:
    return tuple(word for word in words_in(name) if word not in SIDE_WORDS)


def clear_pairs(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> dict[str, str]:
    """Those whose names say that they are one state, and whose shapes agree."""
    by_stem: dict[object, list[TensorSpec]] = {}
    for spec in outputs:
        by_stem.setdefault(stem(spec.name), []).append(spec)
    pairs = {}
    for spec in inputs:
        found = by_stem.get(stem(spec.name), [])
        is_state = STATE_WORDS.intersection(words_in(spec.name)) and spec.shape
        if is_state and len(found) == 1 and found[0].name != spec.name and may_fit(found[0], spec):
            pairs[found[0].name] = spec.name
    return pairs


def may_fit(output: TensorSpec, into: TensorSpec) -> bool:
    if (output.dtype, output.containers) != (into.dtype, into.containers):
        return False
    if output.shape is None or into.shape is None:
        return True
    return len(output.shape) == len(into.shape) and all(
        a == b
        for a, b in zip(output.shape, into.shape, strict=True)
        if isinstance(a, int) and isinstance(b, int)
    )


def misfit(output: TensorSpec, into: TensorSpec) -> InputError:
    return InputError(
        f"{output.name!r} is {output.dtype} {show_shape(output.shape)}, and cannot be fed back to "
        f"{into.name!r}, which is {into.dtype} {show_shape(into.shape)}. Name another pair with "
        "--feedback, or give --no-feedback."
    )


def asked_pairs(model: ModelPlan, signature: Signature) -> tuple[dict[str, str], dict[str, str]]:
    """The user's pairs, and a message for each whose output this model lacks."""
    inputs, outputs = ({spec.name: spec for spec in side} for side in signature)
    pairs, unused = dict[str, str](), {}
    for output, into in model.feedback.items() if isinstance(model.feedback, dict) else ():
        if output not in outputs:
            unused[output] = f"there is no output named {output!r}. {suggest(output, outputs)}"
        elif into not in inputs:
            raise InputError(f"there is no input named {into!r}. {suggest(into, inputs)}")
        elif into in pairs.values():
            raise InputError(f"two outputs are fed back to {into!r}. Keep one.")
        elif not may_fit(outputs[output], inputs[into]):
            raise misfit(outputs[output], inputs[into])
        else:
            pairs[output] = into
    return pairs, unused


def is_spoken_for(spec: TensorSpec, model: ModelPlan, from_files: Collection[str]) -> bool:
    """Whether the user gave this input values, or a size for a cache that would start empty."""
    has_values = spec.name in {*model.constants, *model.ranges, *model.shapes, *from_files}
    sized = (str(dim) for dim in spec.shape or () if dim in model.dims)
    return has_values or any("past" in dim or "total" in dim for dim in sized)
