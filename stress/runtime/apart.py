"""Run models in a process of their own: one that may crash, or that the run has not touched."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from stress.runtime.ort import error_text
from stress.runtime.providers import find_providers
from stress.runtime.session import Session
from stress.runtime.settings import SessionSettings
from stress.schema.plan import ModelPlan
from stress.system.cpus import ALL_CPUS, move_to
from stress.system.processes import SIGKILL, die_with_parent, status_name
from stress.tensors.differences import digest
from stress.tensors.packing import packed, unpacked
from stress.tensors.types import Values, copy_of


class Request(NamedTuple):
    inputs: Values
    part: int = 0
    digest: str | None = None  # if it has one, outputs that have another are saved


class ApartJob(msgspec.Struct, frozen=True):
    """One session's calls, through files in a folder. An input's goes when its call returns."""

    folder: str
    model: ModelPlan
    threads: int
    calls: list[tuple[int, str | None]]  # each request's part and digest

    def file(self, number: int, side: str) -> Path:
        return Path(self.folder, f"{number}.{side}")

    @property
    def returned(self) -> int:
        return sum(not self.file(number, "in").exists() for number in range(len(self.calls)))

    @property
    def state_file(self) -> Path:
        """It is empty from when the job begins, and then has the reason if the job cannot go on."""
        return Path(self.folder, "state")

    @property
    def is_unfinished(self) -> bool:
        return self.returned < len(self.calls)

    @property
    def obstacle(self) -> str:
        """As in "the process took over 5 s"."""
        return self.state_file.read_text(encoding="utf-8") if self.state_file.exists() else ""


def write_job(
    folder: Path,
    model: ModelPlan,
    threads: int,
    content: bytes | None,
    requests: Sequence[Request],
) -> ApartJob:
    job = ApartJob(str(folder), model, threads, [(r.part, r.digest) for r in requests])
    folder.mkdir(exist_ok=True)
    for number, request in enumerate(requests):
        job.file(number, "in").write_bytes(packed(request.inputs))
    if content:
        (folder / "model").write_bytes(content)
    return job


def command_for(module: str) -> list[str]:
    """This engine's own command line, with another module in the place of its first argument."""
    return [*sys.orig_argv[: 1 - len(sys.argv)], module, *sys.argv[2:]]


def run_apart(jobs: Sequence[ApartJob], limit_s: float) -> str | None:
    """Returns how the process ended, if it crashed. Each other unfinished job gets an obstacle."""
    command, given, crash = command_for(__name__), msgspec.json.encode(jobs), None
    try:
        run = subprocess.run(command, input=given, capture_output=True, timeout=limit_s)
    except subprocess.TimeoutExpired:
        obstacle = f"took over {limit_s:g} s, which is half of --load-timeout"
    except OSError as error:
        obstacle = f"could not start: {error}"
    else:
        last_words = "".join(run.stderr.decode(errors="replace").strip().splitlines()[-1:])
        ending = status_name(run.returncode) + f" ({last_words[:300]})" * bool(last_words)
        obstacle = f"ended with {ending}"
        # The system kills for lack of memory, which a large input may fairly cause.
        crash = ending if run.returncode != -SIGKILL else None
    unfinished = [job for job in jobs if job.is_unfinished and not job.obstacle]
    has_crashed = bool(crash and unfinished and unfinished[0].state_file.exists())
    for job in unfinished[has_crashed:]:
        job.state_file.write_text(obstacle, encoding="utf-8")
    return crash if has_crashed else None


def main() -> None:
    die_with_parent()
    for job in msgspec.json.decode(sys.stdin.buffer.read(), type=list[ApartJob]):
        job.state_file.touch()
        try:
            serve(job)
        except Exception as error:
            job.state_file.write_text(f"failed: {error_text(error)}", encoding="utf-8")


def serve(job: ApartJob) -> None:
    file = Path(job.folder, "model")
    move_to(job.model.pin or ALL_CPUS)
    settings = SessionSettings(find_providers(job.model), job.threads, spin=False)
    session = Session(job.model, settings, file.read_bytes() if file.exists() else None)
    kept = []  # so that no two inputs have one address
    for number, (part, expected) in enumerate(job.calls):
        saved, own = unpacked(job.file(number, "in").read_bytes()), session.part(part)
        kept.append(copy_of({name: saved[name] for name in own.input_names & saved.keys()}))
        try:
            outputs = own.run(kept[-1])
        except Exception as error:
            job.file(number, "error").write_text(error_text(error), encoding="utf-8")
        else:
            if expected not in (None, digest([outputs])):
                job.file(number, "out").write_bytes(packed(outputs))
        job.file(number, "in").unlink()
