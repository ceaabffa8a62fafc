"""`import modelstress`, and its pytest fixture, as they are installed."""

import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import modelstress
import numpy as np
import pytest
from builders import adder, doubler
from conftest import SAMPLES, wait_until_measuring

X = np.arange(4, dtype=np.float32)[None]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_run_takes_a_plans_keys_from_any_thread_and_leaves_the_process_alone(tmp_path, capfd):
    handlers, environment = [signal.getsignal(n) for n in signal.Signals], dict(os.environ)
    encoder = {"path": SAMPLES / "encoder.onnx", "name": "text", "dim": {"tokens": (8, 16)}}
    options = {"count": 30, "duration": timedelta(hours=1), "workers": "text:2", "rate": None}
    model = doubler(tmp_path)
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(modelstress.run, model, encoder, **options) for _ in "ab"]
    reports = [*(run.result() for run in runs), modelstress.run(doubler(tmp_path), count=1)]
    assert [(m.name, m.checked, len(m.workers)) for m in reports[0].models] == [
        ("double", 30, 1),
        ("text", 30, 2),
    ]
    for report in reports:
        stored = json.loads(Path(report.folder, "report.json").read_text())
        assert (report.verdict, list(stored)) == ("pass", list(report.__struct_fields__))
    assert len({report.folder for report in reports}) == 3
    assert capfd.readouterr() == ("", "")
    assert (handlers, environment) == ([signal.getsignal(n) for n in signal.Signals], os.environ)


@pytest.mark.oldest
def test_arrays_are_inputs_and_references_and_a_failure_is_a_verdict(tmp_path):
    model = doubler(tmp_path)
    assert modelstress.run(model, count=3, input=X, reference={"y": 2 * X}).verdict == "pass"
    report = modelstress.run(model, count=3, input={"x": X.tolist()}, reference=3 * X, out="here")
    assert (report.exit_code, report.findings[0].kind) == (1, "reference")
    assert report.folder == str(tmp_path / "here")


def test_an_iterable_of_dicts_is_a_sample_each_even_if_it_reuses_its_arrays(tmp_path):
    def samples():
        a = np.zeros((2, 3))
        for _ in range(12):
            a += 1
            yield {"b": np.ones((2, 3)), "a": a}

    expected = [{"y": np.full((2, 3), n)} for n in range(12)]
    report = modelstress.run(adder(tmp_path), count=24, input=samples(), reference=expected)
    assert (report.verdict, report.models[0].samples.references) == ("pass", 12)


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({"count": 0}, ["--count", 0]),
        ({"require": "p98<5ms"}, ["--require", "p98<5ms"]),
        ({"shape": {"x": (2, 4)}}, ["--shape", "x=2x4"]),
        ({"provider": "cuda"}, ["--provider", "cuda"]),
        ({"input": Path("gone.npy")}, ["--input", "gone.npy"]),
    ],
)
def test_a_bad_argument_raises_the_command_lines_message(cli, tmp_path, options, flags):
    with pytest.raises(modelstress.InputError) as caught:
        modelstress.run(doubler(tmp_path), **options)
    assert cli(doubler(tmp_path), *flags).err == f"modelstress: {caught.value}\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cuont": 3}, "Did you mean 'count'"),
        ({"input": iter([])}, "holds no sample"),
        ({"input": [[1, 2, 3, 4]]}, "expected an array"),
        ({"input": {"x": object()}}, "expected an array"),
        ({"input": [{"x": X}, {"x": X[0]}]}, "double: input[1]: 'x': expected shape 1x4, found 4"),
        ({"out": 3}, "path of a folder"),
    ],
)
def test_bad_python_values_raise_the_same_exception(tmp_path, options, message):
    with pytest.raises(modelstress.InputError, match=re.escape(message)):
        modelstress.run(doubler(tmp_path), **options)


def test_ctrl_c_leaves_the_reports_and_reaches_the_caller(cli, tmp_path):
    # A job in the background inherits an ignored SIGINT.
    code = "import signal; signal.signal(2, signal.default_int_handler); "
    code += f"import modelstress; model = {str(doubler(tmp_path))!r}; "
    code += "modelstress.run(model, duration='1h', audit=False, out='r')"
    process = subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True)
    process.folder = tmp_path / "r"
    cli.started.append(process)
    wait_until_measuring(process)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")
    assert json.loads((tmp_path / "r/report.json").read_text())["stopped_by"] == signal.SIGINT


@pytest.mark.oldest
def test_the_fixture_fails_with_the_findings_and_costs_nothing_unused(tmp_path):
    doubler(tmp_path)
    (tmp_path / "test_user.py").write_text("""
import sys

def test_unused():
    assert {m for m in sys.modules if m.startswith("stress.")} == {"stress.pytest_plugin"}

def test_healthy(modelstress):
    assert modelstress.run("double.onnx", count=5).models[0].checked == 5

def test_slow(modelstress):
    modelstress.run("double.onnx", count=5, require="max<1ns")

def test_no_gate(modelstress):
    modelstress.compare("double.onnx", "double.onnx", count=5, audit=False, samples=2)
""")
    printed = subprocess.run(
        [sys.executable, "-m", "pytest"], capture_output=True, text=True
    ).stdout
    assert "2 failed, 2 passed" in printed
    assert "Any two models would pass" in printed
    assert "FAIL threshold in double: required max<1ns" in printed
    assert Path(re.search(r"reports: (.*)", printed)[1], "report.html").is_file()
