"""Read sound as one channel at a given rate, and make Whisper's spectrogram of it."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import soundfile

from stress.schema.errors import InputError
from stress.tensors.types import Array

MOST_SAMPLES = 200_000_000  # over half an hour of stereo at 48 kHz
# Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and logarithmic from there.
KNEE_HZ, KNEE_MEL, LOG_STEP = 1000, 15, np.log(6.4) / 27


def opened(stream: BinaryIO) -> Any:
    try:
        return soundfile.SoundFile(stream)
    except soundfile.LibsndfileError as error:  # whose own text names the stream object
        raise ValueError(error.error_string) from None


def read_sound(path: Path, rate: int) -> tuple[Array, int]:
    """Values from -1 to 1, and the rate that the file has."""
    with path.open("rb") as stream, opened(stream) as file:
        if file.frames * max(file.channels, rate / file.samplerate) > MOST_SAMPLES:
            raise InputError(f"over the limit of {MOST_SAMPLES:,} samples. Cut it shorter.")
        waveform, own_rate = file.read(dtype="float32", always_2d=True).mean(1), file.samplerate
    length = round(waveform.size * rate / own_rate)
    if not length or not np.isfinite(waveform).all():
        raise InputError("it holds no sound, or values that are not finite. Record it again.")
    if own_rate != rate:  # through the spectrum, so that nothing above the new limit folds back
        waveform = np.fft.irfft(np.fft.rfft(waveform), length) * (length / waveform.size)
    return waveform.astype(np.float32), own_rate


def log_mel(waveform: Array, rate: int, bands: int, window: int, hop: int) -> Array:
    """Bands by frames, one frame for each hop."""
    padded = np.pad(waveform, window // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, window)[::hop][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(window + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(mel_filters(rate, bands, window) @ power.T, 1e-10))
    return np.asarray((np.maximum(levels, levels.max() - 8) + 4) / 4, np.float32)


def mel_filters(rate: int, bands: int, window: int) -> Array:
    """Triangles of equal area."""
    mels = np.linspace(0, KNEE_MEL + np.log(rate / 2 / KNEE_HZ) / LOG_STEP, bands + 2)
    edges = KNEE_HZ * np.where(
        mels < KNEE_MEL, mels / KNEE_MEL, np.exp(LOG_STEP * (mels - KNEE_MEL))
    )
    hertz = np.fft.rfftfreq(window, 1 / rate)
    triangles = (edges[band : band + 3] for band in range(bands))
    return np.array([np.interp(hertz, e, [0, 2 / (e[2] - e[0]), 0]) for e in triangles])
