"""Real providers that need no GPU: OpenVINO, and WebGPU on a software Vulkan driver."""

import os
import platform
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from builders import doubler, write_model
from conftest import CPUS, SAMPLES

from stress.runtime.environments import interpreter_for

OPENVINO = ["--runtime", "onnxruntime-openvino==1.24.1", "--provider", "openvino"]
WEBGPU = ["--provider", "webgpu", "--provider-library", "onnxruntime_ep_webgpu"]
CAPTURE = ["--provider-option", "enableGraphCapture=1"]
VULKAN = os.environ.get("VK_ICD_FILENAMES", "/usr/lib/chromium/vk_swiftshader_icd.json")
# The plug-in, on a runtime that leaves one call out, as a driver that drops a kernel would.
SKIPPING = """
import itertools, os
from onnxruntime.capi import _pybind_state as native
from onnxruntime_ep_webgpu import get_ep_name, get_library_path
run, calls, skipped = native.InferenceSession.run_with_iobinding, itertools.count(), {}
native.InferenceSession.run_with_iobinding = lambda *a: next(calls) == skipped or run(*a)
"""
pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs these wheels"
)


@pytest.fixture
def openvino(cache):
    interpreter_for(OPENVINO[1], print)  # so that no test's messages are about fetching
    return OPENVINO


@pytest.fixture
def webgpu(monkeypatch):
    if not (find_spec("onnxruntime_ep_webgpu") and Path(VULKAN).exists()):
        pytest.skip("needs the WebGPU plug-in, and Chromium's software Vulkan driver")
    monkeypatch.setenv("VK_ICD_FILENAMES", VULKAN)
    monkeypatch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    return WEBGPU


def test_the_demo_passes_on_a_device_and_a_model_runs_on_two_providers(cli, openvino):
    cli("demo", "-c", 20, *openvino, "--device-id", 0).passed()
    flags = [*openvino[:2], "--provider", "cnn:openvino,cpu", "--cpu-reference"]
    result = cli(*[SAMPLES / "cnn.onnx"] * 2, "-c", 20, *flags).passed()
    providers = [model["session"]["provider"] for model in result.report["models"]]
    assert providers == ["OpenVINOExecutionProvider", "CPUExecutionProvider"]
    cli(SAMPLES / "cnn.onnx", *openvino, "--device-id", 1).refused("device_type=GPU")


@pytest.mark.parametrize(
    "sessions", [["--workers", 2, "--sessions", "own"], ["--reload-every", 90]]
)
def test_sessions_on_a_device_may_differ_by_rounding_only(cli, fault, openvino, sessions):
    flags = ["-c", 200, "--no-audit", *sessions]
    healthy = fault("builds_differ_inner", at=10**9, size=3)
    assert "only within rounding" in cli(*healthy, *flags, *openvino).passed().out
    cli(*fault("builds_differ_inner", at=10**9, size=50_000), *flags, *openvino).failed("mismatch")
    finding = cli(*fault("builds_differ_inner", at=70, size=3), *flags, *openvino).failed(
        "mismatch"
    )
    assert finding["cause"] != "session-state"
    assert 2 <= finding["count"] <= 5  # one bit, once in each session


def test_every_sessions_first_call_gets_the_load_timeout_and_all_cpus(cli, fault, openvino):
    slow = fault("compiles_inner", at=len(CPUS), size=1_200_000)
    flags = ["-c", 25, "--reload-every", 20, "--timeout", "0.5s", "--no-audit", *openvino]
    cli(*slow, *flags).passed()
    finding = cli(*slow, *flags, "--load-timeout", "0.7s").failed("hang")
    assert "--load-timeout" in finding["next_step"]
    cli(*fault("hang_inner", at=50), "-c", 100, *flags[4:]).failed("hang")


def test_nondeterminism_on_a_device_is_explained(cli, fault, openvino):
    finding = cli(*fault("jitter_inner"), "-c", 50, *openvino).failed(
        "mismatch", "nondeterministic"
    )
    assert "ignore deterministic mode" in finding["next_step"]


def test_an_ort_model_runs_on_a_device_only_if_that_takes_nodes(cli, tmp_path, webgpu):
    text = '(float[2,2] x) => (float[2,2] y) { y = ai.onnx.ml.Normalizer<norm="L1">(x) }'
    for source in (doubler(tmp_path), write_model(tmp_path / "ml.onnx", text)):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(tmp_path / f"{source.stem}.ort")
        onnxruntime.InferenceSession(source, options)
    session = cli("double.ort", "-c", 3, *webgpu).passed().model["session"]
    assert session["nodes_by_provider"] == {"WebGpuExecutionProvider": 1}
    cli("ml.ort", "-c", 3, *webgpu).refused("took none")


def test_new_inputs_reach_a_device_and_the_nodes_that_stay_on_the_cpu(cli, tmp_path, webgpu):
    text = """(float[4,8] x, int64[4,8] n) => (float[4,8] y) {
        m = Mod(n, seven) f = Cast<to=1>(m) y = Add(x, f) }"""
    model = write_model(tmp_path / "m.onnx", text, seven=np.array(7))
    result = cli(model, "-c", 200, *webgpu, "--cpu-reference").passed()
    assert result.model["session"]["device_buffers"]
    assert result.model["session"]["nodes_by_provider"]["CPUExecutionProvider"]
    assert "GPU memory could not be read" in result.out


@pytest.mark.parametrize(("call", "extra"), [(0, []), (40, []), (40, CAPTURE)])
def test_a_skipped_kernel_fails_with_a_single_sample(cli, tmp_path, webgpu, call, extra):
    (site := tmp_path / "site").mkdir()
    # One bound call is the throwaway session's.
    (site / "skipping.py").write_text(SKIPPING.format(call + 1))
    model = write_model(tmp_path / "m.onnx", "(float[64] x) => (float[64] y) { y = Relu(x) }")
    np.save(tmp_path / "x.npy", np.zeros(64, np.float32))
    flags = ["-c", 80, "--input", "x.npy", "--no-twin", *webgpu[:3], "skipping", *extra]
    finding = cli(model, *flags, env=os.environ | {"PYTHONPATH": str(site)}).failed("mismatch")
    assert finding["count"] == 1


def test_graph_capture_is_tested_on_changing_inputs_where_shapes_are_fixed(cli, tmp_path, webgpu):
    model = write_model(tmp_path / "m.onnx", "(float[n,8] x) => (float[n,8] y) { y = Exp(x) }")
    result = cli(model, "-c", 200, "--workers", 2, "--cpu-reference", *webgpu, *CAPTURE).passed()
    assert result.model["distinct_inputs"] > 10
    cli(model, "--dim", "n=1,2", *webgpu, *CAPTURE).refused("enableGraphCapture", "shape")
