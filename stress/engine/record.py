"""Save samples and baselines for other runs to use."""

from contextlib import suppress
from pathlib import Path

from stress.errors import accessing
from stress.tensors.compare import size_of
from stress.tensors.formats import write_npz
from stress.tensors.types import Values
from stress.units import MB

KEPT_BASELINES = 32
KEPT_BYTES = 32 * MB


def save_samples(folder: Path, inputs: list[Values], outputs: list[Values]) -> None:
    """Write a folder that --input and --reference take as it is."""
    with accessing(folder):
        for side, samples in (("inputs", inputs), ("outputs", outputs)):
            for index, values in enumerate(samples):
                write_npz(folder / side / f"{index:04}.npz", values)


def save_baselines(folder: Path, baselines: list[Values]) -> None:
    """Keep the first baselines in the run folder, where runs and hosts are compared by value."""
    room = KEPT_BYTES
    with suppress(OSError):  # without them, comparisons fall back on the digest in the report
        for index, baseline in enumerate(baselines[:KEPT_BASELINES]):
            if (room := room - size_of(baseline)) < 0:
                return
            write_npz(folder / f"{index:04}.npz", baseline)
