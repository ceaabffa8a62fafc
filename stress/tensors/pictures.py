"""Fit a picture to a model's input: its layout, size and type."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from stress.schema.errors import InputError
from stress.schema.exports import PictureConfig
from stress.schema.units import show_shape
from stress.tensors.types import Array

MOST_PIXELS = 150_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP")


def read_picture(path: Path, channels: int) -> Image.Image:
    """Upright, in 8 bits a channel. What is transparent becomes white, unless alpha is wanted."""
    too_large = InputError(f"over the limit of {MOST_PIXELS:,} pixels. Scale it down.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(path, formats=FORMATS) as file:
                if file.width * file.height > MOST_PIXELS:
                    raise too_large
                picture: Any = ImageOps.exif_transpose(file)
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError) as error:
        raise ValueError(error) from None
    if picture.mode.startswith("I"):  # Pillow's own conversion clips 16 bits
        picture = Image.fromarray(np.rint(np.asarray(picture) / 257).astype(np.uint8))
    if picture.has_transparency_data and channels < 4:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    converted: Image.Image = picture.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels])
    return converted


def resized(picture: Image.Image, height: int, width: int, config: PictureConfig) -> Image.Image:
    method = Image.Resampling(config.resample)
    if config.fit == "pad":
        return ImageOps.pad(picture, (width, height), method)
    scale = max(width / picture.width, height / picture.height) / config.kept_share
    wide, high = (int(side * scale + 1e-6) for side in picture.size)
    if config.fit == "stretch":
        wide, high = (round(side / config.kept_share) for side in (width, height))
    left, top = (wide - width) // 2, (high - height) // 2
    x, y = picture.width / wide, picture.height / high
    box = (
        left * x,
        top * y,
        min(picture.width, (left + width) * x),
        min(picture.height, (top + height) * y),
    )
    return picture.resize((width, height), method, box)


def pixels(picture: Image.Image, config: PictureConfig, as_floats: bool) -> Array:
    """Height, width and channels."""
    values = np.atleast_3d(np.asarray(picture))
    if config.channels == "bgr" and values.shape[2] > 1:
        values = values[..., [2, 1, 0, 3][: values.shape[2]]]
    if not as_floats:
        return values
    if {len(config.mean), len(config.std)} - {1, values.shape[2]}:
        raise InputError(
            f"the input has {show_shape(values.shape)} pixels, which three means do not fit. Give "
            "one --image-mean and one --image-std."
        )
    return np.asarray((values * config.scale - config.mean) / config.std, np.float32)
