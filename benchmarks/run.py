"""Run the installed modelstress beside its baselines, in turns, and print the median ratios.

python benchmarks/run.py MODELS_FOLDER [--rounds 5] [--seconds 1] [--only WORD]
"""

import argparse
import fcntl
import itertools
import json
import os
import pty
import runpy
import shutil
import struct
import subprocess
import sys
import tempfile
import termios
import time
import timeit
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean, median

import models
import numpy as np

from stress.schema.plan import Tolerance
from stress.tensors.differences import Band

ROOT = Path(__file__).parents[1]
PRODUCT = str(Path(sys.executable).with_name("modelstress"))
ONE_THREAD = ("--intra-threads", 1)
SAME_RUNTIME = ("--runtime", f"onnxruntime=={version('onnxruntime')}")
LABELS = {"mnist": "MNIST", "wide": "3 MB output"}
MIX = ("mnist", "minilm_int8", "ocr_cls", "ocr_det")


class Bench:
    def __init__(self, folder, scratch, seconds):
        self.folder, self.scratch, self.seconds = folder, scratch, seconds
        self.sample, self.seeds = cache(self.record_sample), itertools.count(1)

    def file(self, name):
        return str(self.folder / f"{name}.onnx")

    def command(self, *args):
        shutil.rmtree(self.scratch / "run", ignore_errors=True)
        return [PRODUCT, *map(str, args), "--out", str(self.scratch / "run")]

    def report(self):
        return json.loads((self.scratch / "run/report.json").read_text())

    def product(self, *args):
        subprocess.run(self.command(*args), check=True, stdout=subprocess.DEVNULL)
        return self.report()["models"]

    def rates(self, names, *flags, times=1):
        run = self.product(*map(self.file, names), "-d", self.seconds * times, *flags)
        return [model["throughput_per_s"] for model in run]

    def record_sample(self, name):
        self.product(self.file(name), "-c", 1, "--save-samples", self.scratch / f"{name}-samples")
        return self.scratch / f"{name}-samples/{name}/inputs/0000.npz"

    def raw(self, name):
        path = self.scratch / f"{name}.bin"
        path.write_bytes(b"".join(array.tobytes() for array in np.load(self.sample(name)).values()))
        return path

    def baseline(self, kind, names):
        jobs = [f"{self.file(name)}={self.sample(name)}" for name in names]
        script = Path(__file__).with_name("baselines.py")
        printed = subprocess.check_output([sys.executable, script, kind, str(self.seconds), *jobs])
        return json.loads(printed.splitlines()[0])

    def against_c(self, names, *flags):
        return sum(self.rates(names, *ONE_THREAD, *flags)) / sum(self.baseline("c", names))

    def new_inputs_per_call(self, names):
        run = self.product(*map(self.file, names), "-d", self.seconds, *ONE_THREAD)
        return sum(m["distinct_inputs"] for m in run) / sum(m["inferences"] for m in run)

    def seconds_to_detect(self, one_in):
        """The tests' faulty operator, with 20 µs calls and another seed each time."""
        library, model = self.scratch / "faults.so", self.scratch / "faulty.onnx"
        if not library.exists():
            source = ROOT / "tests/faults.c"
            subprocess.run(
                ["cc", "-O2", "-shared", "-fPIC", source, "-o", library, "-lm"], check=True
            )
        write_fault_model = runpy.run_path(ROOT / "tests/builders.py")["write_fault_model"]
        write_fault_model(model, "one_input_in", size=one_in)
        flags = ["--custom-ops", library, "--seed", next(self.seeds), "-d", "10m", "--fail-fast"]
        subprocess.run(self.command(model, *flags), stdout=subprocess.DEVNULL, check=False)
        (found,) = (each for each in self.report()["findings"] if each["kind"] == "mismatch")
        return found["time_s"]

    def against(self, kind, names):
        return geometric_mean(self.rates(names)) / geometric_mean(self.baseline(kind, names))

    def p50(self, name, *flags):
        (model,) = self.product(self.file(name), "-d", self.seconds, *ONE_THREAD, *flags)
        return model["latency_ms"]["p50"] / 1000 * self.baseline("c", [name])[0]

    def drop_in(self, tool, name):
        (limit,) = self.baseline("c", [name])
        count, file, raw = int(limit * self.seconds), self.file(name), self.raw(name)
        perf = ["perf", "-M", file, "-I", raw, "-r", count]
        mldev = ["mldev", "--test", "inference_ordered", "--repetitions", count, *ONE_THREAD]
        mldev += ["--filelist", f"{file},{raw},{self.scratch}/output"]
        return self.product(*(perf if tool == "perf" else mldev))[0]["throughput_per_s"] / limit

    def dashboard(self):
        (headless,) = self.rates(["mnist"], *ONE_THREAD, times=3)
        ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 60, 200, 0, 0))
        command = self.command(self.file("mnist"), "-d", 3 * self.seconds, *ONE_THREAD)
        with subprocess.Popen(
            command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
        ):
            os.close(theirs)
            with suppress(OSError):
                while os.read(ours, 1 << 16):
                    pass
        os.close(ours)
        return self.report()["models"][0]["throughput_per_s"] / headless

    def start_up(self):
        """An upper bound: the last line of intervals.jsonl follows the engine's exit."""
        load = f"import onnxruntime; onnxruntime.InferenceSession({self.file('mnist')!r})"
        plain = wall([sys.executable, "-c", load])
        command, started = self.command(self.file("mnist"), "-c", 1), time.time()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return ((self.scratch / "run/intervals.jsonl").stat().st_mtime - started) / plain

    def overhead(self, names, times=1):
        """Seconds outside the load: starting, choosing samples, baselines and writing reports."""
        seconds = self.seconds * times
        return wall(self.command(*map(self.file, names), "-d", seconds)) - seconds


def wall(command):
    started = time.perf_counter()
    subprocess.run(
        command,
        check=True,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
    )
    return time.perf_counter() - started


def tolerance_check():
    expected = np.random.default_rng(0).random(3 << 18, np.float32)
    actual, band = np.nextafter(expected, 2), Band(expected, Tolerance(1e-8, 1e-5))
    assert band.holds(actual)
    theirs = timeit.timeit(lambda: np.allclose(actual, expected), number=200)
    return theirs / timeit.timeit(lambda: band.holds(actual), number=200)


def cases(b):
    yield "small, 1 model / C loop", lambda: b.against_c(["small"])
    yield "small, 2 models / C loop", lambda: b.against_c(["small"] * 2)
    yield "small, 8 models / C loop", lambda: b.against_c(["small"] * 8)
    yield "MNIST, 1 model / C loop", lambda: b.against_c(["mnist"])
    yield "MNIST, --runtime / C loop", lambda: b.against_c(["mnist"], *SAME_RUNTIME)
    yield "MNIST, 2 models / C loop", lambda: b.against_c(["mnist"] * 2)
    yield "MNIST, 8 models / C loop", lambda: b.against_c(["mnist"] * 8)
    yield "MNIST, 8 models isolated / C loop", lambda: b.against_c(["mnist"] * 8, "--isolate")
    yield "small, 16 models / C loop", lambda: b.against_c(["small"] * 16)
    yield "small, 16 models isolated / C loop", lambda: b.against_c(["small"] * 16, "--isolate")
    yield "MNIST, 16 models / C loop", lambda: b.against_c(["mnist"] * 16)
    yield "MNIST, 16 models isolated / C loop", lambda: b.against_c(["mnist"] * 16, "--isolate")
    yield "MNIST, 64 models / C loop", lambda: b.against_c(["mnist"] * 64)
    yield "ocr_cls / C loop", lambda: b.against_c(["ocr_cls"])
    yield "minilm_int8, 2 models / C loop", lambda: b.against_c(["minilm_int8"] * 2)
    yield "3 MB output, 1 model / C loop", lambda: b.against_c(["wide"])
    yield "3 MB output, 2 models / C loop", lambda: b.against_c(["wide"] * 2)
    yield "30 MB output / C loop", lambda: b.against_c(["wide10"])
    yield "tiny, 1 model / C loop", lambda: b.against_c(["tiny"])
    yield "tiny, 2 models isolated / C loop", lambda: b.against_c(["tiny"] * 2, "--isolate")
    yield "tiny, 2 models in one process / C loop", lambda: b.against_c(["tiny"] * 2)
    yield "four real models / Python loop", lambda: b.against("python", MIX)
    yield "MNIST / Polygraphy", lambda: b.against("polygraphy", ["mnist"])
    yield "ocr_cls / Polygraphy", lambda: b.against("polygraphy", ["ocr_cls"])
    yield "MNIST p50 / C loop's time", lambda: b.p50("mnist")
    yield "ocr_cls p50 / C loop's time", lambda: b.p50("ocr_cls")
    yield "dashboard at 200x60 / --no-tui", b.dashboard
    yield "tolerance check of 3 MB / np.allclose", tolerance_check
    yield "start-up / importing and loading", b.start_up
    yield "overhead, 80 models / 8", lambda: b.overhead(["mnist"] * 80) / b.overhead(["mnist"] * 8)
    yield (
        "overhead, 10 times the duration",
        lambda: b.overhead(["mnist"], 10) / b.overhead(["mnist"]),
    )
    yield "overhead, 10 times the tensor", lambda: b.overhead(["wide10"]) / b.overhead(["wide"])
    yield "perf, MNIST / C loop", lambda: b.drop_in("perf", "mnist")
    yield "perf, 3 MB output / C loop", lambda: b.drop_in("perf", "wide")
    yield "mldev, MNIST / C loop", lambda: b.drop_in("mldev", "mnist")
    yield "mldev, 3 MB output / C loop", lambda: b.drop_in("mldev", "wide")
    yield "file input, MNIST / C loop", lambda: b.against_c(["mnist"], "--input", b.sample("mnist"))
    yield "queued bursts, MNIST / C loop", lambda: b.against_c(["mnist"], "--burst", 16)
    yield "paced at 10,000/s, MNIST p50 / C loop's time", lambda: b.p50("mnist", "--rate", 10_000)
    yield "--compare 0, MNIST / C loop", lambda: b.against_c(["mnist"], "-p", 0)
    yield "--compare 0, ocr_cls / C loop", lambda: b.against_c(["ocr_cls"], "-p", 0)
    yield "dynamic output shape / C loop", lambda: b.against_c(["dynamic"])
    for name, copies in (("mnist", 1), ("mnist", 8), ("wide", 1)):
        share = partial(b.new_inputs_per_call, [name] * copies)
        yield f"new inputs per call, {copies} x {LABELS[name]}", share
    for one_in in (1000, 100_000):
        yield (
            f"seconds to find a fault in 1 input of {one_in:,}",
            partial(b.seconds_to_detect, one_in),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the models are kept")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--only", nargs="+", default=[""], help="cases with one of these words")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    models.generate(args.folder)
    models.download(args.folder)
    print("| case | median | range |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, measure in cases(Bench(args.folder.absolute(), Path(scratch), args.seconds)):
            if any(word in name for word in args.only):
                ratios = [measure() for _ in range(args.rounds)]
                spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
                print(f"| {name} | {median(ratios):.2f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
