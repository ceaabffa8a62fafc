"""Time what every command and API function takes beyond the load that it was asked to apply.

python benchmarks/commands.py models MODEL...   on these models
python benchmarks/commands.py sizes [WORD]      on inputs of a usual size, and ten times that
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

ROOT = Path(__file__).parents[1]
PRODUCT = [sys.executable, "-m", "stress"]
PLAIN = """import sys, numpy, onnxruntime
onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[2])))"""
RNG, RUNS = np.random.default_rng(0), (f"run{number}" for number in itertools.count())


def wall(*command, exits=(0,)):
    started = time.perf_counter()
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert run.returncode in exits, (command, run.stdout[-500:], run.stderr[-500:])
    return time.perf_counter() - started


def product(*arguments, out=None, exits=(0,)):
    return wall(*PRODUCT, *arguments, "--out", out or next(RUNS), exits=exits)


def api(call):
    return wall(sys.executable, "-c", f"import modelstress, numpy; modelstress.{call}")


def commands(model):
    """Each name with its seconds, less any duration that it was given."""
    yield "run", product(f"m={model}", "-d", 2, "--save-samples", "saved", out="first") - 2
    yield "run --no-audit", product(f"m={model}", "-d", 2, "--no-audit", out="second") - 2
    yield "modelstress.run", api(f"run({model!r}, duration=2)") - 2
    yield "inspect", wall(*PRODUCT, "inspect", model)
    yield "show", wall(*PRODUCT, "show", "first")
    yield "compare, runs", wall(*PRODUCT, "compare", "first", "second", exits=(0, 1, 2))
    yield "compare, models", product("compare", f"a={model}", f"b={model}", "-d", 2) - 2
    yield "modelstress.compare", api(f"compare({model!r}, {model!r}, duration=2)") - 2
    yield "audit -d 10, in all", product("audit", model, "-d", 10)
    yield "modelstress.audit, in all", api(f"audit({model!r}, duration=10)")
    yield "capacity -d 20, in all", product("capacity", model, "--rate", 2, "-d", 20)
    yield "modelstress.capacity, in all", api(f"capacity({model!r}, rate=2, duration=20)")
    yield "interference -d 20, in all", product("interference", model, model, "-d", 20)
    answer = np.load("saved/m/outputs/0000.npz")
    np.savez("wrong.npz", **{name: values + 1 for name, values in answer.items()})
    missed = ["--input", "saved/m/inputs/0000.npz", "--reference", "wrong.npz", "-c", 1]
    product(f"m={model}", *missed, "--no-audit", out="missed", exits=(1,))
    yield "replay", product("replay", "missed/failures/m-1-reference", "-c", 2, exits=(1,))
    yield (
        "a script that loads it and calls it once",
        wall(sys.executable, "-c", PLAIN, model, "saved/m/inputs/0000.npz"),
    )


def layers(count, width, shape=None):
    nodes, weights = [], []
    for n in range(count):
        values = RNG.standard_normal((width, width), np.float32) / np.float32(width**0.5)
        weights.append(numpy_helper.from_array(values, f"w{n}"))
        nodes.append(helper.make_node("MatMul", [f"t{n}", f"w{n}"], [f"p{n}"]))
        nodes.append(helper.make_node("Sin", [f"p{n}"], [f"t{n + 1}"]))
    ends = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape or [1, width])]
        for name in ("t0", f"t{count}")
    )
    graph = helper.make_graph(nodes, "layers", *ends, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, path := f"{next(RUNS)}.onnx")
    return path


def files(count, save):
    (folder := Path(next(RUNS))).mkdir()
    for number in range(count):
        save(folder / str(number))
    return folder


def tensors(count):
    return files(count, lambda path: np.save(path, RNG.random((1, 64), np.float32)))


def pictures(count):
    def save(path):
        small = Image.fromarray(RNG.integers(256, size=(48, 64, 3), dtype=np.uint8))
        small.resize((640, 480)).save(f"{path}.jpg")

    return files(count, save)


def two_models(*arguments):
    return product("compare", f"a={arguments[0]}", f"b={arguments[0]}", *arguments[1:], "-c", 5)


def drop_in(tool, megabytes):
    model = layers(1, 16, shape := [megabytes << 14, 16])
    RNG.random(shape, np.float32).tofile("x.bin")
    if tool == "perf":
        return product("perf", "-M", model, "-I", "x.bin", "-r", 10)
    return product("mldev", "--test", "inference_ordered", "--filelist", f"{model},x.bin,y.bin")


def sizes():
    """Each name, its usual size, and what gives the seconds for a size."""
    decoder, cnn = ROOT / "sample_models/decoder", ROOT / "sample_models/cnn.onnx"
    yield "run, nodes", 500, lambda n: product(layers(n // 2, 16), "-c", 100)
    yield "run, MB of weights", 100, lambda n: product(layers(n // 4, 1024), "-c", 10)
    yield "run, MB of input", 4, lambda n: product(layers(1, 16, [n << 14, 16]), "-c", 10)
    yield "run, models", 8, lambda n: product(*[layers(2, 16) for _ in range(n)], "-c", 100)
    yield "run, workers", 16, lambda n: product(layers(2, 16), "--workers", n, "-c", 1000)
    yield (
        "run, tensor files",
        1000,
        lambda n: product(layers(2, 64), "--input", tensors(n), "-c", 1),
    )
    yield "run, pictures", 100, lambda n: product(cnn, "--input", pictures(n), "-c", 1)
    yield "run, prompt tokens", 100, lambda n: product(decoder, "--prompt-tokens", n, "-c", 32)
    yield "run, new tokens", 100, lambda n: product(decoder, "--new-tokens", n, "-c", 32)
    yield (
        "modelstress.run, arrays",
        1000,
        lambda n: api(
            f"run({layers(2, 64)!r}, input=list(numpy.random.rand({n}, 1, 64)), count=1)"
        ),
    )
    yield "perf, MB of input", 4, lambda n: drop_in("perf", n)
    yield "mldev, MB of input", 4, lambda n: drop_in("mldev", n)
    yield "inspect, nodes", 500, lambda n: wall(*PRODUCT, "inspect", layers(n // 2, 16))
    yield "audit -d 5, nodes", 500, lambda n: product("audit", layers(n // 2, 16), "-d", 5)
    yield "compare, nodes", 500, lambda n: two_models(layers(n // 2, 16))
    yield "compare, pictures", 100, lambda n: two_models(cnn, "--input", pictures(n))


def in_scratch(work):
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        result = work()
        os.chdir(ROOT)
    return result


def main(part, *arguments):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if part == "models":
        paths = [str(Path(model).absolute()) for model in arguments]
        columns = [in_scratch(lambda path=path: dict(commands(path))) for path in paths]
        for name in columns[0]:
            cells = (f"{each[name]:.1f} s" for each in columns)
            print(f"| {name} | {' | '.join(cells)} |")
        return
    for name, usual, seconds in sizes():
        if "".join(arguments) in name:
            one, ten = (in_scratch(lambda n=n: seconds(n)) for n in (usual, 10 * usual))  # noqa: B023
            print(
                f"| {name} | {usual:,} | {one:.1f} s | {ten:.1f} s | {ten / one:.1f} |", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
