"""The run folder. It tells the story so far at any moment, and a failed write loses no verdict."""

import itertools
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stress.schema.errors import InputError, accessing
from stress.schema.report import Report, Snapshot
from stress.schema.units import MB
from stress.storage.intervals import IntervalLog, interval_line
from stress.storage.liveness import LIVE, mark_live

RUNS = Path("modelstress-runs")
OWN_FILES: tuple[str, ...] = (
    "report.json",
    "report.html",
    "junit.xml",
    "summary.md",
    "intervals.jsonl",
)
OWN_FILES += ("failures", "baselines")
CHECKPOINT_S = 5.0
EVERY_SECOND_FOR_S = 3600
LOG_LIMIT = 4 * MB
RESERVE = 1 * MB
READER_WAITS, READER_WAIT_S = 20, 0.05


class RunFolder:
    def __init__(self, out: str | None) -> None:
        self.path = Path(out) if out else new_folder()
        with accessing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            if taken := [name for name in OWN_FILES if os.path.lexists(self.path / name)]:
                raise InputError(
                    f"{self.path} already holds {taken[0]}, and a run is never overwritten. "
                    "Give another --out."
                )
            self.intervals = IntervalLog(self.path / "intervals.jsonl")
        # Given back before the last report is written, in case the disk fills up meanwhile.
        self.reserve = self.path / ".reserve"
        with suppress(OSError):
            self.reserve.write_bytes(os.urandom(RESERVE))
        mark_live(self.path)
        self.problem: str | None = None
        self.log_bytes = 0
        self.last_line_s = self.last_checkpoint_s = -CHECKPOINT_S
        self.findings_written = 0

    def attempt(self, write: Callable[[], object]) -> bool:
        try:
            write()
        except OSError as error:
            self.problem = error.strerror or str(error)
            return False
        return True

    def log(self, line: str) -> None:
        def append() -> None:
            with (self.path / "runtime.log").open("a", encoding="utf-8") as file:
                self.log_bytes += file.write(f"{line}\n")
                if self.log_bytes >= LOG_LIMIT:
                    file.write("(The log has reached its limit; findings keep their last lines.)\n")

        if self.log_bytes < LOG_LIMIT:
            self.attempt(append)

    @property
    def next_line_s(self) -> float:
        return self.last_line_s + (1.0 if self.last_line_s < EVERY_SECOND_FOR_S else CHECKPOINT_S)

    def record(self, snapshot: Snapshot) -> None:
        """Add a line to intervals.jsonl, and checkpoint report.json when that is due."""
        report = snapshot.report
        self.attempt(lambda: self.intervals.append(interval_line(snapshot, self.last_line_s)))
        self.last_line_s = report.seconds
        due = report.seconds - self.last_checkpoint_s >= CHECKPOINT_S - 0.05
        if not report.complete and (due or len(report.findings) != self.findings_written):
            self.last_checkpoint_s, self.findings_written = report.seconds, len(report.findings)
            # intervals.jsonl has the history, and a board's flash has only so many writes.
            models = tuple(replace(m, series=(), histogram=None) for m in report.models)
            self.write("report.json", msgspec.json.encode(replace(report, models=models, usage=())))
            self.attempt(self.intervals.flush)

    def write(self, name: str, content: bytes) -> bool:
        """Replace a file in one step, so that no reader finds half of it."""
        partial = self.path / f"{name}.partial"

        def replace_file() -> None:
            partial.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            move_over(partial, self.path / name)

        written = self.attempt(replace_file)
        with suppress(OSError):
            partial.unlink(missing_ok=True)
        return written

    def finish(self, report: Report, exporters: dict[str, Callable[[Report], bytes]]) -> Report:
        """Write the final reports. Returns the report as it stands after that."""
        self.attempt(lambda: self.reserve.unlink(missing_ok=True))
        try:
            return self.write_reports(report, exporters)
        finally:
            self.close()

    def close(self) -> None:
        self.intervals.close()
        for file in (self.reserve, self.path / LIVE):
            with suppress(OSError):
                file.unlink()

    def write_reports(
        self, report: Report, exporters: dict[str, Callable[[Report], bytes]]
    ) -> Report:
        if self.problem:
            report = noted(report, f"Parts of {self.path} could not be written: {self.problem}.")
        if all(self.write(name, export(report)) for name, export in exporters.items()):
            return report
        message = f"{self.path}: cannot write the report: {self.problem}. Free some space there."
        if report.verdict != "pass":
            return noted(report, message)
        # No file may claim a pass that the exit code does not.
        report = replace(report, verdict="error", exit_code=2, reason=message)
        for name in exporters:
            self.attempt((self.path / name).unlink)
        for name, export in exporters.items():
            self.write(name, export(report))
        return report


def move_over(source: Path, target: Path) -> None:
    """Windows refuses while a reader holds the target, which seldom lasts long."""
    for _ in range(READER_WAITS):
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(READER_WAIT_S)
    target.write_bytes(source.read_bytes())  # most readers allow that


def noted(report: Report, note: str) -> Report:
    return replace(report, notes=(*report.notes, note))


def new_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    with accessing(RUNS):
        RUNS.mkdir(exist_ok=True)
        for number in itertools.count(1):
            with suppress(FileExistsError):
                (path := RUNS / (stamp if number == 1 else f"{stamp}-{number}")).mkdir()
                break
    return path
