"""`modelstress capacity`: how many streams this machine holds."""

from collections.abc import Sequence

from msgspec.structs import replace

from stress.api import capacity_job, fetch_runtimes
from stress.cli.execute import announce, execute
from stress.cli.output import conclude, progress_bar
from stress.cli.parser import Parser, checked
from stress.planning.build import build_plan
from stress.planning.loads import SEARCH_S, require_streams
from stress.schema.units import parse_seconds
from stress.storage.folder import RunFolder

DESCRIPTION = """\
Find the most streams that meet the requirements, with every output checked.
A stream is every model at its --rate. The answer is confirmed by a longer run.

example:
  modelstress capacity det.onnx cls.onnx --rate 15 --require 'p99<100ms'"""
EPILOG = "exit codes: 0 at least one stream holds, 1 none does or a model fails, 2 could not run"


def main(arguments: Sequence[str]) -> int:
    parser = Parser("capacity", "MODEL... --rate PER_SECOND [options]", DESCRIPTION, EPILOG)
    parser.add_models()
    help, seconds = "about how long to take (default 60s)", checked(parse_seconds)
    parser.add_argument(
        "-d", "--duration", type=seconds, default=SEARCH_S, metavar="TIME", help=help
    )
    parser.add_options(but=["count", "duration", "compare", "schedule", "save_samples"])
    parser.add_out()
    parser.add_printing("progress lines, and no bar")
    args = parser.read(arguments)
    paths = [*args.paths, *args.models]
    plan = replace(build_plan(paths, args.flags, open_ended=False), duration_s=args.duration)
    require_streams(plan)
    words = ["modelstress", *paths]
    for option, text in args.flags:
        if option.key not in ("rate", "workers"):
            words += [option.flag, text] if option.metavar else [option.flag]
    fetch_runtimes(plan, announce)
    job = capacity_job(plan, RunFolder(args.out), words)
    return conclude(execute(job, progress_bar(args)), args)
