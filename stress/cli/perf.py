"""`modelstress perf`: odp_ml_perf's command line as a Plan, and its table from the Report."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from msgspec.structs import replace

from stress.cli import values
from stress.cli.execute import describe, run_quietly
from stress.cli.options import whole
from stress.cli.parser import Parser, checked
from stress.cli.planning import build_plan
from stress.errors import InputError
from stress.facts import TensorSpec
from stress.machine import CAN_PIN, allowed_cpus
from stress.plan import EVERY_TENSOR, Plan, TensorFile
from stress.results import ModelReport, WorkerReport
from stress.units import counted, show_shape

MODES = ("inference", "quantize, infer and dequantize", "create and destroy", "load and unload")
QUANTIZED_TYPES = ("int8", "uint8", "float16")
RUNTIME_OPTIONS = ["custom_ops", "provider", "provider_option", "provider_library", "device_id"]
RUNTIME_OPTIONS += ["intra_threads", "timeout", "load_timeout"]


def main(arguments: Sequence[str]) -> int:
    args = parse(arguments)
    plan = translate(args)
    if args.quant and (info := describe(plan).models[0].info):
        for spec in (*info.inputs, *info.outputs):
            if spec.dtype not in QUANTIZED_TYPES:
                raise InputError(
                    f"{args.model}: -q needs int8, uint8 or float16 inputs and outputs, and "
                    f"{spec.name!r} is {spec.dtype}. Drop -q."
                )
    report = run_quietly(plan, args.out)

    from stress.report.summary import verdict
    from stress.report.terminal import labelled, show, table

    model = report.models[0]
    shown = (
        "model",
        "input",
        "reference",
        "num_cpu",
        "rounds",
        "warmup",
        "latency",
        "quant",
        "dequant",
        "batches",
    )
    options = [
        (name, str(getattr(args, name))) for name in shown if getattr(args, name) is not None
    ]
    show(labelled([*options, ("mode", f"{args.mode} ({MODES[args.mode]})"), *tensors(model)]), "")
    scaled = model.info and any(spec.scaling for spec in model.info.outputs)
    if args.dequant and not (scaled and (args.reference or args.mode == 1)):
        show("-d has no meaning here: it needs quantized outputs, and -R or -m 1.\n")
    if model.inferences:
        columns = (
            ("min (nsec)", "avg (nsec)", "max (nsec)")
            if args.latency
            else ("avg (nsec)", "rounds/sec")
        )
        rows = {str(n): figures(worker, args) for n, worker in enumerate(model.workers)}
        if len(rows) > 1:
            rows["all"] = [fmean(column) for column in zip(*rows.values(), strict=True)]
        show(
            table(
                ("thread", *columns),
                ([name, *(f"{v:.0f}" for v in row)] for name, row in rows.items()),
            )
        )
    show(*verdict(replace(report, notes=()) if report.verdict == "pass" else report))
    return report.exit_code


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser("perf", "-M MODEL -I INPUT [options]", "Time one model as odp_ml_perf does.")
    add, file = parser.add_argument, checked(lambda text: values.existing(text, Path()))
    scale, number = checked(values.scaling), {"metavar": "N", "type": checked(whole(1))}
    add("-M", "--model", required=True, metavar="FILE", type=file, help="the model")
    add("-I", "--input", required=True, metavar="FILE", type=file, help="all inputs, raw, in order")
    add("-R", "--reference", metavar="FILE", type=file, help="all outputs, raw; compared exactly")
    add(
        "-c",
        "--num_cpu",
        default=1,
        metavar="N",
        type=checked(whole(0)),
        help="pinned threads; 0 is all CPUs (default 1)",
    )
    add("-r", "--rounds", default=50, help="rounds per thread (default 50)", **number)  # type: ignore[arg-type]
    add(
        "-w",
        "--warmup",
        default=5,
        metavar="N",
        type=checked(whole(0)),
        help="unmeasured rounds (default 5)",
    )
    modes = "; ".join(f"{number}: {name}" for number, name in enumerate(MODES))
    add("-m", "--mode", default=0, metavar="N", type=checked(whole(0, 3)), help=modes)
    add("-l", "--latency", action="store_true", help="show min, avg and max")
    for flags, what in ((("-q", "--quant"), "input"), (("-d", "--dequant"), "reference")):
        add(
            *flags,
            metavar="SCALE",
            type=lambda text: scale(text) and text,
            help=f"the {what} file holds float32",
        )
    add("-b", "--batches", default=1, help="size of the batch dimension (default 1)", **number)  # type: ignore[arg-type]
    parser.add_options(RUNTIME_OPTIONS)
    parser.add_out()
    return parser.read(arguments)


def translate(args: argparse.Namespace) -> Plan:
    cpus = allowed_cpus()
    threads = args.num_cpu or len(cpus)
    if threads > len(cpus):
        raise InputError(
            f"-c {threads}: there are {counted(len(cpus), 'CPU')} to pin to. Lower it."
        )
    if args.mode == 1 and not (args.quant or args.dequant):
        raise InputError("-m 1 times quantization, so it needs scales. Add -q and -d.")
    plan = build_plan([args.model], args.flags, open_ended=True)
    model = replace(
        plan.models[0],
        inputs=(TensorFile(args.input, EVERY_TENSOR),),
        references=(TensorFile(args.reference, EVERY_TENSOR),) if args.reference else (),
        twin=False,
        batch=args.batches,
        quantize=values.scaling(args.quant) if args.quant else {},
        dequantize=values.scaling(args.dequant) if args.dequant else {},
        time_quantization=args.mode == 1,
        workers=threads,
        pin=cpus[:threads] if CAN_PIN else (),
        reload_every=1 if args.mode >= 2 else None,
        reload_from="memory" if args.mode == 3 else "file",
    )
    return replace(plan, models=(model,), count=args.rounds * threads, warmup=args.warmup)


def tensors(model: ModelReport) -> list[tuple[str, str]]:
    from stress.tensors.types import raw_size

    def line(spec: TensorSpec, shape: tuple[int, ...] | None) -> str:
        size = f", {raw_size(spec.dtype, shape)} bytes" if shape is not None else ""
        return f"{spec.name}, {spec.dtype} {show_shape(shape)}{size}"

    if not model.info or not model.samples:
        return []
    fills = zip(model.info.inputs, model.samples.recipes[0], strict=True)
    shapes = zip(model.info.outputs, model.samples.output_shapes, strict=True)
    inputs = [(f"input[{n}]", line(spec, fill.shape)) for n, (spec, fill) in enumerate(fills)]
    return inputs + [(f"output[{n}]", line(*pair)) for n, pair in enumerate(shapes)]


def figures(worker: WorkerReport, args: argparse.Namespace) -> list[float]:
    # A round of the last two modes also runs one checked inference, which is not timed.
    times = worker.reload_ms if args.mode >= 2 else worker.latency_ms
    if args.latency:
        return [ms * 1e6 for ms in (times.min, times.mean, times.max)]
    return [times.mean * 1e6, 1000 / times.mean if times.mean else 0]
