"""`modelstress mldev`: dpdk-test-mldev's command line as a Plan."""

import argparse
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

import sample_models
from stress.cli.compat.mldev_output import results, write_outputs
from stress.cli.compat.perf import RUNTIME_OPTIONS
from stress.cli.console import show
from stress.cli.execute import run_quietly
from stress.cli.parser import Parser, checked
from stress.planning import values
from stress.planning.build import build_plan
from stress.planning.options import whole
from stress.schema.errors import InputError
from stress.schema.plan import EVERY_TENSOR, Action, Plan, Scaling, Stage, TensorFile, one_by_one
from stress.schema.units import parse_cpus
from stress.system.limits import CAN_PIN, allowed_cpus

DESCRIPTION = """\
Run one of dpdk-test-mldev's tests. Arguments before a bare -- are DPDK's own:
-c MASK and -l LIST choose the cores, and the rest have no meaning here."""
MAX_QUEUE_PAIRS, MAX_QUEUE_SIZE, MAX_BURST = 64, 4096, 256
DEVICE = {"dev_id", "socket_id"}
QUEUES = {"queue_pairs", "queue_size"}
INFERENCE = {
    "filelist",
    "repetitions",
    "burst_size",
    "batches",
    "tolerance",
    "quantized_io",
    "stats",
    "debug",
}
USES = {
    "device_ops": DEVICE | QUEUES,
    "model_ops": DEVICE | {"models"},
    "inference_ordered": DEVICE | QUEUES | INFERENCE,
    "inference_interleave": DEVICE | QUEUES | INFERENCE,
}


def main(arguments: Sequence[str]) -> int:
    split = arguments.index("--") if "--" in arguments else -1
    parser = mldev_parser()
    args = parser.read(arguments[split + 1 :])
    unused = sorted(set().union(*USES.values()) - USES[args.test])
    notes = [
        f"--{n} has no meaning for {args.test}."
        for n in unused
        if getattr(args, n) != parser.get_default(n)
    ]
    cores = choose_cores(arguments[: max(split, 0)], args.socket_id, notes)
    translate = {"device_ops": device_ops, "model_ops": model_ops}.get(args.test, inference)
    plan = translate(args)
    settings = {"pin": cores, "device_id": args.dev_id or None, "new_inputs": False, "audit": False}
    plan = replace(
        plan, models=tuple(replace(model, **settings) for model in plan.models), warmup=0
    )
    with tempfile.TemporaryDirectory() as saved:
        writes = translate is inference
        report = run_quietly(replace(plan, save_samples=saved if writes else None), args.out)
        if writes:
            notes += write_outputs(
                report, [entry[2] for entry in args.filelist], Path(saved), args.debug
            )
    show(*results(report, args.test, notes, args.stats and writes))
    return report.exit_code


def mldev_parser() -> Parser:
    parser = Parser("mldev", "[DPDK arguments --] --test NAME [options]", DESCRIPTION)
    parser.allow_abbrev = True  # as DPDK's getopt_long does
    add = parser.add_argument
    add(
        "--test",
        default="device_ops",
        metavar="NAME",
        type=checked(values.one_of(*USES)),
        help=", ".join(USES),
    )
    add("--models", metavar="A,B", help="the models for model_ops")
    help = "a model and its raw float32 files; repeatable"
    add(
        "--filelist",
        action="append",
        metavar="MODEL,IN,OUT[,REF]",
        type=checked(filelist),
        help=help,
    )
    for name, default, parse, help in (
        ("repetitions", 1, whole(1), "inferences per model"),
        ("queue_pairs", 1, whole(1, MAX_QUEUE_PAIRS), "worker threads, each with a queue"),
        ("queue_size", 1, whole(1, MAX_QUEUE_SIZE), "requests that may be outstanding per queue"),
        ("burst_size", 1, whole(1, MAX_BURST), "requests submitted at once"),
        ("batches", 0, whole(0), "batch size; 0 is the model's own"),
        ("dev_id", 0, whole(0, 1024), "the provider's device"),
        ("socket_id", -1, lambda t: -1 if t == "-1" else whole(0)(t), "use this NUMA node's cores"),
        ("tolerance", 0, values.percent, "percent that an element may be off; 0 is exact"),
    ):
        add(f"--{name}", default=default, metavar="N", type=checked(parse), help=help)
    add("--quantized_io", action="store_true", help="the files hold the model's own types")
    add("--stats", action="store_true", help="print latency and throughput")
    add("--debug", action="store_true", help="write the outputs of failed requests")
    parser.add_options(RUNTIME_OPTIONS, but=["device_id"])
    parser.add_out()
    return parser


def filelist(text: str) -> list[str]:
    paths = text.split(",")
    if len(paths) not in (3, 4) or not all(paths):
        raise ValueError("expected model,input,output or model,input,output,reference")
    for position, path in enumerate(paths):
        try:
            paths[position] = (values.locate if position == 2 else values.existing)(path, Path())
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    if not os.access(os.path.dirname(paths[2]), os.W_OK) or os.path.isdir(paths[2]):
        raise ValueError("the output file cannot be written. Put it in a folder that exists")
    return paths


def choose_cores(eal: Sequence[str], socket: int, notes: list[str]) -> tuple[int, ...]:
    parser = Parser("mldev", "", "")
    parser.add_argument("-c", type=checked(core_mask), dest="cores")
    parser.add_argument("-l", type=checked(parse_cpus), dest="cores")
    known, others = parser.parse_known_args(eal)
    if others:
        notes.append(f"{' '.join(others)} has no meaning here; --provider chooses the device.")
    cores = known.cores
    if socket >= 0:
        node: tuple[int, ...] = allowed_cpus() if socket == 0 else ()
        with suppress(OSError, ValueError):
            node = parse_cpus(Path(f"/sys/devices/system/node/node{socket}/cpulist").read_text())
        if not node:
            raise InputError(f"--socket_id {socket}: there is no such NUMA node. Drop it.")
        cores = tuple(core for core in cores or node if core in node)
    usable = tuple(core for core in cores or () if CAN_PIN and core in allowed_cpus())
    if cores is not None and not usable:
        notes.append("None of the named cores can be used, so the workers are not pinned.")
    return usable


def core_mask(text: str) -> tuple[int, ...]:
    mask = int(text, 16)
    return tuple(core for core in range(mask.bit_length()) if mask >> core & 1)


def device_ops(args: argparse.Namespace) -> Plan:
    """The runtime has no device without a model, so the smallest sample model stands in."""
    plan = build_plan([str(sample_models.FOLDER / "tabular.onnx")], args.flags, open_ended=True)
    sizes = {
        "configured": (args.queue_pairs, args.queue_size),
        "maxima": (MAX_QUEUE_PAIRS, MAX_QUEUE_SIZE),
    }
    models = [
        replace(plan.models[0], name=n, workers=w, queue_size=size)
        for n, (w, size) in sizes.items()
    ]
    return replace(plan, models=tuple(models), schedule="ordered", count=MAX_QUEUE_PAIRS)


def model_ops(args: argparse.Namespace) -> Plan:
    if not args.models:
        raise InputError("model_ops needs models. Add --models a.onnx,b.onnx.")
    plan = build_plan(args.models.split(","), args.flags, open_ended=True)
    # Each start is proved by one inference, checked against the first start's baseline.
    start: tuple[Action, ...] = ("start", "run", "explain")
    orders: list[list[tuple[Action, ...]]] = [
        [("choose",)],
        [("load", *start, "stop", "unload")],
        [("load",), start, ("stop",), ("unload",)],
        [("load",), (*start, "stop"), ("unload",)],
        [("load", *start), ("stop", "unload")],
    ]
    script: tuple[Stage, ...] = ()
    for actions in (actions for order in orders for actions in order):
        script += one_by_one(actions, tuple(range(len(plan.models))))
    return replace(plan, script=script, count=1, schedule="ordered", fail_fast=True)


def inference(args: argparse.Namespace) -> Plan:
    if not args.filelist:
        raise InputError(f"{args.test} needs files. Add --filelist model,input,output[,reference].")
    read = {os.path.realpath(path) for entry in args.filelist for path in (*entry[:2], *entry[3:])}
    for output in (entry[2] for entry in args.filelist):
        if read & {os.path.realpath(output), os.path.realpath(f"{output}.q")}:
            raise InputError(
                f"{output}: the test reads this file, and would overwrite it. Name another."
            )
    plan = build_plan([entry[0] for entry in args.filelist], args.flags, open_ended=True)
    if len(plan.models) != len(args.filelist):
        raise InputError("--filelist names a folder or a plan. Name model files.")
    scaling = {} if args.quantized_io else {EVERY_TENSOR: Scaling()}
    models = tuple(
        replace(
            model,
            inputs=(TensorFile(entry[1], EVERY_TENSOR),),
            references=tuple(TensorFile(path, EVERY_TENSOR) for path in entry[3:]),
            twin=False,
            feedback=False,
            batch=args.batches or 1,
            quantize=scaling,
            dequantize=scaling,
            rtol=args.tolerance / 100 or None,
            tolerance_percent=args.tolerance,
            workers=args.queue_pairs,
            queue_size=args.queue_size,
            burst=args.burst_size,
        )
        for model, entry in zip(plan.models, args.filelist, strict=True)
    )
    ordered = args.test == "inference_ordered"
    schedule = "ordered" if ordered else "interleave"
    return replace(
        plan,
        models=models,
        count=args.repetitions,
        schedule=schedule,
        fail_fast=ordered,
        remainder_on_first=True,
    )
