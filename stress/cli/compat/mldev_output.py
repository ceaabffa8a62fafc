"""The files and the lines that dpdk-test-mldev's users expect of a run."""

from collections.abc import Iterator
from pathlib import Path

from rich.console import RenderableType

from stress.report.summary import verdict, without_advice
from stress.report.terminal import table, text
from stress.schema.errors import accessing
from stress.schema.facts import TensorSpec
from stress.schema.plan import Scaling
from stress.schema.report import Bundle, Report
from stress.schema.units import figure
from stress.storage.formats import read_stored
from stress.tensors.formats import read_npz
from stress.tensors.quantize import dequantize
from stress.tensors.types import numpy_dtype, to_raw


def write_outputs(report: Report, outputs: list[str], saved: Path, debug: bool) -> list[str]:
    """Returns notes on what could not be written."""
    failed = {finding.model for finding in report.findings if finding.severity == "fail"}
    bundles = sorted(Path(report.folder or "").glob("failures/*/actual.npz")) if debug else []
    notes = []
    for wanted, model, output in zip(report.plan.models, report.models, outputs, strict=True):
        if not model.info:
            continue
        if model.session and model.session.excused:
            notes.append(f"{output} is not written: the outputs of {model.name} are random.")
        elif model.inferences == report.plan.count and not failed & {model.name, None}:
            write_pair(
                saved / wanted.folder_name / "outputs/0000.npz", model.info.outputs, output, ""
            )
        for actual in bundles:
            bundle = read_stored(actual.with_name("failure.json"), Bundle)
            if bundle.model == model.name:
                failure = bundle.failure
                request = failure.inference - 1 if failure.phase == "inference" else 0
                write_pair(actual, model.info.outputs, output, f".{request}")
    return notes


def write_pair(source: Path, specs: tuple[TensorSpec, ...], output: str, suffix: str) -> None:
    values = read_npz(source, None)
    numeric = [s for s in specs if s.name in values and not s.containers and s.dtype != "string"]
    native = [values[spec.name].astype(numpy_dtype(spec.dtype)) for spec in numeric]
    real = [dequantize(a, s.own_scaling or Scaling()) for a, s in zip(native, numeric, strict=True)]
    for path, arrays in ((f"{output}{suffix}", real), (f"{output}.q{suffix}", native)):
        with accessing(path):
            Path(path).write_bytes(b"".join(map(to_raw, arrays)))


def results(report: Report, test: str, notes: list[str], stats: bool) -> Iterator[RenderableType]:
    yield from notes
    yield text(f"Test: {test}", "bold")
    columns = ["model", "state", "inferences", "errors", "mismatches"]
    rows = [
        [m.name, m.state, *map(str, (m.inferences, m.errors, m.mismatches))] for m in report.models
    ]
    if stats:
        columns += ["average end-to-end latency (ns)", "throughput (inferences/s)"]
        for row, model in zip(rows, report.models, strict=True):
            row += [f"{model.latency_ms.mean * 1e6:.0f}", figure(model.throughput_per_s)]
    yield table(columns, rows, left=2)
    yield from verdict(without_advice(report))
    yield f"Result: {'Success' if report.verdict == 'pass' else 'Failed'}"
