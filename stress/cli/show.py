"""`modelstress show`: a run that is going, finished or killed."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from stress.cli.output import conclude
from stress.cli.parser import Parser
from stress.cli.run import is_live
from stress.report.files import EXPORTERS
from stress.schema.report import Report, Snapshot
from stress.supervisor.stored_run import StoredRun, find_run
from stress.verdict.outcome import as_still_going

DESCRIPTION = """\
Open the dashboard on a run, which goes on undisturbed. RUN is its folder, and by
default the newest in modelstress-runs. A killed run gets the reports that it lacks."""
EPILOG = "exit codes: the run's own; for one that is still going, 1 if it has failed and else 0"


def main(arguments: Sequence[str], dashboard: Callable[[Callable[[], Snapshot]], None]) -> int:
    parser = Parser("show", "[RUN] [options]", DESCRIPTION, EPILOG)
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run's folder or its report.json")
    parser.add_printing("print its summary, and open no dashboard")
    args = parser.read(arguments)
    run = StoredRun(find_run(args.run))
    if is_live(args):
        dashboard(run.snapshot)
    report = run.snapshot().report
    if run.was_killed:
        report = with_missing_files(report, run.folder)
    return conclude(as_still_going(report) if run.is_live else report, args)


def with_missing_files(report: Report, folder: Path) -> Report:
    written = []
    for name, export in EXPORTERS.items():
        content = export(report)
        with suppress(OSError), (folder / name).open("xb") as file:  # nothing is overwritten
            file.write(content)
            written.append(name)
    note = f"Rebuilt from its last checkpoint: {', '.join(written)}."
    return replace(report, notes=(*report.notes, note)) if written else report
