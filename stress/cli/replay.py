"""`modelstress replay`: run a saved failure again. A bundle is data, and names no code to load."""

from collections.abc import Sequence
from pathlib import Path

from stress.cli.console import show
from stress.cli.execute import Viewer
from stress.cli.parser import Parser
from stress.cli.run import add_output_options, run_plan
from stress.planning.audits import BUDGET_S, audit_plan
from stress.planning.replay import find_bundle, replay_plan
from stress.schema.errors import InputError
from stress.schema.facts import Phase
from stress.schema.report import Bundle
from stress.storage.formats import read_stored
from stress.verdict.failures import when

DESCRIPTION = """\
Run a saved failure again, with the calls before it and the models beside it, until well past
the call that failed or for a minute. -c and -d replace both limits, and the other options the
saved settings. PATH is a folder under a run's failures/.
Exits 1 if it fails again, and 2 if the call was not reached or a condition was lacking."""
OPTIONS = ["count", "duration", "timeout", "load_timeout", "workers", "pin", "intra_threads"]
OPTIONS += ["runtime", "custom_ops", "provider", "provider_option", "provider_library", "device_id"]
OPTIONS += ["session_config", "atol", "rtol", "ref_atol", "ref_rtol", "rate", "verbose"]


def main(arguments: Sequence[str], dashboard: Viewer) -> int:
    parser = Parser("replay", "PATH [options]", DESCRIPTION)
    parser.add_argument("path", metavar="PATH", help="a failure bundle, or its failure.json")
    parser.add_argument("--model", metavar="FILE", help="the model, if the bundle has no copy")
    parser.add_options(OPTIONS)
    add_output_options(parser)
    args = parser.read(arguments)
    folder = find_bundle(Path(args.path))
    bundle = read_stored(folder / "failure.json", Bundle)
    plan = replay_plan(bundle, folder, args.model, args.flags)
    failure = bundle.failure
    if failure.phase == Phase.AUDIT.label:
        plan, args.no_tui = audit_plan(plan, plan.duration_s or BUDGET_S), True
    show(f"Replaying {failure.kind} in {bundle.model}, from {failure.time} ({when(failure)}).")
    try:
        return run_plan(plan, args, dashboard)
    except InputError as error:
        used = dict.fromkeys(name for model in bundle.plan.models for name in model.custom_ops)
        if used and not plan.models[0].custom_ops:
            raise InputError(f"{error} The run that failed used {', '.join(used)}.") from None
        raise
