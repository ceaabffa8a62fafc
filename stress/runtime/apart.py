"""Run a model in a process of its own, so that the engine outlives a crash and can shrink it."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from stress.runtime.providers import find_providers
from stress.runtime.session import Session
from stress.runtime.settings import SessionSettings
from stress.schema.plan import ModelPlan
from stress.system.processes import die_with_parent, status_name
from stress.tensors.formats import write_npz
from stress.tensors.types import Values

LIMIT_S = 300
KILLED = -9  # for lack of memory, which a large input may fairly cause


class Crash(NamedTuple):
    number: int  # of the input
    ending: str


def first_crash(
    model: ModelPlan, settings: SessionSettings, content: bytes | None, inputs: Sequence[Values]
) -> Crash | None:
    """The inputs must be tensors of numpy's own types."""
    with tempfile.TemporaryDirectory(prefix="modelstress-") as scratch:
        folder = Path(scratch)
        for number, values in enumerate(inputs):
            write_npz(folder / f"{number}.npz", values)
        if content:
            (folder / "model").write_bytes(content)
        job = msgspec.json.encode([scratch, model, settings.intra_threads, len(inputs)])
        # This engine's own command line, with this module in the place of its first argument.
        command = [*sys.orig_argv[: 1 - len(sys.argv)], __name__, *sys.argv[2:]]
        try:
            status = subprocess.run(
                command, input=job, capture_output=True, timeout=LIMIT_S
            ).returncode
        except subprocess.TimeoutExpired:
            return None
        left = [number for number in range(len(inputs)) if (folder / f"{number}.npz").exists()]
    return Crash(left[0], status_name(status)) if left and status not in (0, 1, KILLED) else None


def main() -> None:
    """Each input's file is removed once the model has returned from it."""
    die_with_parent()
    job = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[str, ModelPlan, int, int])
    scratch, model, threads, count = job
    content = Path(scratch, "model").read_bytes() if Path(scratch, "model").exists() else None
    session = Session(model, SessionSettings(find_providers(model), threads), content)
    for number in range(count):
        with np.load(file := Path(scratch, f"{number}.npz")) as saved, suppress(Exception):
            session.run({name: saved[name] for name in session.input_names & set(saved)})
        file.unlink()
