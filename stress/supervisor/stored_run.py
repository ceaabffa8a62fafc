"""A run as its folder shows it: live, finished or killed. Looking only reads its files."""

import os
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from stress.schema.errors import InputError, accessing
from stress.schema.report import ModelReport, Point, Report, Snapshot, Usage
from stress.schema.series import Series
from stress.storage.folder import OWN_FILES, RUNS
from stress.storage.formats import read_stored
from stress.storage.liveness import is_live
from stress.supervisor.progress import progress
from stress.supervisor.totals import RECENT_POINTS
from stress.verdict.outcome import as_killed

COUNTS = ("state", "inferences", "mismatches", "errors")
SPEEDS = ("throughput_per_s", "p50_ms", "p99_ms", "max_ms")


def find_run(given: str | None) -> Path:
    """With none given, the newest."""
    if not given:
        with accessing(RUNS):
            runs = [file.parent for file in RUNS.glob("*/intervals.jsonl")]
        if not runs:
            raise InputError(f"there is no run in {RUNS}/. Name a run's folder.")
        given = str(max(runs, key=lambda run: (run.name[:15], len(run.name), run.name)))
    if (path := Path(given)).is_file():
        return path.parent if path.name in OWN_FILES else path
    if not (path / "report.json").is_file():
        raise InputError(f"{path}: it has no report.json. Name a run's folder, once it has begun.")
    return path


class StoredRun:
    def __init__(self, path: Path) -> None:
        self.file = path / "report.json" if path.is_dir() else path
        self.folder, self.offset, self.inode = self.file.parent, 0, 0
        self.is_live = self.was_killed = False
        self.series: dict[object, Series[Point]] = defaultdict(Series)  # by model and host
        self.recent: dict[object, deque[Point]] = defaultdict(lambda: deque(maxlen=RECENT_POINTS))
        self.rows: dict[object, dict[str, Any]] = {}
        self.usage: Series[Usage] = Series()
        self.latest_usage: Usage | None = None
        self.t = 0.0
        self.last = self.read()

    def snapshot(self) -> Snapshot:
        if self.is_live:
            with suppress(InputError):  # its folder may be moved or removed meanwhile
                self.last = self.read()
        return self.last

    def read(self) -> Snapshot:
        was_live = is_live(self.folder)  # first, or a run that ends meanwhile would seem killed
        report = replace(read_stored(self.file, Report), folder=str(self.folder))
        self.is_live = was_live and not report.complete
        self.was_killed = not (was_live or report.complete)
        if report.complete:
            recent = tuple(model.series[-RECENT_POINTS:] for model in report.models)
            return Snapshot(report, recent, (None, *report.usage)[-1], 1.0, None, "finished")
        self.read_lines()
        models = tuple(self.updated(model, report.seconds) for model in report.models)
        report = replace(
            report, models=models, usage=tuple(self.usage.rows), seconds=max(self.t, report.seconds)
        )
        recent = tuple(tuple(self.recent[model.name, model.host]) for model in models)
        done, left_s = progress(report.plan, models)
        if self.is_live:
            return Snapshot(report, recent, self.latest_usage, done, left_s, "running")
        return Snapshot(as_killed(report), recent, self.latest_usage, done or 0.0, None, "killed")

    def updated(self, model: ModelReport, checkpoint_s: float) -> ModelReport:
        """Lines come more often than checkpoints, and only they have the history."""
        key = model.name, model.host
        row = self.rows.get(key, {}) if self.t > checkpoint_s else {}
        return replace(
            model, series=tuple(self.series[key].rows), **{n: row[n] for n in COUNTS if n in row}
        )

    def read_lines(self) -> None:
        """Only those that are new, and whole."""
        with suppress(OSError), (self.folder / "intervals.jsonl").open("rb") as file:
            if (inode := os.fstat(file.fileno()).st_ino) != self.inode:  # it was thinned
                self.inode, self.offset = inode, 0
            file.seek(self.offset)
            while (line := file.readline()).endswith(b"\n"):
                self.offset += len(line)
                with suppress(msgspec.MsgspecError, KeyError, TypeError):  # lost with the power
                    self.take(msgspec.json.decode(line))

    def take(self, line: dict[str, Any]) -> None:
        if line["t"] < self.t:
            return
        self.t = float(line["t"])
        if "memory_bytes" in line:
            self.latest_usage = msgspec.convert(line, Usage)
            self.usage.add(self.latest_usage)
        for row in line["models"]:
            key = row["name"], row.get("host")
            before, self.rows[key] = self.rows.get(key, {}), row
            failures = sum(row[name] - before.get(name, 0) for name in ("mismatches", "errors"))
            if "p50_ms" in row:
                point = msgspec.convert(
                    {n: row[n] for n in SPEEDS} | {"t": self.t, "failures": failures}, Point
                )
                self.series[key].add(point)
                self.recent[key].append(point)
