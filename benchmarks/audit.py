"""What the audit finds, what it must not, and how fast it shrinks.

python benchmarks/audit.py bugs [RUNTIME]         each real bug, on its runtime and the fixed one
python benchmarks/audit.py healthy MODEL... [-- OPTION...]     a run and a deep audit of each
python benchmarks/audit.py cases                  the onnx package's test cases
python benchmarks/audit.py shrink MINILM.onnx     against `polygraphy debug reduce`

With RUNTIME, a Python on a CPU with AVX2 and no VNNI, the saturation bugs run there.
"""

import itertools
import json
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from real_bugs import BUGS, SATURATIONS

from stress.runtime.environments import python_of
from stress.runtime.fetching import Fetcher

temporary = tempfile.TemporaryDirectory(prefix="audit-benchmark-")
scratch = Path(temporary.name)
folders = (scratch / f"run{number}" for number in itertools.count())
CAST_BUG = BUGS["cast_int_bool"].faulty


def run(*arguments):
    """The report, with the seconds that the command took."""
    folder, started = next(folders), time.perf_counter()
    command = [sys.executable, "-m", "stress", *map(str, arguments), "--out", folder]
    subprocess.run(command, capture_output=True, check=False)
    return json.loads((folder / "report.json").read_text()) | {
        "wall": time.perf_counter() - started
    }


def diagnosed(report):
    return [f for f in report["findings"] if (f["failure"] or {}).get("diagnosis")]


def python_for(runtime):
    return python_of(runtime, Fetcher(runtime, print))


def bugs(saturating=None):
    print("| bug | runtime | verdict | finding | cure | repro.py | fixed: verdict, repro.py |")
    for name, bug in (BUGS | (SATURATIONS if saturating else {})).items():
        model = bug.write(scratch / f"{name}.onnx")
        command = ["audit", model] if bug.needs_deep_audit else [model, "-c", 10]
        faulty = saturating if name in SATURATIONS else f"onnxruntime=={bug.faulty}"
        report = run(*command, "--runtime", faulty)
        row = [name, bug.faulty, report["verdict"]]
        for found in diagnosed(report)[:1]:
            script = Path(report["folder"], found["failure"]["bundle"], "repro.py")

            def repro(runtime, script=script):
                return subprocess.run([python_for(runtime), script], capture_output=True).returncode

            row += [f"{found['kind']}, {found['cause']}: {' + '.join(found['op_types'])}"]
            row += [found["cure"], repro(faulty)]
            if fixed := bug.fixed and f"onnxruntime=={bug.fixed}":
                row += [f"{run('audit', model, '--runtime', fixed)['verdict']}, {repro(fixed)}"]
        print("|", " | ".join(map(str, row)), "|", flush=True)


def healthy(*arguments):
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options = arguments[split + 1 :]
    for model in arguments[:split]:
        plain, quick = (run(model, "-c", 1, *options, *more) for more in (["--no-audit"], []))
        deep = run("audit", model, "-d", 20, *options)
        audit = deep["models"][0]["audit"] or {}
        print(
            f"{model}: {quick['verdict']} in {quick['wall'] - plain['wall']:+.1f} s; deep "
            f"{deep['verdict']} on {audit.get('inputs')} inputs",
            *(f"\n    {f['message']}" for f in diagnosed(quick) + diagnosed(deep)),
            *(f"\n    {r['reason']}" for r in (plain,) if r["verdict"] != "pass"),
            flush=True,
        )


def write_case(case, folder):
    (data := folder / "test_data_set_0").mkdir(parents=True)
    onnx.save(case.model, folder / "model.onnx")
    for side, values in zip(("input", "output"), case.data_sets[0], strict=True):
        for number, value in enumerate(values):
            is_proto = isinstance(value, onnx.TensorProto)
            tensor = value if is_proto else numpy_helper.from_array(np.asarray(value))
            (data / f"{side}_{number}.pb").write_bytes(tensor.SerializeToString())
    return folder


def outcomes(cases):
    """One that the runtime refuses ends a run, so its group is split."""
    report = run(*cases, "-c", 1, "--warmup", 0, "--no-twin", "--allow", "weak-check")
    if any(model["state"] != "done" for model in report["models"]):
        if len(cases) == 1:
            yield "refused", cases[0].name
            return
        yield from outcomes(cases[: len(cases) // 2])
        yield from outcomes(cases[len(cases) // 2 :])
        return
    for model in report["models"]:
        own = [f for f in report["findings"] if f["model"] == model["name"]]
        if any(f["kind"] == "reference" for f in own):
            yield "misses its reference", model["name"]
        elif failing := [f for f in own if f["severity"] == "fail"]:
            yield "fails", f"{model['name']}: {failing[0]['message']}"
        else:
            yield "passes", model["name"]


def cases():
    import onnxruntime
    from onnx.backend.test.loader import load_model_tests

    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    written, totals = [], Counter()
    for case in load_model_tests(kind="node"):
        try:
            onnxruntime.InferenceSession(case.model.SerializeToString())
            written.append(write_case(case, scratch / case.name))
        except Exception:
            totals["not loaded"] += 1
    for start in range(0, len(written), 32):
        for outcome, what in outcomes(written[start : start + 32]):
            totals[outcome] += 1
            if outcome == "fails":
                print(what, flush=True)
    print(dict(totals))


def plant(source, target):
    """Zero the activations under 1 in the fourth layer, through a cast that the bug skips."""
    model = onnx.load(source)
    nodes = list(model.graph.node)
    position = [n for n, node in enumerate(nodes) if node.op_type == "Erf"][3]
    x, nodes[position].input[0] = nodes[position].input[0], "kept"
    nodes[position:position] = [
        helper.make_node("Cast", [x], ["whole"], "planted_1", to=onnx.TensorProto.INT32),
        helper.make_node("Cast", ["whole"], ["large"], "planted_2", to=onnx.TensorProto.BOOL),
        helper.make_node("Sub", [x, x], ["zeros"]),
        helper.make_node("Where", ["large", x, "zeros"], ["kept"]),
    ]
    model.graph.CopyFrom(
        helper.make_graph(
            nodes, "planted", model.graph.input, model.graph.output, model.graph.initializer
        )
    )
    onnx.save(model, target)
    return target


def shrink(minilm):
    """Polygraphy is handed the input, a tolerance and the right answer at every tensor."""
    model, runtime = plant(minilm, scratch / "planted.onnx"), f"onnxruntime=={CAST_BUG}"
    python_for(runtime)
    report = run(model, "-c", 1, "--runtime", runtime)
    (found,) = diagnosed(report)
    print(f"modelstress: {report['wall']:.1f} s for {found['message'][:70]}", flush=True)
    uv, faulty = Path(sys.executable).with_name("uv"), scratch / "faulty"
    subprocess.run([uv, "venv", "-q", "-p", sys.executable, faulty], check=True)
    packages = [runtime, "polygraphy", "onnx", "onnx-graphsurgeon", "sympy"]
    subprocess.run(
        [uv, "pip", "install", "-q", "--compile-bytecode", "-p", faulty, *packages], check=True
    )
    bundle = Path(report["folder"], found["failure"]["bundle"])
    (scratch / "loader.py").write_text(
        f"import numpy\ndef load_data(): yield dict(numpy.load({str(bundle / 'inputs.npz')!r}))"
    )

    def polygraphy(words):
        command = [faulty / "bin/polygraphy", *words.split()]
        return subprocess.run(command, cwd=scratch, capture_output=True, check=False)

    # With every tensor an output, the two casts are not merged, so these answers are right.
    save = "--data-loader-script loader.py --save-inputs in.json --save-outputs right.json"
    polygraphy(f"run planted.onnx --onnxrt --onnx-outputs mark all {save}")
    polygraphy("data merge in.json right.json -o all.json")
    check = "run polygraphy_debug.onnx --onnxrt --load-inputs all.json --load-outputs right.json"
    started = time.perf_counter()
    polygraphy(
        "debug reduce planted.onnx -o reduced.onnx --mode bisect --load-inputs all.json "
        f"--check {faulty}/bin/polygraphy {check} --atol 1e-3 --rtol 1e-3"
    )
    seconds, nodes = time.perf_counter() - started, onnx.load(scratch / "reduced.onnx").graph.node
    ratio = seconds / report["wall"]
    print(f"polygraphy: {seconds:.1f} s for {len(nodes)} nodes, {ratio:.1f} times ours")


if __name__ == "__main__":
    {"bugs": bugs, "healthy": healthy, "cases": cases, "shrink": shrink}[sys.argv[1]](*sys.argv[2:])
