"""Turn pictures, sound and text into a model's inputs, and note what was done to them."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from stress.samples.overrides import Specs
from stress.schema.errors import InputError
from stress.schema.exports import PictureConfig, SoundConfig
from stress.schema.facts import TensorSpec, Wiring
from stress.schema.plan import ModelPlan
from stress.schema.units import counted, parse_whole, show_shape
from stress.tensors.formats import PICTURES, SOUNDS
from stress.tensors.quantize import quantize
from stress.tensors.text import load_tokenizer, read_text
from stress.tensors.types import Array, integer_limits, is_float, is_integer

SIDE, RATE, CHUNK = 224, 16000, 512
Tensors = Mapping[str, Array]


class Converter:
    def __init__(self, model: ModelPlan, specs: Specs, wiring: Wiring | None) -> None:
        fed_back = wiring.pairs.values() if wiring else ()
        self.states = list(fed_back)
        self.specs = [s for s in specs if s.name not in fed_back and not s.containers]
        self.model, self.is_stream = model, bool(wiring and not wiring.decodes)
        self.notes: dict[str, None] = {}

    def read(self, path: Path, named: TensorSpec | None) -> Tensors:
        if (suffix := path.suffix.lower()) in PICTURES:
            return self.picture(path, named)
        return self.sound(path, named) if suffix in SOUNDS else self.text(read_text(path))

    def target(self, named: TensorSpec | None, fitting: list[TensorSpec], what: str) -> TensorSpec:
        found = [spec for spec in fitting if not named or spec.name == named.name]
        if len(found) > 1:
            raise InputError(
                f"several inputs could take {what}. Say which, as {found[0].name}=FILE."
            )
        if not found:
            shapes = (f"{s.name} is {s.dtype} {show_shape(s.shape)}" for s in self.specs[:4])
            raise InputError(
                f"no input takes {what}: {', '.join(shapes)}. If it is for another model, put that "
                "model's NAME: before it. If not, give a --shape that takes it, or an .npy file."
            )
        return found[0]

    def picture(self, path: Path, named: TensorSpec | None) -> Tensors:
        from stress.tensors.pictures import pixels, read_picture, resized

        spec = self.target(named, list(filter(layout_of, self.specs)), "a picture")
        layout, config, given = layout_of(spec), self.picture_config(), self.model.config
        height, width = config.size or given.picture_size or (SIDE, SIDE)
        sizes = {"N": 1, "C": given.channels or 3 if "C" in layout else 1, "H": height, "W": width}
        sizes |= {a: n for a, n in zip(layout, spec.shape or (), strict=True) if isinstance(n, int)}
        picture = resized(read_picture(path, sizes["C"]), sizes["H"], sizes["W"], config)
        scaling = spec.scaling or spec.own_scaling
        has_scale = bool(scaling and scaling.scale)
        values = pixels(picture, config, is_float(spec.dtype) or has_scale)
        how = f"(pixel * {config.scale:.4g} - {numbers(config.mean)}) / {numbers(config.std)}"
        if scaling and has_scale and not is_float(spec.dtype):
            values, how = quantize(values, spec.dtype, scaling), f"{how}, quantized"
        elif not is_float(spec.dtype):
            shift = 128 * (spec.dtype == "int8")
            values, how = values.astype(np.int16) - shift, "pixel - 128" if shift else "0 to 255"
        batch = np.broadcast_to(values, (sizes["N"], *values.shape))
        ordered = batch.transpose(["NHWC".index(axis) for axis in dict.fromkeys(f"{layout}NC")])
        colours = {1: "grey", 3: config.channels.upper(), 4: f"{config.channels.upper()}A"}
        fitted = {"stretch": "stretched", "crop": "cropped", "pad": "padded"}[config.fit]
        self.notes[
            f"pictures: upright, {colours[sizes['C']]}, {fitted} to {sizes['H']}x{sizes['W']}, "
            f"{layout}, {how}" + " (preprocessor_config.json)" * bool(given.picture)
        ] = None
        return {spec.name: ordered.reshape([sizes[axis] for axis in layout])}

    def picture_config(self) -> PictureConfig:
        keys = ("fit", "scale", "mean", "std", "channels")
        flags = {key: value for key in keys if (value := getattr(self.model, f"image_{key}"))}
        flags |= {"kept_share": 1.0} if self.model.image_fit == "stretch" else {}
        return replace(self.model.config.picture or PictureConfig(), **flags)

    def sound(self, path: Path, named: TensorSpec | None) -> Tensors:
        from stress.tensors.sound import read_sound

        config = self.model.config.sound or SoundConfig(RATE)
        fits = is_spectrogram if config.mel else is_waveform
        spec = self.target(named, list(filter(fits, self.specs)), "sound as a waveform")
        rate_input = next(filter(is_rate, self.specs), None)
        rate = self.rate(config, rate_input)
        waveform, own_rate = read_sound(path, rate)
        done = ["one channel", f"{rate} Hz" + f", converted from {own_rate}" * (own_rate != rate)]
        if config.normalizes:
            waveform = (waveform - waveform.mean()) / np.sqrt(waveform.var() + 1e-7)
            done.append("normalized")
        if self.is_stream and not config.mel:
            values, how = self.chunks(waveform, spec, rate)
        else:
            values, how = clip(waveform, spec, rate, config.mel)
        done += how
        if is_integer(spec.dtype):
            values = np.clip(np.rint(values * 32768), *integer_limits(spec.dtype))
        self.notes[f"sound: {', '.join(done)}"] = None
        if not rate_input or rate_input.name in self.model.constants:
            return {spec.name: values}
        return {
            spec.name: values,
            rate_input.name: np.full([1] * len(rate_input.shape or ()), rate),
        }

    def chunks(self, waveform: Array, spec: TensorSpec, rate: int) -> tuple[Array, list[str]]:
        *outer, declared = spec.shape or ()
        overlap = self.usual_overlap(rate) if self.model.overlap is None else self.model.overlap
        length = (
            declared if isinstance(declared, int) else CHUNK * min(rate, RATE) // RATE + overlap
        )
        if (stride := length - overlap) < 1:
            raise InputError(f"a chunk has {length} samples. Give a smaller --overlap.")
        padded = np.pad(waveform, (overlap, -waveform.size % stride))
        chunks = np.lib.stride_tricks.sliding_window_view(padded, length)[::stride]
        leading = [n if isinstance(n, int) else 1 for n in outer]
        values = chunks.reshape(-1, *[1] * len(leading), length)
        how = f"in chunks of {stride} samples" + f" after {overlap} of the last" * bool(overlap)
        return np.broadcast_to(values, (len(chunks), *leading, length)), [how]

    def usual_overlap(self, rate: int) -> int:
        """From version 5 on, Silero expects the 4 ms before each chunk along with it."""
        is_sileros = self.states == ["state"] and [s.name for s in self.specs] == ["input", "sr"]
        return min(rate, RATE) // 250 if is_sileros else 0

    def rate(self, config: SoundConfig, rate_input: TensorSpec | None) -> int:
        constant = self.model.constants.get(rate_input.name) if rate_input else None
        told = {self.model.sample_rate, constant and parse_whole(constant, 1000)} - {None}
        if len(told) > 1:
            raise InputError("--sample-rate and --constant give two sample rates. Keep one.")
        return int(told.pop() or 0) if told else config.rate

    def text(self, text: str) -> Tensors:
        if not self.model.tokenizer:
            raise InputError(
                "text needs a tokenizer.json beside the model. Put one there, or give token ids "
                "with --input. Numbers belong in .json or .npy."
            )
        spec = self.target(None, list(filter(takes_tokens, self.specs)), "text")
        ids = np.array(load_tokenizer(self.model.tokenizer).encode(text).ids, np.int64)
        if not ids.size:
            raise InputError("the text has no token. Give a longer one.")
        note = "text: through tokenizer.json"
        if wanted := self.model.prompt_tokens:
            ids, note = np.resize(ids, wanted), f"{note}, cut or repeated to {wanted} tokens"
        batch, declared = (n if isinstance(n, int) else None for n in spec.shape or ())
        if ids.size > (most := declared or self.model.config.context or ids.size):
            raise InputError(
                f"the text has {counted(ids.size, 'token')}, and the model takes {most:,}. Give "
                "a shorter one, or cut it with --prompt-tokens."
            )
        padding = (declared or ids.size) - ids.size
        rows = {spec.name: ids}
        for other in self.specs:
            if len(other.shape or ()) == 2 and ("mask" in other.name or "type" in other.name):
                rows[other.name] = np.full_like(ids, "mask" in other.name)
        self.notes[note + f", padded to {declared}" * bool(padding)] = None
        return {n: np.tile(np.pad(row, (0, padding)), (batch or 1, 1)) for n, row in rows.items()}


def clip(
    waveform: Array, spec: TensorSpec, rate: int, mel: tuple[int, int] | None
) -> tuple[Array, list[str]]:
    """The sound as one input, and what that took."""
    from stress.tensors.sound import log_mel

    *outer, declared = spec.shape or ()
    leading, done = [n if isinstance(n, int) else 1 for n in outer], []
    length = declared * (mel[1] if mel else 1) if isinstance(declared, int) else waveform.size
    if length != waveform.size:
        done.append(f"{'cut' if length < waveform.size else 'padded'} to {length / rate:g} s")
    values = np.pad(waveform[:length], (0, max(0, length - waveform.size)))
    if mel:
        values = log_mel(values, rate, leading.pop(), *mel)
        done.append("as Whisper's log-mel spectrogram")
    return np.broadcast_to(values, (*leading, *values.shape)), done


def layout_of(spec: TensorSpec) -> str:
    """The letters of its axes; empty if it cannot hold a picture."""
    shape = spec.shape or ()
    if not (is_float(spec.dtype) or spec.dtype in ("uint8", "int8", "int32")):
        return ""
    layouts = {4: ("NCHW", "NHWC"), 3: ("HWC", "CHW", "NHW")}.get(len(shape), ())
    channels = {each: shape[each.index("C")] for each in layouts if "C" in each}
    by_size = (each for each, n in channels.items() if n in (1, 3, 4))
    by_name = (each for each, n in channels.items() if "chan" in str(n).lower())
    if found := next(by_size, next(by_name, "")):
        return found
    is_open = len(shape) == 4 and not isinstance(shape[1], int)
    is_grey = len(shape) == 3 and isinstance(shape[1], int) and shape[1] == shape[2]
    return "NCHW" if is_open else "NHW" if is_grey else ""


def is_waveform(spec: TensorSpec) -> bool:
    shape = spec.shape or ()
    has_one_channel = len(shape) in (1, 2) or (len(shape) == 3 and shape[1] in (1, None))
    is_long = bool(shape) and not (isinstance(shape[-1], int) and shape[-1] <= 4)
    return has_one_channel and is_long and (is_float(spec.dtype) or spec.dtype == "int16")


def is_spectrogram(spec: TensorSpec) -> bool:
    shape = spec.shape or ()
    return len(shape) == 3 and all(isinstance(n, int) for n in shape[1:]) and is_float(spec.dtype)


def is_rate(spec: TensorSpec) -> bool:
    return bool({"sr", "rate"} & set(spec.name.lower().split("_"))) and len(spec.shape or ()) <= 1


def takes_tokens(spec: TensorSpec) -> bool:
    beside = any(word in spec.name.lower() for word in ("mask", "type", "position"))
    return spec.dtype in ("int32", "int64") and len(spec.shape or ()) == 2 and not beside


def numbers(values: tuple[float, ...]) -> str:
    shown = ", ".join(f"{value:g}" for value in values)
    return f"[{shown}]" if len(values) > 1 else shown
