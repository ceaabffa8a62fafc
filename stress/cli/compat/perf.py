"""`modelstress perf`: odp_ml_perf's command line as a Plan, and its table from the Report."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from stress.cli.console import show
from stress.cli.execute import describe, run_quietly
from stress.cli.parser import Parser, checked
from stress.planning import values
from stress.planning.build import build_plan
from stress.planning.options import whole
from stress.report.summary import verdict, without_advice
from stress.report.terminal import labelled, table
from stress.schema.errors import InputError
from stress.schema.facts import TensorSpec
from stress.schema.plan import EVERY_TENSOR, Plan, Scaling, TensorFile
from stress.schema.report import ModelReport, WorkerReport
from stress.schema.units import counted, parse_number, show_shape
from stress.system.limits import CAN_PIN, allowed_cpus
from stress.tensors.types import raw_size

MODES = ("inference", "quantize, infer and dequantize", "create and destroy", "load and unload")
QUANTIZED_TYPES = ("int8", "uint8", "float16")
RUNTIME_OPTIONS = [
    "runtime",
    "custom_ops",
    "provider",
    "provider_option",
    "provider_library",
    "device_id",
]
RUNTIME_OPTIONS += ["intra_threads", "timeout", "load_timeout"]
LATENCY_COLUMNS = ("min (nsec)", "avg (nsec)", "max (nsec)")
RATE_COLUMNS = ("avg (nsec)", "rounds/sec")

file = partial(values.existing, base=Path())
scale = partial(parse_number, least=1e-37)
FLAGS: list[tuple[tuple[str, str], str, Callable[[str], object], int | None, str]] = [
    (("-M", "--model"), "FILE", file, None, "the model"),
    (("-I", "--input"), "FILE", file, None, "all inputs, raw, in order"),
    (("-R", "--reference"), "FILE", file, None, "all outputs, raw; compared exactly"),
    (("-c", "--num_cpu"), "N", whole(0), 1, "pinned threads; 0 is all CPUs (default 1)"),
    (("-r", "--rounds"), "N", whole(1), 50, "rounds per thread (default 50)"),
    (("-w", "--warmup"), "N", whole(0), 5, "unmeasured rounds before them (default 5)"),
    (("-m", "--mode"), "N", whole(0, 3), 0, "; ".join(f"{n}: {m}" for n, m in enumerate(MODES))),
    (("-q", "--quant"), "SCALE", scale, None, "the input file holds float32"),
    (("-d", "--dequant"), "SCALE", scale, None, "the reference file holds float32"),
    (("-b", "--batches"), "N", whole(1), 1, "size of the batch dimension (default 1)"),
]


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
    model = report.models[0]
    given = {flags[1][2:]: getattr(args, flags[1][2:]) for flags, *_ in FLAGS}
    given["mode"] = f"{args.mode} ({MODES[args.mode]})"
    options = [(name, str(value)) for name, value in given.items() if value is not None]
    show(labelled([*options, *tensors(model)]), "")
    scaled = model.info and any(spec.scaling for spec in model.info.outputs)
    if args.dequant and not (scaled and (args.reference or args.mode == 1)):
        show("-d has no meaning here: it needs quantized outputs, and -R or -m 1.\n")
    if model.inferences:
        rows = {str(n): figures(worker, args) for n, worker in enumerate(model.workers)}
        if len(rows) > 1:
            combine: Sequence[Callable[[Any], float]] = (
                (min, fmean, max) if args.latency else (fmean, fmean)
            )
            columns = zip(*rows.values(), strict=True)
            rows["all"] = [over(column) for over, column in zip(combine, columns, strict=True)]
        forms = (".0f", ".0f", ".0f") if args.latency else (".0f", ".1f")
        cells = ([name, *map(format, row, forms)] for name, row in rows.items())
        show(table(("thread", *(LATENCY_COLUMNS if args.latency else RATE_COLUMNS)), cells))
    show(*verdict(without_advice(report)))
    return report.exit_code


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser("perf", "-M MODEL -I INPUT [options]", "Time one model as odp_ml_perf does.")
    for flags, metavar, read, default, help in FLAGS:
        needed = flags[0] in ("-M", "-I")
        how: dict[str, Any] = {"metavar": metavar, "type": checked(read), "required": needed}
        parser.add_argument(*flags, default=default, help=help, **how)
    parser.add_argument("-l", "--latency", action="store_true", help="show min, avg and max")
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
        feedback=False,
        new_inputs=False,
        audit=False,
        batch=args.batches,
        quantize={EVERY_TENSOR: Scaling(args.quant)} if args.quant else {},
        dequantize={EVERY_TENSOR: Scaling(args.dequant)} if args.dequant else {},
        time_quantization=args.mode == 1,
        workers=threads,
        pin=cpus[:threads] if CAN_PIN else (),
        reload_every=1 if args.mode >= 2 else None,
        reload_from="memory" if args.mode == 3 else "file",
    )
    return replace(plan, models=(model,), count=args.rounds * threads, warmup=args.warmup)


def tensors(model: ModelReport) -> list[tuple[str, str]]:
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
