"""`modelstress audit`: the deep audit, of models or of a saved failure, with no soak."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from stress.api import Job, fetch_runtimes
from stress.cli.execute import announce, execute
from stress.cli.output import conclude, progress_bar
from stress.cli.parser import Parser, checked
from stress.planning.audits import AUDIT_OPTIONS, BUDGET_S, audit_plan
from stress.planning.build import build_plan
from stress.planning.replay import find_bundle, replay_plan
from stress.schema.report import Bundle
from stress.schema.units import parse_seconds
from stress.storage.folder import RunFolder
from stress.storage.formats import read_stored

DESCRIPTION = """\
Hold every node of each model to independent results: on ordinary and hard inputs, with one
thread and many, and in memory that is filled two ways. A fault is shrunk to a minimal model.
A MODEL may also be one failure bundle, whose input is then audited."""


def main(arguments: Sequence[str]) -> int:
    parser = Parser("audit", "MODEL... [options]", DESCRIPTION)
    parser.add_models()
    help = "about the longest to take, for all models together (default 60s)"
    how = {"type": checked(parse_seconds), "default": BUDGET_S, "metavar": "TIME"}
    parser.add_argument("-d", "--duration", help=help, **how)  # type: ignore[arg-type]
    parser.add_argument("--model", metavar="FILE", help="the model, if a bundle has no copy")
    parser.add_options(AUDIT_OPTIONS)
    parser.add_out()
    parser.add_printing("progress lines, and no bar")
    args = parser.read(arguments)
    paths = [*args.paths, *args.models]
    if len(paths) == 1 and is_bundle(Path(paths[0])):
        folder = find_bundle(Path(paths[0]))
        bundle = read_stored(folder / "failure.json", Bundle)
        plan = replay_plan(bundle, folder, args.model, args.flags)
        plan = replace(plan, models=plan.models[:1])
    else:
        plan = build_plan(paths, args.flags, open_ended=False)
    plan = audit_plan(plan, args.duration)
    fetch_runtimes(plan, announce)
    job = Job(plan, RunFolder(args.out), on_log=announce if plan.verbose else None)
    return conclude(execute(job, progress_bar(args)), args)


def is_bundle(path: Path) -> bool:
    return path.name == "failure.json" or any(
        (path / name).exists() for name in ("failure.json", "failures")
    )
