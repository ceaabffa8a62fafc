"""What the files beside a Hugging Face export say about its model. Kept in plans."""

from typing import Literal

from msgspec import Struct

Fit = Literal["stretch", "crop", "pad"]


class PictureConfig(Struct, frozen=True, omit_defaults=True):
    """A float input is (pixel * scale - mean) / std."""

    size: tuple[int, int] | None = None  # height and width
    fit: Fit = "stretch"
    kept_share: float = 1.0  # of the shorter side, where the middle is cropped
    resample: int = 2  # Pillow's number for the filter; this one is bilinear
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    channels: Literal["rgb", "bgr"] = "rgb"


class SoundConfig(Struct, frozen=True, omit_defaults=True):
    rate: int
    normalizes: bool = False  # to a mean of 0 and a variance of 1
    mel: tuple[int, int] | None = None  # the window and the hop of Whisper's spectrogram


class ModelConfig(Struct, frozen=True, omit_defaults=True):
    context: int | None = None  # in tokens
    vocabulary: int | None = None
    start_ids: tuple[int, ...] = ()  # what a decoder behind an encoder begins with
    end_ids: tuple[int, ...] = ()
    cache_heads: int | None = None
    head_size: int | None = None
    channels: int | None = None
    picture_size: tuple[int, int] | None = None
    picture: PictureConfig | None = None
    sound: SoundConfig | None = None
