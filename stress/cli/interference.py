"""`modelstress interference`: how much the models slow each other, and what helps."""

import itertools
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stress.api import Job, fetch_runtimes
from stress.cli.console import show
from stress.cli.execute import announce, execute
from stress.cli.parser import Parser, checked
from stress.planning.build import build_plan
from stress.planning.options import GROUPS, INPUT_KEYS
from stress.report.interference import Interference, Threads, matrix, show_interference
from stress.report.summary import verdict
from stress.schema.errors import InputError, accessing
from stress.schema.plan import ModelPlan, Plan, Stage, one_by_one
from stress.schema.report import Report
from stress.schema.units import parse_seconds
from stress.storage.folder import RunFolder, new_folder
from stress.system.limits import cpu_budget
from stress.verdict.limits import disturbance_note

DESCRIPTION = """\
Run each model alone, in pairs and all together, and show the slowdowns as a matrix.
Then try other thread settings and no spinning, with all running. Every output is checked."""
OPTIONS = INPUT_KEYS + [option.key for option in GROUPS["runtime"]]
OPTIONS += ["atol", "rtol", "workers", "isolate", "timeout", "load_timeout"]
ROUNDS = 3
SHORTEST_STAGE_S = 0.1
MATRIX_SHARE = 0.5  # of the budget


def main(arguments: Sequence[str]) -> int:
    started = time.monotonic()
    parser = Parser("interference", "MODEL MODEL... [options]", DESCRIPTION)
    parser.add_models()
    help = "about how long to take (default 60s)"
    parser.add_argument(
        "-d",
        "--duration",
        "--budget",
        type=checked(parse_seconds),
        default=60.0,
        metavar="TIME",
        help=help,
    )
    parser.add_argument("--no-tui", action="store_true", help="no effect: there is no dashboard")
    parser.add_options(OPTIONS, but=["save_samples"])
    parser.add_out()
    args = parser.read(arguments)
    plan = flat_out(build_plan([*args.paths, *args.models], args.flags, open_ended=False))
    everyone = tuple(range(len(plan.models)))
    if not plan.checks_outputs:
        raise InputError(
            "interference checks every output, and the plan has compare = false. Drop it."
        )
    if len(everyone) < 2:
        raise InputError("interference needs two models or more. A file may be named twice.")
    sizes = dict.fromkeys((1, 2, len(everyone)))
    groups = [group for size in sizes for group in itertools.combinations(everyone, size)]
    stage_s = args.duration * MATRIX_SHARE / (ROUNDS * len(groups))
    if stage_s < SHORTEST_STAGE_S:
        needed = args.duration * SHORTEST_STAGE_S / stage_s
        raise InputError(
            f"{len(groups)} combinations need more time. Give --duration {needed + 1:.0f}s."
        )
    fetch_runtimes(plan, announce)
    root = Path(args.out) if args.out else new_folder()
    share = max(1, cpu_budget() // plan.threads_at_once)
    used = {share if model.intra_threads is None else model.intra_threads for model in plan.models}
    first = measure(plan, groups * ROUNDS, stage_s, root / "matrix")
    spins = all(model.spinning is not False for model in plan.models)
    reports = {Threads(used.pop() if len(used) == 1 else None, spins): first}
    overhead_s = time.monotonic() - started - stage_s * ROUNDS * len(groups)
    trials = [Threads(count, spins) for count in (1, share, cpu_budget(), 0)]
    trials += [Threads(count, spinning=False) for count in (share, 0) if count != 1]
    others = [threads for threads in dict.fromkeys(trials) if threads not in reports]
    last = first
    for position, threads in enumerate(others):
        left_s = (args.duration - (time.monotonic() - started)) / (len(others) - position)
        if last.verdict != "pass" or left_s <= 0:
            break
        stage_s = max(SHORTEST_STAGE_S, (left_s - overhead_s) / ROUNDS)
        retuned = replace(plan, models=tuple(with_threads(m, threads) for m in plan.models))
        name = f"threads-{threads.intra}" + "-no-spinning" * (not threads.spinning)
        last = reports[threads] = measure(retuned, [everyone] * ROUNDS, stage_s, root / name)
    if last.verdict != "pass":
        show(*verdict(last))
        return last.exit_code
    measured: Interference = matrix(
        reports, [threads for threads in others if threads not in reports]
    )
    with accessing(root):
        (root / "interference.json").write_bytes(msgspec.json.format(msgspec.json.encode(measured)))
    show(
        *show_interference(measured, cpu_budget()),
        f"\nreports: {root}",
        *filter(None, [disturbance_note(first.models)]),
        f"PASS: {first.reason}",
    )
    return 0


def with_threads(model: ModelPlan, threads: Threads) -> ModelPlan:
    spinning = model.spinning if threads.spinning else False
    return replace(model, intra_threads=threads.intra, spinning=spinning)


def flat_out(plan: Plan) -> Plan:
    """A plan file's pacing and limits describe a soak, not this measurement."""
    models = tuple(model.flat_out() for model in plan.models)
    return replace(plan, models=models, schedule="concurrent", count=None, save_samples=None)


def measure(plan: Plan, groups: list[tuple[int, ...]], stage_s: float, out: Path) -> Report:
    everyone = tuple(range(len(plan.models)))
    script = one_by_one(("choose",), everyone) + one_by_one(("load", "start"), everyone)
    script += tuple(Stage("run", group) for group in groups)
    script += one_by_one(("explain",), everyone) + one_by_one(("stop", "unload"), everyone)

    def print_progress(job: Job) -> None:
        while not job.is_over(3):
            show(
                f"{out.name}: {len(job.run.snapshot().report.legs)} of {len(groups)} measurements",
                error=True,
            )

    folder = RunFolder(str(out))
    scripted = replace(
        plan, script=script, duration_s=stage_s, fail_fast=True, strict=False, warmup=1
    )
    return execute(Job(scripted, folder), print_progress, more_to_come=True)
