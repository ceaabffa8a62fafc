"""intervals.jsonl: a run's history, a line at a time, in a file that stays under a fixed size."""

import itertools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from stress.schema.report import Snapshot
from stress.schema.series import average
from stress.schema.units import MB, timestamp

LIMIT = 32 * MB
MOST_ROWS = 64  # in a line; a larger cluster gets one for each model over all hosts
Line = dict[str, Any]


class IntervalLog:
    """Its methods raise OSError."""

    def __init__(self, path: Path, limit: int = LIMIT) -> None:
        self.path, self.limit = path, limit
        self.file = path.open("xb", buffering=0)

    def append(self, line: Line) -> None:
        content = msgspec.json.encode(line) + b"\n"
        if self.file.tell() + len(content) > self.limit:
            self.thin(line["t"])
        start = self.file.tell()
        if self.file.write(content) < len(content):  # half a line would spoil the next one too
            self.file.seek(self.file.truncate(start))
            raise OSError("No space left on device")

    def thin(self, now_s: float) -> None:
        """The newest quarter stays, and at most as many lines cover all before it evenly."""
        draft = self.path.with_suffix(".partial")
        try:
            with self.path.open("rb") as old, draft.open("wb") as new:
                count = sum(1 for _ in old)
                old.seek(0)
                earlier = itertools.islice(old, count - count // 4)
                # A power of two, so that each step is made of whole steps of the last thinning.
                step_s = 2.0 ** math.ceil(math.log2((now_s + 1) / (count // 4 + 1)))
                lines = thinned(map(msgspec.json.decode, earlier), step_s)
                new.writelines(msgspec.json.encode(line) + b"\n" for line in lines)
                new.writelines(old)
                new.flush()
                os.fsync(new.fileno())
            self.file.close()  # Windows replaces no open file
            draft.replace(self.path)
        finally:
            with suppress(OSError):
                draft.unlink()
            if self.file.closed:
                self.file = self.path.open("ab", buffering=0)

    def flush(self) -> None:
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()


def thinned(lines: Iterator[Line], step_s: float) -> Iterator[Line]:
    """The last of each step. Its counts are totals, and it takes on the others' slowest calls."""
    for _, group in itertools.groupby(lines, lambda line: line["t"] // step_s):
        slowest: dict[int, float] = {}
        for line in group:
            for number, row in enumerate(line["models"]):
                if "max_ms" in row:
                    slowest[number] = row["max_ms"] = max(row["max_ms"], slowest.get(number, 0))
        yield line


def interval_line(snapshot: Snapshot, since_s: float) -> Line:
    """Counts since the start, and speeds since the last line."""
    models = []
    rows = list(zip(snapshot.report.models, snapshot.recent, strict=True))
    if snapshot.report.combined and len(rows) > MOST_ROWS:
        rows = [(model, ()) for model in snapshot.report.combined]
    for model, recent in rows:
        line: dict[str, object] = {"name": model.name} | (
            {"host": model.host} if model.host else {}
        )
        line |= {
            key: getattr(model, key) for key in ("state", "inferences", "mismatches", "errors")
        }
        if points := [point for point in recent[-8:] if point.t > since_s + 0.01]:
            point = average(points)
            speeds = ("throughput_per_s", "p50_ms", "p99_ms", "max_ms")
            line |= {key: float(f"{getattr(point, key):.4g}") for key in speeds}
        models.append(line)
    usage = asdict(snapshot.usage) if snapshot.usage else {}
    return {
        "time": timestamp(),
        **{key: round(value) for key, value in usage.items() if value is not None},
        "t": round(snapshot.report.seconds, 1),
        "failing_findings": sum(f.severity == "fail" for f in snapshot.report.findings),
        "models": models,
    }
