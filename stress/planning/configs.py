"""Read the JSON files that lie beside a Hugging Face export."""

import json
from pathlib import Path
from typing import Any

import msgspec

from stress.schema.errors import InputError, accessing
from stress.schema.exports import ModelConfig
from stress.schema.units import MB

MAX_BYTES = 64 * MB
CONTEXT_KEYS: tuple[str, ...] = ("max_target_positions", "max_position_embeddings", "n_positions")
CONTEXT_KEYS += ("context_length", "max_seq_len")
HEAD_KEYS = ("num_key_value_heads", "num_attention_heads", "n_head", "num_heads")
CONVNEXT_STRETCHES_FROM = 384
LEVIT_SHARE = 224 / 256  # which its config does not say


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not path.is_file():
        return {}
    with accessing(path):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: over the limit of 64 MB. Export the model again.")
        try:
            found = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: not valid JSON ({error}). Correct it.") from None
    if not isinstance(found, dict):
        raise InputError(f"{path}: expected a JSON object. Correct it.")
    return found


def read_config(folder: Path) -> ModelConfig:
    names = ("config", "genai_config", "generation_config", "preprocessor_config")
    model, genai, generation, preprocessor = (read_json(folder / f"{n}.json") for n in names)
    try:
        model = model or genai.get("model", {})
        inner = model.get("text_config") or model.get("decoder") or {}
        outer = model.get("vision_config") or model.get("encoder") or {}
        picture = {key: outer[key] for key in ("image_size", "num_channels") if key in outer}
        fields = model_fields(picture | model | inner, generation)
        fields |= {"picture": picture_fields(preprocessor), "sound": sound_fields(preprocessor)}
        return msgspec.convert(fields, ModelConfig, strict=False)
    except (
        msgspec.ValidationError,
        TypeError,
        ValueError,
        KeyError,
        AttributeError,
        ZeroDivisionError,
    ) as error:
        raise InputError(
            f"{folder}: its config files hold a value that makes no sense ({error}). Correct it, "
            "or export the model again."
        ) from None


def model_fields(model: dict[str, Any], generation: dict[str, Any]) -> dict[str, Any]:
    def first(*keys: str) -> Any:
        return next(filter(None, map(model.get, keys)), None)

    settings = model | {key: value for key, value in generation.items() if value is not None}
    forced = model.get("forced_decoder_ids") or generation.get("forced_decoder_ids") or ()
    start = [settings.get("decoder_start_token_id"), *(token for _, token in forced), None]
    width, heads = first("hidden_size", "n_embd", "d_model"), first(*HEAD_KEYS[1:])
    are_sizes = isinstance(width, int) and isinstance(heads, int)
    return {
        "context": first(*CONTEXT_KEYS),
        "vocabulary": first("vocab_size"),
        "start_ids": start[: start.index(None)],
        "end_ids": listed(settings.get("eos_token_id")),
        "cache_heads": first(*HEAD_KEYS) if are_sizes else None,
        "head_size": first("head_dim", "head_size", "d_kv")
        or (width // heads if are_sizes else None),
        "channels": first("num_channels"),
        "picture_size": sides(model.get("image_size")),
    }


def picture_fields(found: dict[str, Any]) -> dict[str, Any] | None:
    if not found.keys() & {"image_mean", "size", "crop_size", "image_processor_type"}:
        return None
    fields = {"resample": found.get("resample", 2)} | resizing(found)
    if found.get("do_normalize", True) and "image_mean" in found:
        fields |= {"mean": listed(found["image_mean"]), "std": listed(found["image_std"])}
    if "rescale_factor" in found or not found.get("do_rescale", True):
        fields["scale"] = found["rescale_factor"] if found.get("do_rescale", True) else 1
    return fields | ({"channels": "bgr"} if found.get("do_flip_channel_order") else {})


def resizing(found: dict[str, Any]) -> dict[str, Any]:
    size = found.get("size")
    edge = size.get("shortest_edge") if isinstance(size, dict) else min(listed(size), default=None)
    if found.get("do_center_crop") and (cropped := sides(found.get("crop_size"))):
        whole = min(sides(size) or cropped)
        is_levit = "Levit" in str(found.get("image_processor_type"))
        share = min(cropped) / int(
            whole / (found.get("crop_pct") or (LEVIT_SHARE if is_levit else 1))
        )
        fit = "stretch" if isinstance(size, dict) and "height" in size else "crop"
        return {"size": cropped, "fit": fit, "kept_share": min(1, share)}
    if found.get("crop_pct") and edge and (edge := int(edge)) < CONVNEXT_STRETCHES_FROM:
        share = edge / int(edge / float(found["crop_pct"]))
        return {"size": sides(edge), "fit": "crop", "kept_share": share}
    keeps_proportions = isinstance(size, dict) and "height" not in size and "crop_pct" not in found
    return {"size": sides(size), "fit": "crop" if keeps_proportions else "stretch"}


def sound_fields(found: dict[str, Any]) -> dict[str, Any] | None:
    if "sampling_rate" not in found:
        return None
    is_whisper = "Whisper" in str(found.get("feature_extractor_type"))
    return {
        "rate": found["sampling_rate"],
        "normalizes": found.get("do_normalize", False),
        "mel": (found["n_fft"], found["hop_length"]) if is_whisper else None,
    }


def sides(size: Any) -> list[int] | None:
    """A height and a width, from any of the ways in which configs give them."""
    if isinstance(size, dict):
        edge = size.get("shortest_edge") or size.get("longest_edge")
        size = [size["height"], size["width"]] if "height" in size else edge
    return (listed(size) * 2)[:2] or None


def listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
