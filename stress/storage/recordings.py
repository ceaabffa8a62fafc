"""Record samples and their outputs for other runs to use."""

from pathlib import Path

from stress.schema.errors import accessing
from stress.tensors.formats import write_npz
from stress.tensors.types import Values


def save_samples(folder: Path, inputs: list[Values], outputs: list[Values]) -> None:
    """Write a folder that --input and --reference take as it is."""
    with accessing(folder):
        for side, samples in (("inputs", inputs), ("outputs", outputs)):
            for index, values in enumerate(samples):
                write_npz(folder / side / f"{index:04}.npz", values)
