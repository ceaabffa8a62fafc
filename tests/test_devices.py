"""What surrounds a device, as far as it can be tested without one."""

import os
from pathlib import Path
from types import SimpleNamespace

import msgspec
import onnxruntime
import pynvml
import pytest
from builders import doubler, write_model
from conftest import SAMPLES, needs_runtime
from msgspec.structs import replace

from stress.planning.build import build_plan
from stress.runtime import providers
from stress.runtime.settings import session_options, settings_for
from stress.schema.facts import Device, SessionInfo
from stress.schema.plan import ModelPlan, Plan
from stress.schema.report import Environment, ModelReport, Usage
from stress.storage.folder import RunFolder
from stress.system.gpu import CORE_SENSOR, VOLATILE, Gpus
from stress.system.processes import status_name
from stress.verdict.hosts import peer_groups
from stress.verdict.incidents import finding_for

USAGE = Usage(1, 1, 1, 1, 1)


def fake_driver(state):
    """The real library, with its queries about two GPUs answered from `state`."""

    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    process = SimpleNamespace(pid=42, usedGpuMemory=5 << 20)
    answers = {
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetHandleByPciBusId": ["0000:17:00.0", "0000:65:00.0"].index,
        "nvmlDeviceGetIndex": lambda handle: handle,
        "nvmlDeviceGetComputeRunningProcesses": lambda gpu: [process] * gpu,
        "nvmlDeviceGetGraphicsRunningProcesses": unsupported,
        "nvmlDeviceGetTemperature": lambda gpu, _: 70 + gpu,
        "nvmlDeviceGetPowerUsage": lambda _: 250_000,
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda _: getattr(pynvml, state["reason"]),
        "nvmlDeviceGetTotalEccErrors": lambda gpu, kind, _: state["ecc"][gpu][kind],
    }
    assert all(hasattr(pynvml, name) for name in answers)
    assert (pynvml.NVML_VOLATILE_ECC, pynvml.NVML_TEMPERATURE_GPU) == (VOLATILE, CORE_SENSOR)
    return SimpleNamespace(**answers)


def findings_of(gpus):
    return [(f.kind, f.severity, f.count) for f in (finding_for(i, 0) for i in gpus.incidents())]


@pytest.mark.oldest
def test_gpu_sensors_throttling_and_new_ecc_errors_are_reported():
    state = {"reason": "nvmlClocksThrottleReasonSwPowerCap", "ecc": [[0, 0], [7, 1]]}
    gpus = Gpus(fake_driver(state))
    usage = gpus.extend(USAGE, 42)
    assert (usage.gpu_memory_bytes, usage.gpu_temperature_c, usage.gpu_power_w) == (
        5 << 20,
        71,
        250,
    )
    assert not findings_of(gpus)
    state |= {"reason": "nvmlClocksThrottleReasonSwThermalSlowdown", "ecc": [[0, 0], [9, 2]]}
    assert findings_of(gpus) == [
        ("slowdown", "warn", 1),
        ("error", "warn", 2),
        ("error", "fail", 1),
    ]


@pytest.mark.parametrize(("bus", "severity"), [("17", "warn"), ("65", "fail")])
def test_in_a_container_an_ecc_error_fails_only_on_the_gpu_in_use(bus, severity):
    state = {"reason": "nvmlClocksThrottleReasonNone", "ecc": [[0, 0], [0, 0]]}
    gpus = Gpus(fake_driver(state))
    gpus.use(Device("NVIDIA H100", "570.1", f"0000:{bus}:00.0"))
    assert gpus.extend(USAGE, 7).gpu_memory_bytes is None
    state["ecc"][1][1] = 1
    assert findings_of(gpus) == [("error", severity, 1)]


def test_a_sensor_that_fails_neither_ends_the_run_nor_counts_old_errors():
    state = {}
    gpus = Gpus(fake_driver(state))
    gpus.extend(USAGE, 42)
    assert not findings_of(gpus)
    state["ecc"] = [[0, 0], [5, 5]]
    assert not findings_of(gpus)


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("trt", ["Tensorrt", "CUDA"]),
        ("tensorrt,cpu", ["Tensorrt"]),
        ("CUDA,TensorrtExecutionProvider", ["CUDA", "Tensorrt"]),
    ],
)
def test_tensorrt_gets_cuda_behind_it_and_both_get_the_device(monkeypatch, asked, expected):
    built_in = [f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CPU")]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: built_in)
    monkeypatch.setattr(providers, "preload_once", lambda: None)
    model = ModelPlan("m", "m.onnx", provider=asked, device_id=1, provider_options={"a": "b"})
    listed = providers.attach(None, model, providers.find_providers(model))
    assert [name for name, _ in listed] == [f"{name}ExecutionProvider" for name in expected]
    assert [options for _, options in listed] == [
        {"a": "b", "device_id": "1"},
        {"device_id": "1"},
    ][: len(listed)]


@pytest.mark.parametrize(
    "key",
    [
        "enable_cuda_graph",
        "trt_cuda_graph_enable",
        "ep.dml.enable_graph_capture",
        "enable_hip_graph",
    ],
)
def test_each_spelling_of_graph_capture_is_known(key):
    for value, expected in (("1", key), ("True", key), ("0", None)):
        model = ModelPlan("m", "m.onnx", session_config={key: value})
        assert providers.graph_capture_setting(model) == expected


def test_a_plan_lists_providers_in_order(tmp_path):
    (plan := tmp_path / "p.toml").write_text(
        f"provider = ['tensorrt', 'cuda']\n[[model]]\npath = '{SAMPLES / 'cnn.onnx'}'"
    )
    assert build_plan([str(plan)], [], False).models[0].provider == "tensorrt,cuda"


def test_the_arena_memory_patterns_and_spinning_can_be_turned_off(cli, tmp_path):
    flags = ["--no-arena", "--no-memory-patterns", "--no-spinning"]
    report = cli(doubler(tmp_path), "-c", 50, *flags).passed().report
    for plan, is_on in (
        (msgspec.convert(report["plan"], Plan), False),
        (Plan((ModelPlan("m", "m"),)), True),
    ):
        settings = settings_for(plan.models[0], plan)
        options = session_options(plan.models[0], settings, from_memory=False)
        assert {options.enable_cpu_mem_arena, options.enable_mem_pattern, settings.spin} == {is_on}


def test_hosts_with_another_gpu_or_driver_are_no_peers():
    session = SessionInfo("CUDA", {}, 1, 1, True, 1, 1, True, (), (), "")
    devices = {
        "a": ("H100", "570", "17"),
        "b": ("H100", "570", "65"),
        "c": ("H100", "575"),
        "d": ("L4", "570"),
    }
    rows = [
        ModelReport("m", "done", host=host, session=replace(session, device=Device(*device)))
        for host, device in devices.items()
    ]
    groups = peer_groups(rows, dict.fromkeys(devices, Environment({}, "", "cpu", 1, 1)))
    assert [[row.host for row in group] for group in groups] == [["a", "b"], ["c"], ["d"]]


def test_windows_statuses_have_names_and_a_held_report_is_still_written(tmp_path, monkeypatch):
    assert status_name(3221225477) == "status 0xC0000005 (an access violation)"
    assert (status_name(3), status_name(-11)) == ("status 3", "SIGSEGV")

    def held(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "replace", held)
    assert RunFolder(str(tmp_path)).write("report.json", b"{}")
    assert (tmp_path / "report.json").read_bytes() == b"{}"


def test_two_runtime_builds_over_each_other_are_refused(cli, tmp_path):
    site = tmp_path / "site"
    for build in ("onnxruntime", "onnxruntime_gpu"):
        (site / f"{build}-1.0.dist-info").mkdir(parents=True)
        (site / f"{build}-1.0.dist-info/RECORD").write_text(
            "onnxruntime/capi/onnxruntime_pybind11_state.so,,"
        )
    (site / "onnxruntime").symlink_to(Path(onnxruntime.__file__).parent)
    result = cli(doubler(tmp_path), env=os.environ | {"PYTHONPATH": str(site)})
    result.refused("onnxruntime and onnxruntime-gpu", "--runtime")


def test_a_provider_that_takes_no_node_is_an_error(cli, tmp_path):
    text = '(float[2,2] x) => (float[2,2] y) { y = ai.onnx.ml.Normalizer<norm="L1">(x) }'
    model = write_model(tmp_path / "m.onnx", text)
    cli(model, "--provider", "azure").refused("took none")


@needs_runtime(1, 24)
def test_runtime_settings_reach_the_session(cli):
    model = SAMPLES / "cnn.onnx"
    settings = ["--optimization", "cnn:none", "--intra-threads", "cnn:0", "--cpu-reference"]
    plain, tuned = (
        m["session"] for m in cli(model, model, "-c", 3, *settings).passed().report["models"]
    )
    assert (plain["nodes_by_provider"], plain["intra_threads"]) == ({"CPUExecutionProvider": 14}, 0)
    assert tuned["nodes_by_provider"]["CPUExecutionProvider"] < 14
    cli(model, "--session-config", "session.load_model_format=ORT").refused("cannot load")
