"""What changed from run to run."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from stress.cli.console import show
from stress.cli.output import write_bytes
from stress.planning.options import Settings
from stress.report import words
from stress.report.answers import trend
from stress.report.summary import titled
from stress.report.terminal import labelled, table, text
from stress.schema.errors import InputError
from stress.schema.plan import Tolerance, safe_file_name
from stress.schema.report import ModelReport, Report
from stress.storage.baselines import saved_differences, unproven_outputs
from stress.storage.formats import read_stored
from stress.verdict import changes
from stress.verdict.changes import Change
from stress.verdict.weaker_checks import weaker_checks

OUTCOME_STYLES = {"fine": "", "worse": "bold red", "changed": "bold red", "not judged": "yellow"}


class StoredReport(NamedTuple):
    folder: Path
    report: Report


def compare_runs(paths: list[Path], args: argparse.Namespace) -> int:
    files = [path / "report.json" if path.is_dir() else path for path in paths]
    runs = [StoredReport(file.parent, read_stored(file, Report)) for file in files]
    *earlier, before, last = runs
    rows = list(all_changes(before, last, args))
    # A loss that is small every night, or that began before the last two, shows only from afar.
    left_out = [run for run in earlier if any(changes.obstacles(run.report, last.report))]
    if first := next((run for run in earlier if run not in left_out), None):
        for old, new in changes.pairs(first.report, last.report):
            rows += (
                row._replace(what=f"{row.what} since the first") for row in costs(old, new, args)
            )
    obstacles = list(dict.fromkeys(changes.obstacles(before.report, last.report)))
    code, word, sentence = changes.conclusion(rows, obstacles)
    if earlier:
        sentence += f" A is {before.folder}, and B is {last.folder}."
    if left_out:
        sentence += f" Not comparable with B: {', '.join(str(run.folder) for run in left_out)}."
    if args.json:
        result = {"verdict": word, "reason": sentence, "changes": [row._asdict() for row in rows]}
        write_bytes(msgspec.json.encode(result) + b"\n")
    elif not args.quiet:
        show_changes([run.report for run in runs], rows)
    verdict = text(word, f"bold {('green', 'red', 'yellow')[code]}") + text(f": {sentence}")
    show(verdict, error=args.json)
    return code


def show_changes(reports: list[Report], rows: list[Change]) -> None:
    for model in reports[-1].models if len(reports) > 2 else ():
        show(*titled(trend(reports, model.label)), "")
    sides = [
        (side, f"{report.folder}: {report.verdict}, {words.versions(report.environment)}")
        for side, report in zip("AB", reports[-2:], strict=True)
    ]
    cells = [
        [*map(text, row[:4]), text(row.judgement, OUTCOME_STYLES[row.outcome])] for row in rows
    ]
    show(labelled(sides), "", table(("model", "", "A", "B", "change"), cells, left=5), "")


def all_changes(a: StoredReport, b: StoredReport, args: argparse.Namespace) -> Iterator[Change]:
    given = tolerance_in(args)
    for old, new in changes.pairs(a.report, b.report):
        # The run under test must not set the bar that it is held to.
        tolerance = given or words.plan_of(a.report, old.name).run_tolerance
        count = old.samples.count if old.samples else 0
        saved = baselines(a, old), baselines(b, new), count, tolerance
        by_value, unproven = partial(saved_differences, *saved), partial(unproven_outputs, *saved)
        yield from changes.platforms(old, new)
        yield from costs(old, new, args)
        yield from changes.outputs(old, new, by_value, unproven, tolerance is not None)
    yield from changes.findings(a.report, b.report)
    yield from weaker_checks(a.report, b.report)


def costs(old: ModelReport, new: ModelReport, args: argparse.Namespace) -> Iterator[Change]:
    yield from changes.speeds(old, new, args.max_slowdown / 100)
    yield from changes.memory(old, new, args.max_memory_growth / 100)


def tolerance_in(args: argparse.Namespace) -> Tolerance | None:
    settings: Settings = {}
    for option, value in args.flags:
        if option.key not in ("atol", "rtol"):
            raise InputError(
                f"{option.flag} is for comparing two models, and these are runs. Drop it."
            )
        option.apply(settings, value, Path(), f"{option.flag} {value}")
    return Tolerance(**settings) if settings else None


def baselines(run: StoredReport, model: ModelReport) -> Path:
    """A cluster keeps one copy for all the hosts that agree."""
    digest = model.session and model.session.baseline_sha256
    same = (m for m in run.report.models if m.session and m.session.baseline_sha256 == digest)
    folders = [run.folder / "baselines" / safe_file_name(m.label) for m in (model, *same)]
    return next(filter(Path.is_dir, folders), folders[0])
