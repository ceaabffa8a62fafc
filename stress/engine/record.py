"""Save samples and baselines for other runs to use."""

from contextlib import suppress
from pathlib import Path

from stress.engine.checker import Checker
from stress.errors import accessing
from stress.tensors.compare import size_of
from stress.tensors.formats import write_npz
from stress.tensors.types import Values
from stress.units import MB

KEPT_BASELINES = 32
KEPT_BYTES = 32 * MB


def save_samples(root: Path, checker: Checker, with_outputs: bool) -> None:
    """Write a folder that --input and --reference take as it is."""
    folder, prepared = root / checker.model.folder_name, checker.prepared
    with accessing(folder):
        for index, (inputs, baseline) in enumerate(
            zip(prepared.samples, checker.baselines, strict=True)
        ):
            write_npz(folder / "inputs" / f"{index:04}.npz", inputs)
            if with_outputs:
                outputs = {n: value for n, value in baseline.items() if n not in checker.excused}
                write_npz(folder / "outputs" / f"{index:04}.npz", outputs)


def save_baselines(folder: Path, baselines: list[Values]) -> None:
    """Keep the first baselines in the run folder, where runs and hosts are compared by value."""
    room = KEPT_BYTES
    with suppress(OSError):  # without them, comparisons fall back on the digest in the report
        for index, baseline in enumerate(baselines[:KEPT_BASELINES]):
            if (room := room - size_of(baseline)) < 0:
                return
            write_npz(folder / f"{index:04}.npz", baseline)
