"""`modelstress compare`: what changed between two runs."""

from collections.abc import Sequence
from pathlib import Path

from stress.cli.console import show
from stress.cli.parser import Parser, checked
from stress.planning import values
from stress.report import words
from stress.report.terminal import labelled, table, text
from stress.schema.facts import largest
from stress.schema.plan import Tolerance, safe_file_name
from stress.schema.report import ModelReport, Report
from stress.schema.units import parse_number
from stress.storage.baselines import saved_differences
from stress.storage.formats import read_stored
from stress.verdict import changes
from stress.verdict.causes import tolerance_flags
from stress.verdict.changes import Change

DESCRIPTION = "Show what changed from one run to another: speed, memory, findings and outputs."
EPILOG = "exit codes: 0 nothing got worse, 1 something did, 2 the runs cannot be compared"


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
        help = "tolerance between the runs' outputs (default: the runs' own)"
        parser.add_argument(flag, type=checked(parse_number), metavar="X", help=help)
    args = parser.read(arguments)
    files = [path / "report.json" if path.is_dir() else path for path in args.runs]
    a, b = (read_stored(file, Report) for file in files)
    given = None if args.atol is args.rtol is None else Tolerance(args.atol or 0, args.rtol or 0)
    found: list[Change | None] = []
    for old, new in changes.pairs(a, b):
        tolerance = given or words.plan_of(b, new.name).run_tolerance
        found.append(changes.speed(old, new, args.max_slowdown / 100))
        found.append(changes.memory(old, new, args.max_memory_growth / 100))
        found.append(outputs(old, new, [*map(baselines, files, (a, b), (old, new))], tolerance))
    rows = [*filter(None, found), *changes.findings(a, b)]
    sides = [
        (side, f"{r.folder}: {r.verdict}, {words.versions(r.environment)}")
        for side, r in (("A", a), ("B", b))
    ]
    cells = [[*map(text, row[:4]), text(row.judgement, "bold red" * row.worse)] for row in rows]
    show(labelled(sides), "", table(("model", "", "A", "B", "change"), cells, left=5), "")
    if reasons := list(dict.fromkeys(changes.obstacles(a, b))):
        show(text("NOT COMPARABLE", "bold yellow") + text(f": {'; '.join(reasons)}."))
        return 2
    if worse := [f"{row.model} {row.what}" for row in rows if row.worse]:
        known = all(row.judgement == "still there" for row in rows if row.worse)
        show(
            text("STILL FAILING" if known else "WORSE", "bold red") + text(f": {', '.join(worse)}.")
        )
        return 1
    unjudged = ", ".join(f"{row.model} {row.what}" for row in rows if row.unjudged)
    rest = f" Not judged: {unjudged}." if unjudged else ""
    show(
        text("NO WORSE", "bold green") + text(f": nothing got worse by more than is allowed.{rest}")
    )
    return 0


def baselines(file: Path, report: Report, model: ModelReport) -> Path:
    """A cluster keeps one copy for all the hosts that agree."""
    digest = model.session and model.session.baseline_sha256
    same = (m for m in report.models if m.session and m.session.baseline_sha256 == digest)
    folders = [file.parent / "baselines" / safe_file_name(m.label) for m in (model, *same)]
    return next(filter(Path.is_dir, folders), folders[0])


def outputs(
    old: ModelReport, new: ModelReport, folders: list[Path], tolerance: Tolerance | None
) -> Change | None:
    if not (old.session and new.session and old.samples and new.samples):
        return None
    digests = old.session.baseline_sha256[:8], new.session.baseline_sha256[:8]

    def change(judgement: str, worse: bool = False) -> Change:
        return Change(old.label, "outputs", *digests, judgement, worse)

    if not (old.checked and new.checked) or old.samples.sha256 != new.samples.sha256:
        return change("not compared")._replace(unjudged=True)
    if old.session.baseline_sha256 == new.session.baseline_sha256:
        return change("the same, bit for bit")
    found = saved_differences(folders[0], folders[1], old.samples.count, tolerance)
    if found is None:
        return change("DIFFERENT in their bits; a baselines folder lacks their values", True)
    if not found:
        return change(
            "within the tolerance" if tolerance else "DIFFERENT in their bits", not tolerance
        )
    atol, rtol = largest(d.atol_needed for d in found), largest(d.rtol_needed for d in found)
    flags = tolerance_flags(atol, rtol, "--") or "no tolerance"
    return change(f"DIFFERENT: {found[0].output} {found[0].summary}; {flags} would pass", True)
