"""`modelstress compare`: two models on the same inputs, or runs against each other."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from stress.api import comparison_job, fetch_runtimes
from stress.cli.execute import announce, execute
from stress.cli.output import conclude, progress_bar
from stress.cli.parser import Parser, checked
from stress.planning import values
from stress.planning.build import build_plan
from stress.planning.comparisons import require_two
from stress.planning.discovery import is_run_folder
from stress.schema.errors import InputError
from stress.storage.folder import RunFolder

USAGE = "A.onnx B.onnx [options]\n       %(prog)s RUN RUN... [options]"
DESCRIPTION = """\
Two models: run both on the same inputs, and show how far their outputs agree, their
speed, memory and size, and the layers that add most error.
Runs: show what changed in speed, memory, findings and outputs, and judge the last.

examples:
  modelstress compare float.onnx int8.onnx --require 'cosine>0.99' --require 'top1>98%'
  modelstress compare cpu=m.onnx gpu=m.onnx --provider gpu:cuda
  modelstress compare monday/ tuesday/ wednesday/ --atol 1e-5"""
EPILOG = "exit codes: 0 nothing failed or got worse, 1 something did, 2 it cannot be judged"
RUN_LIMITS = {"max_slowdown": (10, "slower"), "max_memory_growth": (20, "larger")}


def main(arguments: Sequence[str]) -> int:
    parser = Parser("compare", USAGE, DESCRIPTION, EPILOG)
    parser.add_models()
    for key, (default, what) in RUN_LIMITS.items():
        help = f"how much {what} the last run may be (default {default})"
        parser.group("runs").add_argument(
            f"--{key.replace('_', '-')}", type=checked(values.percent), metavar="PERCENT", help=help
        )
    parser.add_options(but=["compare", "schedule", "save_samples", "shmsize", "isolate"])
    parser.add_out()
    parser.add_printing("progress lines, and no bar")
    args = parser.read(arguments)
    if len(paths := [*args.paths, *args.models]) < 2:
        parser.error("name two models, or two runs or more")
    runs = [path for path in paths if path.lower().endswith(".json") or is_run_folder(Path(path))]
    models = [path for path in paths if path.lower().endswith((".onnx", ".ort"))]
    if runs and models:
        raise InputError(f"{runs[0]} is a run, and {models[0]} a model. Name two of one kind.")
    for key, (default, _) in RUN_LIMITS.items():
        if getattr(args, key) is None:
            setattr(args, key, default)
        elif not runs:
            flag = f"--{key.replace('_', '-')}"
            raise InputError(f"{flag} is for comparing runs, and these are models. Use --require.")
    if not runs:
        return compare_models(paths, args)
    from stress.cli.compare_runs import compare_runs

    return compare_runs(list(map(Path, paths)), args)


def compare_models(paths: list[str], args: argparse.Namespace) -> int:
    require_two(plan := build_plan(paths, args.flags, open_ended=False, compares=True))
    fetch_runtimes(plan, announce)
    return conclude(execute(comparison_job(plan, RunFolder(args.out)), progress_bar(args)), args)
