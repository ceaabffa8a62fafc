"""The main command, and the demo."""

import argparse
import os
from collections.abc import Sequence

from msgspec.structs import replace

import sample_models
from stress import __version__
from stress.api import Job, fetch_runtimes
from stress.cli.execute import Viewer, announce, execute
from stress.cli.output import conclude, progress_lines
from stress.cli.parser import Parser, checked
from stress.planning.build import REFERENCE_TOLERANCES, build_plan
from stress.schema.errors import InputError
from stress.schema.plan import ModelPlan, Plan
from stress.schema.units import parse_whole
from stress.storage.folder import RunFolder

DESCRIPTION = """\
Run ONNX models together, check every output, and explain what fails.
A MODEL is an .onnx or .ort file, a folder, a Hugging Face export or a plan.

  modelstress demo                                  five sample models, live
  modelstress a.onnx b.onnx -d 8h --no-tui          an overnight soak
  modelstress a.onnx --input x.npy --reference y.npy
  modelstress a.onnx --runtime /opt/venv --provider cuda
  modelstress a.onnx --runtime onnxruntime==1.20.1
  modelstress a.onnx b.onnx --rate a:30 --require 'a:p99<20ms' -d 10m
  modelstress smollm/ --prompt 'Once upon a time' --require 'tokens>20/s'
With NAME: in front, as in a:30, a value applies to that model alone.

commands, each with its own --help:
  audit          hold every node to independent results, on hard inputs too
  capacity       find how many streams this machine holds
  compare        two models on the same inputs, or what changed between runs
  show, replay   look at a run; run a saved failure again
  inspect        show a model, and the inputs that a run would give it
  interference   measure how much the models slow each other
  perf, mldev    take odp_ml_perf's and dpdk-test-mldev's command lines

exit codes: 0 pass, 1 fail, 2 could not run, 128 + signal stopped early"""
DEVICE_ATOL, DEVICE_RTOL = 2e-2, 1e-2
# With any of these, the demo leaves out its input and reference files.
RESHAPING = ("inputs", "shapes", "dims", "batch", "ranges", "constants", "samples", "cpu_reference")


def run_models(arguments: Sequence[str], dashboard: Viewer) -> int:
    parser = run_parser("", "MODEL... [options]", DESCRIPTION)
    parser.add_models()
    parser.add_argument("--version", action="version", version=f"modelstress {__version__}")
    args = parser.read(arguments)
    return run_plan(
        build_plan([*args.paths, *args.models], args.flags, is_live(args)), args, dashboard
    )


def demo(arguments: Sequence[str], dashboard: Viewer) -> int:
    description = "Run the five sample models on their input and reference files."
    args = run_parser("demo", "[options]", description).read(arguments)
    own_inputs = any(
        option.field in RESHAPING or (option.field == "compare" and text == "0")
        for option, text in args.flags
    )
    files = sorted(sample_models.FOLDER.glob("*.onnx" if own_inputs else "plan.toml"))
    plan = build_plan(list(map(str, files)), args.flags, is_live(args))
    if not any(option.field in REFERENCE_TOLERANCES for option, _ in args.flags):
        plan = replace(plan, models=tuple(map(allowing_for_devices, plan.models)))
    return run_plan(plan, args, dashboard)


def allowing_for_devices(model: ModelPlan) -> ModelPlan:
    """Devices multiply in fewer bits: CUDA in TF32, and OpenVINO in 7 where a CPU lacks VNNI."""
    if not (model.on_device and model.references):
        return model
    atol = max(2 * (model.ref_atol or 0), DEVICE_ATOL)
    return replace(model, ref_atol=atol, ref_rtol=DEVICE_RTOL)


def run_parser(command: str, usage: str, description: str) -> Parser:
    parser = Parser(command, usage, description)
    parser.add_options()
    add_output_options(parser)
    cluster = parser.group("cluster")
    cluster.add_argument(
        "--cluster", metavar="ADDRESS", help="run on every worker of this Dask scheduler"
    )
    for flag, what in (
        ("ca-file", "certificate authority"),
        ("cert", "certificate"),
        ("key", "key"),
    ):
        cluster.add_argument(
            f"--tls-{flag}", metavar="FILE", help=f"the {what} for a tls:// address"
        )
    return parser


def add_output_options(parser: Parser) -> None:
    parser.set_defaults(cluster=None, tls_ca_file=None, tls_cert=None, tls_key=None)
    parser.add_out()
    output = parser.group("output")
    parser.add_printing("progress lines, and no dashboard")
    help = "serve Prometheus metrics (default host 127.0.0.1)"
    output.add_argument("--metrics", metavar="[HOST:]PORT", type=checked(endpoint), help=help)


def endpoint(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    return host.strip("[]") or "127.0.0.1", parse_whole(port, 1, 65535)


def is_live(args: argparse.Namespace) -> bool:
    is_declined = args.no_tui or args.quiet or args.json
    return not is_declined and os.isatty(0) and os.isatty(1) and os.environ.get("TERM") != "dumb"


def run_plan(plan: Plan, args: argparse.Namespace, dashboard: Viewer) -> int:
    live, tls = is_live(args), (args.tls_ca_file, args.tls_cert, args.tls_key)
    if any(tls) and not args.cluster:
        raise InputError("the --tls options belong to a cluster. Add --cluster ADDRESS.")
    job: Job | None = None
    if args.metrics:  # first, so that a port that is taken leaves no run folder behind
        from stress.cli.metrics_server import serve_metrics

        host, port = args.metrics
        serve_metrics(host, port, lambda: job.run.snapshot() if job else None)
    cluster = None
    if args.cluster:
        from stress.cluster.connect import connect

        cluster = connect(plan, args.cluster, *tls)
    else:
        fetch_runtimes(plan, announce)
    job = Job(plan, RunFolder(args.out), cluster, announce if plan.verbose and not live else None)
    return conclude(execute(job, dashboard if live else progress_lines(args)), args)
