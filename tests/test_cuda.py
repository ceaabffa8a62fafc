"""On a real NVIDIA GPU. These run only where the installed runtime has CUDA and a driver."""

import os

import numpy as np
import onnxruntime
import pytest
from builders import weights, write_model, write_planted_model
from conftest import SAMPLES

from stress.system.gpu import Gpus

CUDA, CAPTURE = ["--provider", "cuda"], ["--provider-option", "enable_cuda_graph=1"]
# Python runs this as it starts. It puts a fault of the driver's before each bound call.
DRIVER = """
import ctypes, itertools, os
import onnxruntime
from onnxruntime.capi._pybind_state import InferenceSession
run, calls = InferenceSession.run_with_iobinding, itertools.count()
def take(size):
    ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), size)
InferenceSession.run_with_iobinding = lambda *a: {} or run(*a)
"""
pytestmark = pytest.mark.skipif(
    "CUDAExecutionProvider" not in onnxruntime.get_available_providers() or not Gpus.find(),
    reason="needs onnxruntime-gpu and an NVIDIA GPU",
)


@pytest.fixture
def driver(tmp_path):
    """The environment in which this expression comes before each call, and may replace it."""

    def environment(fault):
        (site := tmp_path / "site").mkdir()
        (site / "sitecustomize.py").write_text(DRIVER.format(fault))
        return os.environ | {"PYTHONPATH": str(site)}

    return environment


@pytest.fixture
def dense(tmp_path):
    text = "(float[8,64] x) => (float[8,64] y) { h = MatMul(x, w) y = Relu(h) }"
    return write_model(tmp_path / "dense.onnx", text, w=weights(64, 64))


def test_the_demo_passes_and_names_the_gpu(cli):
    model = cli("demo", "-d", 3, *CUDA).passed().model
    assert model["session"]["device_buffers"]
    assert "NVIDIA" in model["session"]["device"]["name"]


@pytest.mark.parametrize(
    "flags",
    [[], ["--workers", 3], ["--workers", 2, "--sessions", "own"], ["--reload-every", 150]],
)
def test_the_samples_pass_on_new_inputs(cli, flags):
    report = cli(SAMPLES, "-c", 1000, *CUDA, *flags).passed().report
    assert all(model["distinct_inputs"] > 20 for model in report["models"])


@pytest.mark.parametrize("workers", [1, 3])
def test_a_captured_graph_passes_on_new_inputs(cli, dense, workers):
    result = cli(dense, "-c", 3000, "--workers", workers, *CUDA, *CAPTURE).passed()
    assert result.model["distinct_inputs"] > 100


@pytest.mark.parametrize(("call", "flags"), [(0, []), (60, []), (60, CAPTURE)])
def test_a_skipped_call_fails_with_a_single_sample(cli, tmp_path, dense, driver, call, flags):
    np.save(tmp_path / "x.npy", np.zeros((8, 64), np.float32))
    one = ["-c", 200, "--input", "x.npy", "--no-twin", *CUDA, *flags]
    # One bound call is the throwaway session's.
    result = cli(dense, *one, env=driver(f"next(calls) == {call + 1}"))
    assert result.failed("mismatch")["count"] == 1


def test_a_leak_of_gpu_memory_fails(cli, dense, driver):
    leaking = driver("next(calls) % 10 == 0 and take(1 << 20)")
    result = cli(dense, "-d", 7, "--rate", 200, *CUDA, env=leaking)
    assert any("GPU memory" in finding["message"] for finding in result.failing), result.out


def test_without_one_memory_holds(cli, dense):
    result = cli(dense, "-d", 7, *CUDA).passed()
    assert ("leak" in result.model["trends_judged"], result.report["findings"]) == (True, [])
    assert "could not be read" not in result.out


@pytest.mark.parametrize(
    ("planted", "settings", "kind"),
    [
        ("flip", {}, "mismatch"),
        ("stale", {}, "mismatch"),
        ("nan", {}, "mismatch"),
        ("sticky", {}, "mismatch"),
        ("jitter", {}, "mismatch"),
        ("race", {"work_us": 300}, "mismatch"),
        ("one_input_in", {"size": 50}, "mismatch"),
        ("inputs_full", {"size": 60, "at": 0}, "mismatch"),
        ("error", {}, "error"),
        ("crash", {}, "crash"),
        ("hang", {}, "hang"),
    ],
)
def test_a_fault_before_a_node_on_the_gpu_is_found(cli, fault, planted, settings, kind):
    flags = ["-c", 2000, "--workers", 2, "--timeout", "5s", *CUDA]
    cli(*fault(f"{planted}_inner", **settings), *flags).failed(kind)


def test_the_audit_names_a_wrong_node_among_those_on_the_gpu(cli, tmp_path, library):
    model = write_planted_model(tmp_path / "m.onnx", "wrong_element", size=500)
    finding = cli(model, "--custom-ops", library, "-c", 50, *CUDA).failed("incorrect")
    assert "planted" in finding["message"]
