"""What surrounds a device, as far as it can be tested without one."""

import os
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pytest
from builders import doubler, write_model
from conftest import SAMPLES

from stress.schema.report import Usage
from stress.system.gpu import Gpus
from stress.verdict.incidents import finding_for

OPENVINO = "OpenVINOExecutionProvider" in onnxruntime.get_available_providers()


def fake_driver(state):
    """The real library's constants, with its queries answered from `state`."""
    pynvml = pytest.importorskip("pynvml")

    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "nvmlDeviceGetCount": lambda: 1,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetComputeRunningProcesses": lambda _: [
            SimpleNamespace(pid=42, usedGpuMemory=5 << 20)
        ],
        "nvmlDeviceGetGraphicsRunningProcesses": unsupported,
        "nvmlDeviceGetTemperature": lambda *_: 71,
        "nvmlDeviceGetPowerUsage": lambda _: 250_000,
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda _: getattr(pynvml, state["reason"]),
        "nvmlDeviceGetTotalEccErrors": lambda _, kind, __: state["ecc"][kind],
    }
    assert all(hasattr(pynvml, name) for name in answers)
    return SimpleNamespace(**vars(pynvml) | answers)


def test_gpu_sensors_throttling_and_new_ecc_errors_are_reported():
    state = {"reason": "nvmlClocksEventReasonSwPowerCap", "ecc": [7, 1]}
    gpus = Gpus(fake_driver(state))
    usage = gpus.extend(Usage(1, 1, 1, 1, 1), 42)
    assert (usage.gpu_memory_bytes, usage.gpu_temperature_c, usage.gpu_power_w) == (
        5 << 20,
        71,
        250,
    )
    assert not list(gpus.incidents())
    state |= {"reason": "nvmlClocksEventReasonSwThermalSlowdown", "ecc": [9, 2]}
    assert gpus.extend(usage, 43).gpu_memory_bytes is None
    found = [(f.kind, f.severity, f.count) for f in (finding_for(i, 0) for i in gpus.incidents())]
    assert found == [("slowdown", "warn", 1), ("error", "warn", 2), ("error", "fail", 1)]


def test_two_runtime_builds_over_each_other_are_refused(cli, tmp_path):
    site = tmp_path / "site"
    for build in ("onnxruntime", "onnxruntime_gpu"):
        (site / f"{build}-1.0.dist-info").mkdir(parents=True)
        (site / f"{build}-1.0.dist-info/RECORD").write_text(
            "onnxruntime/capi/onnxruntime_pybind11_state.so,,"
        )
    (site / "onnxruntime").symlink_to(Path(onnxruntime.__file__).parent)
    result = cli(doubler(tmp_path), env=os.environ | {"PYTHONPATH": str(site)})
    result.refused("onnxruntime and onnxruntime-gpu", "pip uninstall")


def test_a_provider_that_takes_no_node_is_an_error(cli, tmp_path):
    text = '(float[2,2] x) => (float[2,2] y) { y = ai.onnx.ml.Normalizer<norm="L1">(x) }'
    model = write_model(tmp_path / "m.onnx", text)
    cli(model, "--provider", "openvino" if OPENVINO else "azure").refused("took none")


def test_runtime_settings_reach_the_session(cli):
    model = SAMPLES / "cnn.onnx"
    settings = ["--optimization", "cnn:none", "--intra-threads", "cnn:0", "--cpu-reference"]
    plain, tuned = (
        m["session"] for m in cli(model, model, "-c", 3, *settings).passed().report["models"]
    )
    assert (plain["nodes_by_provider"], plain["intra_threads"]) == ({"CPUExecutionProvider": 14}, 0)
    assert tuned["nodes_by_provider"]["CPUExecutionProvider"] < 14
    cli(model, "--session-config", "session.load_model_format=ORT").refused("cannot load")


@pytest.mark.skipif(not OPENVINO, reason="needs onnxruntime-openvino")
def test_one_model_runs_on_two_providers_against_the_cpu(cli):
    device = ["--provider", "cnn:openvino", "--provider-option", "cnn:device_type=CPU"]
    result = cli(*[SAMPLES / "cnn.onnx"] * 2, "-c", 20, *device, "--cpu-reference").passed()
    providers = [model["session"]["provider"] for model in result.report["models"]]
    assert providers == ["OpenVINOExecutionProvider", "CPUExecutionProvider"]
