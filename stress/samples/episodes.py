"""Settle what an episode of a model is: its wiring, its length and what it starts from."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from stress.graph.hints import Hints
from stress.samples.decoding import Decoder
from stress.samples.media import CHUNK, is_waveform, layout_of, takes_tokens
from stress.samples.overrides import Specs, batch_axis, variants
from stress.samples.roles import Roles, encoder_pairs, roles_of
from stress.samples.source import SampleSource
from stress.samples.streams import STEPS, Stream, chunks_in
from stress.samples.wiring import Signature, asked_pairs, clear_pairs, is_spoken_for, united
from stress.schema.errors import InputError
from stress.schema.facts import TensorSpec, Wiring
from stress.schema.plan import ModelPlan
from stress.schema.units import counted
from stress.tensors.files import list_files, read_inputs

PROMPT_TOKENS = NEW_TOKENS = 32
Stepper = Stream | Decoder


class Found(NamedTuple):
    wiring: Wiring | None
    roles: Roles | None = None  # of a language model


def find_wiring(model: ModelPlan, parts: Sequence[Signature], hints: dict[str, Hints]) -> Found:
    """A model's state is left alone if the user has a say in it, and asked for no episodes."""
    encoded = encoder_pairs(parts)
    later = united(parts[bool(encoded) :])
    asked, clear = asked_pairs(model, later)[0], clear_pairs(*later)
    clear = {out: into for out, into in clear.items() if into not in asked.values()}
    if not (model.feedback and (asked or clear or model.decoders)):
        return Found(None)
    files = first_files(model, parts[0].inputs)
    if roles := roles_of(model, parts, pairs := encoded | clear | asked, hints):
        specs = parts[0].inputs if encoded else prompt_inputs(roles)
        derived = [spec for spec in later.inputs if spec.name not in {s.name for s in specs}]
        is_declined = roles.mask in model.shapes or any(
            is_spoken_for(s, model, files) for s in derived
        )
        if is_declined and not (asked or model.decoders):
            return Found(None)
        return Found(Wiring(pairs, specs, 0, True, bool(encoded)), roles)
    if model.decoders:
        raise InputError("its files do not fit together as a decoder. Name them one by one.")
    ranks = {spec.name: len(spec.shape) for spec in later.inputs if spec.shape is not None}
    is_asked = model.steps or chunks_in(files, ranks)
    states = [spec for spec in later.inputs if spec.name in clear.values()]
    is_clear = len(states) < len(later.inputs) and not any(map(grows_with_others, later.inputs))
    if not is_clear or (not is_asked and any(is_spoken_for(s, model, files) for s in states)):
        clear = {}
    return Found(
        Wiring(clear | asked, later.inputs, model.steps or STEPS) if clear or asked else None
    )


def grows_with_others(spec: TensorSpec) -> bool:
    """A mask or a position that would have to follow a cache, in a model that we cannot decode."""
    return "attention_mask" in spec.name or "position" in spec.name


def first_files(model: ModelPlan, specs: Specs) -> dict[str, Any]:
    """The tensors of the first sample that the user's files hold. Their faults are met later."""
    with suppress(InputError, IndexError):
        entries = list_files(model.inputs, model.name, "input")
        found = read_inputs(entries, variants(model, specs)[0], lambda path, named: {"": None})
        return {name: content for name, (_, content) in found[0].items()}
    return {}


def prompt_inputs(roles: Roles) -> Specs:
    """The prompt's ids and mask, which have one shape, and any input that no step derives."""
    specs = {spec.name: spec for spec, role in roles.inputs[0] if role in ("ids", "mask", "given")}
    batch, tokens = specs[roles.ids].shape or ()
    shape = batch or "batch", tokens or "prompt tokens"
    return tuple(
        replace(s, shape=shape) if n in (roles.ids, roles.mask) else s for n, s in specs.items()
    )


def with_usual_sizes(
    source: SampleSource, hints: dict[str, Hints], context: int | None
) -> dict[str, Hints]:
    """What the wiring and the config add to the graph's own hints."""
    model, wiring, found = source.model, source.info.wiring, {}
    config, states = model.config, wiring.pairs.values() if wiring else ()
    size = (config.picture and config.picture.size) or config.picture_size
    for spec in source.specs:
        own, axes = hints[spec.name], dict[int, int]()
        if takes_tokens(spec) and ((wiring and wiring.decodes) or model.prompt_tokens):
            room = context - (model.new_tokens or context // 2) if context else PROMPT_TOKENS
            axes = {1: model.prompt_tokens or min(PROMPT_TOKENS, max(1, room))}
            own = own._replace(table_size=own.table_size or config.vocabulary)
        elif spec.name in states and (axis := batch_axis(spec, source.specs)) is not None:
            axes = {axis: batch_of(source)}
        elif spec.name in source.streamed and own.is_signal and is_waveform(spec):
            axes = {len(spec.shape or ()) - 1: CHUNK}
        elif size and (layout := layout_of(spec)):
            sizes = {"H": size[0], "W": size[1], "C": config.channels or 3}
            axes = {axis: sizes[letter] for axis, letter in enumerate(layout) if letter in sizes}
        steps = wiring.steps if wiring and spec.name in source.streamed and not source.given else 0
        found[spec.name] = own._replace(is_state=spec.name in states, steps=steps, usual_axes=axes)
    return found


def batch_of(source: SampleSource) -> int:
    """A state must follow the batch that a file or --shape gives, where no name ties the two."""
    first, *_ = source.specs_around(0) if source.given else source.variants[0]
    axis = batch_axis(source.specs[0], source.specs)
    size = first.shape[axis] if first.shape and axis is not None else None
    return size if isinstance(size, int) else 1


def make_decoder(
    source: SampleSource, roles: Roles, hints: dict[str, Hints], context: int | None
) -> Decoder:
    """With as many steps as were asked for, or as the context has room for."""
    model, wiring = source.model, source.info.wiring
    assert wiring
    prompt = len(roles.start_ids) if wiring.has_encoder else longest_prompt(source, roles, hints)
    room = context - prompt + 1 if context else None  # the last token is not fed back
    wanted = model.new_tokens or model.steps
    if room is not None and room < (wanted or 1):
        advice = f"Give --new-tokens {room} or fewer" if room > 0 else "Shorten the prompt"
        raise InputError(
            f"its context of {context:,} does not fit {counted(wanted or 1, 'new token')} after "
            f"the {prompt:,} that its decoder starts from. {advice}."
        )
    steps = (wanted or min(NEW_TOKENS, room or NEW_TOKENS)) + wiring.has_encoder
    return Decoder(replace(wiring, steps=steps), roles)


def longest_prompt(source: SampleSource, roles: Roles, hints: dict[str, Hints]) -> int:
    if given := [np.shape(sample[roles.ids])[1] for sample in source.given if roles.ids in sample]:  # type: ignore[arg-type]
        return int(max(given))
    shapes = [
        spec.shape or () for specs in source.variants for spec in specs if spec.name == roles.ids
    ]
    sizes = [n if isinstance(n, int) else hints[roles.ids].usual_axes[1] for _, n in shapes]
    if source.model.prompt_tokens not in (None, *sizes):
        raise InputError(
            f"its prompt is fixed at {sizes[0]:,} tokens, by the model or by --dim or --shape. "
            "Drop --prompt-tokens."
        )
    return max(sizes)


def unused_flags(source: SampleSource, outputs: Signature) -> dict[str, str]:
    """Flags for episodes that mean nothing here, each with its message if no model takes it."""
    model, wiring = source.model, source.info.wiring
    has_tokens = any(map(takes_tokens, source.specs))
    no_decoder = "it does not decode: it has no key/value cache that is fed back."
    unused = asked_pairs(model, outputs)[1]
    if model.steps and not wiring:
        unused["--steps"] = "--steps needs a state to feed back. Add --feedback OUTPUT=INPUT."
    if model.prompts and not source.given:
        lacking = "no tokenizer.json beside it" if has_tokens else "no input for tokens"
        unused["--prompt"] = f"it has {lacking}. Drop --prompt, or give token ids with --input."
    if model.prompt_tokens and not has_tokens:
        unused["--prompt-tokens"] = "it has no input for tokens. Drop --prompt-tokens."
    if not (wiring and wiring.decodes):
        asked = [r.text for r in model.requirements if r.is_about_tokens]
        asked += ["--new-tokens"] * bool(model.new_tokens)
        unused |= {each: f"{no_decoder} Drop {each}." for each in asked}
    return unused
