"""--runtime: engines in other environments, which are fetched from the package index."""

import json
import os
import shlex
import subprocess
import sys

import modelstress
import numpy as np
import pytest
from builders import doubler, write_model
from conftest import SAMPLES
from uv import find_uv_bin

from stress.runtime.environments import interpreter_for

OLDEST = "onnxruntime==1.17.3"
pytestmark = [
    pytest.mark.usefixtures("cache"),
    pytest.mark.skipif(sys.platform != "linux", reason="the cache is moved with XDG_CACHE_HOME"),
]


def files_in(folder):
    return {file: file.lstat().st_mtime_ns for file in folder.rglob("*")}


def test_two_runs_fill_an_empty_cache_at_once_and_it_then_works_offline(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    offline = os.environ | {"UV_OFFLINE": "1", "UV_CACHE_DIR": str(tmp_path / "uv")}
    refusal = cli(doubler(tmp_path), "--runtime", OLDEST, env=offline)
    assert (refusal.code, refusal.folder.exists()) == (2, False)
    _, *fill = shlex.split(refusal.err.rpartition("once: ")[2])
    for result in map(cli.finish, [cli.start(*fill), cli.start(*fill)]):
        assert {m["runtime_version"] for m in result.passed().report["models"]} == {"1.17.3"}
        assert [line.split()[0] for line in result.err.splitlines()] == ["Fetching"]
    assert not list((tmp_path / "cache/modelstress").glob(".*"))
    assert cli(doubler(tmp_path), "-c", 5, "--runtime", OLDEST, env=offline).passed().err == ""


def test_one_run_holds_two_runtimes_and_a_crash_in_one_spares_the_other(cli, fault):
    models = [fault("clean", "healthy")[0], *fault("crash", "old", at=300)]
    result = cli(*models, "-c", 2000, "--runtime", f"old:{OLDEST}")
    finding = result.failed("crash")
    healthy, old = result.report["models"]
    assert (healthy["inferences"], finding["model"], old["runtime_version"]) == (
        2000,
        "old",
        "1.17.3",
    )
    assert healthy["runtime_version"] == result.report["environment"]["versions"]["onnxruntime"]
    assert f"--runtime {OLDEST}" in result.out

    bundle = result.folder / finding["failure"]["bundle"]
    saved = json.loads((bundle / "failure.json").read_text())["environment"]["versions"]
    assert (saved["onnxruntime"], saved["numpy"][:2]) == ("1.17.3", "1.")
    here = cli("replay", bundle, *models[2:])
    assert here.model["runtime_version"] == healthy["runtime_version"]
    assert "it failed on onnxruntime 1.17.3" in here.out
    there = cli("replay", bundle, *models[2:], "--runtime", OLDEST)
    there.failed("crash")
    assert "it failed on" not in there.out


@pytest.mark.oldest
def test_a_users_environment_is_used_as_it_is_and_never_changed(cli, tmp_path, monkeypatch):
    theirs, uv = tmp_path / "board env", find_uv_bin()
    old_python, *_ = interpreter_for(OLDEST, print).command
    subprocess.run([uv, "venv", "-q", "-p", old_python, theirs], check=True)
    cli(doubler(tmp_path), "--runtime", theirs).refused("has no onnxruntime")
    packages = ["--no-deps", "onnxruntime==1.20.1", "numpy", "protobuf==3.20.3"]
    subprocess.run([uv, "pip", "install", "-q", "-p", theirs, *packages], check=True)
    before = files_in(theirs)
    (decoy := tmp_path / "decoy").mkdir()
    (decoy / "onnxruntime.py").write_text("raise SystemExit(9)")
    monkeypatch.setenv("PYTHONPATH", str(decoy))
    result = cli(SAMPLES / "cnn.onnx", "-c", 20, "--runtime", "board env").passed()
    assert result.model["runtime_version"] == "1.20.1"
    python = theirs / "bin/python"
    report = modelstress.run(SAMPLES / "cnn.onnx", count=5, runtime=python, out=tmp_path / "api")
    assert (report.verdict, report.models[0].runtime_version) == ("pass", "1.20.1")
    assert files_in(theirs) == before


def test_our_own_environment_needs_no_fetching(cli, tmp_path):
    assert cli(doubler(tmp_path), "-c", 5, "--runtime", sys.executable).passed().err == ""


@pytest.mark.parametrize(
    ("runtime", "cause"),
    [
        (".", "no Python there"),
        ("/no/such/folder", "no Python there"),
        ("double.onnx", "no Python there"),
        ("/bin/true", "does not run as a Python"),
        ("1.20.1", "such as onnxruntime==1.20.1"),
        ("requests", "such as onnxruntime==1.20.1"),
        ("onnxruntime==1.0.77", "no such release"),
    ],
)
def test_what_is_no_runtime_is_refused_before_a_run_begins(cli, tmp_path, runtime, cause):
    result = cli(doubler(tmp_path), "--runtime", runtime)
    (message,) = [line for line in result.err.splitlines() if not line.startswith("Fetching")]
    assert (result.code, result.folder.exists(), cause in message) == (2, False, True)


def test_what_a_release_lacks_is_refused_by_name(cli, tmp_path):
    old = ["--runtime", OLDEST]
    cli(doubler(tmp_path), "-c", 1, *old).passed()
    cli(doubler(tmp_path), *old, "--provider-library", "x").refused("--provider-library", "1.23")
    text = "(bfloat16[4] x) => (float[4] y) { y = Cast<to=1>(x) }"
    cli(write_model(tmp_path / "b.onnx", text), *old).refused("bfloat16", "1.20")
    two = [doubler(tmp_path), doubler(tmp_path, "b"), "--runtime", f"b:{OLDEST}"]
    cli(*two, "--schedule", "interleave").refused("one runtime")


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_unwritten_result_is_found_on_the_oldest_runtime(cli, fault, tmp_path, dynamic):
    np.save(tmp_path / "x.npy", np.ones((1, 5000), np.float32))
    flags = ["-c", 200, "--input", "x.npy", "--no-twin", "--runtime", OLDEST]
    cli(*fault("stale", at=90, width=5000, dynamic=dynamic), *flags).failed("mismatch")
    cli(*fault("clean", width=5000, dynamic=dynamic), *flags).passed()
