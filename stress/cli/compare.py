"""`modelstress compare`: what changed between two runs."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from stress.cli.console import show
from stress.cli.parser import Parser, checked
from stress.planning import values
from stress.report import words
from stress.report.terminal import labelled, table, text
from stress.schema.plan import Tolerance, safe_file_name
from stress.schema.report import ModelReport, Report
from stress.schema.units import parse_number
from stress.storage.baselines import saved_differences
from stress.storage.formats import read_stored
from stress.verdict import changes
from stress.verdict.changes import Change

DESCRIPTION = "Show what changed from one run to another: speed, memory, findings and outputs."
EPILOG = (
    "exit codes: 0 nothing got worse, 1 something did or outputs changed, 2 it cannot be judged"
)
OUTCOME_STYLES = {"fine": "", "worse": "bold red", "changed": "bold red", "not judged": "yellow"}


def main(arguments: Sequence[str]) -> int:
    parser = Parser("compare", "RUN_A RUN_B [options]", DESCRIPTION, EPILOG)
    parser.add_argument(
        "runs", nargs=2, type=Path, metavar="RUN", help="a run folder or its report.json"
    )
    for flag, default, what in (("slowdown", 10, "slower"), ("memory-growth", 20, "larger")):
        help = f"how much {what} is acceptable (default {default})"
        parser.add_argument(
            f"--max-{flag}",
            type=checked(values.percent),
            default=default,
            metavar="PERCENT",
            help=help,
        )
    for flag in ("--atol", "--rtol"):
        help = "tolerance between the runs' outputs (default: the first run's own)"
        parser.add_argument(flag, type=checked(parse_number), metavar="X", help=help)
    args = parser.read(arguments)
    files = [path / "report.json" if path.is_dir() else path for path in args.runs]
    a, b = (read_stored(file, Report) for file in files)
    given = None if args.atol is args.rtol is None else Tolerance(args.atol or 0, args.rtol or 0)
    rows: list[Change] = []
    for old, new in changes.pairs(a, b):
        # The run under test must not set the bar that it is held to.
        tolerance = given or words.plan_of(a, old.name).run_tolerance
        folders = baselines(files[0], a, old), baselines(files[1], b, new)
        by_value = partial(
            saved_differences, *folders, old.samples.count if old.samples else 0, tolerance
        )
        rows += changes.platforms(old, new)
        rows += changes.speeds(old, new, args.max_slowdown / 100)
        rows += changes.memory(old, new, args.max_memory_growth / 100)
        rows += changes.outputs(old, new, by_value, tolerance is not None)
    rows += changes.findings(a, b)
    sides = [
        (side, f"{r.folder}: {r.verdict}, {words.versions(r.environment)}")
        for side, r in (("A", a), ("B", b))
    ]
    cells = [
        [*map(text, row[:4]), text(row.judgement, OUTCOME_STYLES[row.outcome])] for row in rows
    ]
    show(labelled(sides), "", table(("model", "", "A", "B", "change"), cells, left=5), "")
    code, word, sentence = changes.conclusion(rows, list(dict.fromkeys(changes.obstacles(a, b))))
    show(text(word, f"bold {('green', 'red', 'yellow')[code]}") + text(f": {sentence}"))
    return code


def baselines(file: Path, report: Report, model: ModelReport) -> Path:
    """A cluster keeps one copy for all the hosts that agree."""
    digest = model.session and model.session.baseline_sha256
    same = (m for m in report.models if m.session and m.session.baseline_sha256 == digest)
    folders = [file.parent / "baselines" / safe_file_name(m.label) for m in (model, *same)]
    return next(filter(Path.is_dir, folders), folders[0])
