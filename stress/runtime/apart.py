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
from stress.tensors.differences import names_with_nan
from stress.tensors.formats import write_npz
from stress.tensors.types import Values

SOUND = ".sound"
KILLED = -9  # for lack of memory, which a large input may fairly cause


class ApartRun(NamedTuple):
    returned: int  # from this many of the inputs
    crash: str | None  # how the process ended on the next one
    sound: int  # of those that it returned from: with no error and no NaN


def run_apart(
    model: ModelPlan, threads: int, content: bytes | None, inputs: Sequence[Values], limit_s: float
) -> ApartRun:
    """The inputs must be tensors of numpy's own types."""
    with tempfile.TemporaryDirectory(prefix="modelstress-") as scratch:
        files = [Path(scratch, f"{number}.npz") for number in range(len(inputs))]
        for file, values in zip(files, inputs, strict=True):
            write_npz(file, values)
        if content:
            Path(scratch, "model").write_bytes(content)
        job, status = msgspec.json.encode([scratch, model, threads, len(inputs)]), KILLED
        # This engine's own command line, with this module in the place of its first argument.
        command = [*sys.orig_argv[: 1 - len(sys.argv)], __name__, *sys.argv[2:]]
        with suppress(subprocess.TimeoutExpired):
            run = subprocess.run(command, input=job, capture_output=True, timeout=limit_s)
            status = run.returncode
        returned = sum(not file.exists() for file in files)
        sound = sum(file.with_suffix(SOUND).exists() for file in files)
    has_crashed = returned < len(inputs) and status not in (0, 1, KILLED)
    return ApartRun(returned, status_name(status) if has_crashed else None, sound)


def main() -> None:
    """Each input's file is removed once the model has returned from it."""
    die_with_parent()
    job = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[str, ModelPlan, int, int])
    scratch, model, threads, count = job
    content = Path(scratch, "model").read_bytes() if Path(scratch, "model").exists() else None
    session = Session(model, SessionSettings(find_providers(model), threads), content)
    for number in range(count):
        with np.load(file := Path(scratch, f"{number}.npz")) as saved, suppress(Exception):
            outputs = session.run({name: saved[name] for name in session.input_names & set(saved)})
            if not names_with_nan(outputs):
                file.with_suffix(SOUND).touch()
        file.unlink()
