"""`perf` and `mldev` take the command lines and files of the tools that they replace."""

import re

import numpy as np
import pytest
from builders import doubler, quantized
from conftest import CPUS, two_cpus

from stress.schema.plan import ModelPlan, Plan, one_by_one
from stress.supervisor.run import Supervisor


@pytest.fixture
def raw(tmp_path):
    doubler(tmp_path, shape="[n,4]")
    quantized(tmp_path)
    for name, values in {
        "x": [1, 2, 3, 4],
        "y": [2, 4, 6, 8],
        "near": [2, 4, 6, 7.9],
        "xx": [1] * 8,
        "real_x": [0.25, 0.75, -0.25, 1.25, 30, -1000],
        "real_y": [0, 1, 0, 1, 30, -25],
        "wide": np.linspace(0, 1, 64),
    }.items():
        np.array(values, np.float32).tofile(tmp_path / name)
    return tmp_path


def row(result, name):
    return next(line.split()[1:] for line in result.out.splitlines() if line.startswith(f"{name} "))


@pytest.mark.parametrize("mode", [0, 2, 3])
def test_perf_times_each_mode_and_checks_the_reference(cli, raw, mode):
    run = ["perf", "-M", "double.onnx", "-I", "x", "-m", mode, "-r", 7]
    result = cli(*run, "-R", "y", "-l").passed()
    least, mean, most = map(int, row(result, "0"))
    assert 0 < least <= mean <= most
    assert (result.model["checked"], result.model["workers"][0]["reloads"]) == (7, 7 * (mode > 0))
    assert "x, float32 1x4, 16 bytes" in result.out
    cli(*run, "-R", "near").failed("reference")


@two_cpus
def test_perf_gives_the_mean_over_threads(cli, raw):
    result = cli("perf", "-M", "double.onnx", "-I", "xx", "-b", 2, "-c", 2, "-w", 0).passed()
    first, second, both = (float(row(result, name)[1]) for name in ("0", "1", "all"))
    assert both == pytest.approx((first + second) / 2, abs=1)
    assert re.fullmatch(r"\d+\.\d", row(result, "all")[1])
    assert result.model["inferences"] == 100
    timed = cli("perf", "-M", "double.onnx", "-I", "x", "-c", 2, "-l").passed()
    first, second, both = ([*map(int, row(timed, name))] for name in ("0", "1", "all"))
    assert (both[0], both[2]) == (min(first[0], second[0]), max(first[2], second[2]))
    assert result.report["plan"]["models"][0]["pin"] == CPUS[:2]


def test_perf_quantizes_with_zero_point_0(cli, raw):
    np.array([25, 26, 25, 26, 55, 0], np.float32).tofile(raw / "shifted")
    run = ["perf", "-M", "quantized.onnx", "-I", "real_x", "-R", "shifted", "-q", 0.5, "-d", 0.25]
    cli(*run).passed()
    assert cli(*run, "-m", 1).passed().report["plan"]["models"][0]["time_quantization"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-I", "xx"], "expected 16 bytes"),
        (["-I", "x", "-q", 0.5], "-q needs int8"),
        (["-I", "x", "-m", 1], "needs scales"),
        (["-I", "x", "-c", 5000], "to pin to"),
        (["-I", "x", "-r", 0], "whole number"),
        ([], "required"),
    ],
)
def test_perf_refuses_what_odp_ml_perf_refuses(cli, raw, flags, cause):
    cli("perf", "-M", "double.onnx", *flags).refused(cause)


def test_perf_checks_every_round_not_only_the_last(cli, raw, fault):
    model, *library = fault("stale", at=20)
    cli("perf", "-M", model, "-I", "wide", *library).failed("mismatch", "stale")


def test_mldev_device_ops_uses_the_given_queues_and_the_maxima(cli):
    result = cli(
        "mldev", "-c", "0xffff", "-a", "0000:00:10.0", "--", "--queue_pairs", 3, "--stats"
    ).passed()
    assert [len(model["workers"]) for model in result.report["models"]] == [3, 64]
    assert "-a 0000:00:10.0 has no meaning" in result.out
    assert "--stats has no meaning" in result.out
    assert result.out.splitlines()[-1] == "Result: Success"


def test_mldev_model_ops_takes_each_model_through_four_life_cycles(cli, raw):
    report = (
        cli("mldev", "--test=model_ops", "--models", "double.onnx,quantized.onnx").passed().report
    )
    assert [model["checked"] for model in report["models"]] == [4, 4]
    actions = [
        s["action"] + str(s["models"][0]) for s in report["plan"]["script"] if "load" in s["action"]
    ]
    assert (
        actions
        == ["load0", "unload0", "load1", "unload1"] + ["load0", "load1", "unload0", "unload1"] * 3
    )


def test_repeating_a_life_cycle_step_does_nothing_and_skipping_one_is_refused(raw):
    def run(*actions):
        models = (ModelPlan("m", str(raw / "double.onnx")),)
        return Supervisor(
            Plan(models, count=1, script=one_by_one(("choose", *actions), (0,))), None
        ).run()

    twice = run("load", "load", "start", "start", "run", "stop", "stop", "unload", "unload")
    assert (twice.verdict, twice.models[0].session.sessions) == ("pass", 1)
    assert "cannot start a model that is initial" in run("start", "run").reason
    assert "cannot unload a model that is started" in run("load", "start", "run", "unload").reason


@pytest.mark.parametrize("test", ["inference_ordered", "inference_interleave"])
def test_mldev_inference_writes_float_and_native_outputs(cli, raw, test):
    lists = ["--filelist", "double.onnx,x,o1,y", "--filelist", "quantized.onnx,real_x,o2,real_y"]
    queues = ["--rep=11", "--queue_p", 3, "--queue_size", 2, "--burst", 8]  # some abbreviated
    result = cli("mldev", "-l", "0-63", "--", "--test", test, *lists, *queues, "--stats").passed()
    assert [worker["inferences"] for worker in result.model["workers"]] == [5, 3, 3]
    assert (raw / "o1").read_bytes() == (raw / "o1.q").read_bytes() == (raw / "y").read_bytes()
    assert np.fromfile(raw / "o2", np.float32).tolist() == [0, 1, 0, 1, 30, -25]
    assert list((raw / "o2.q").read_bytes()) == [100, 104, 100, 104, 220, 0]
    assert "end-to-end latency" in result.out


def test_mldev_takes_files_in_the_models_own_types(cli, raw):
    (raw / "qx").write_bytes(bytes([0, 1, 2, 3, 4, 5]))
    (raw / "qy").write_bytes(bytes([100, 102, 104, 106, 108, 110]))
    cli(
        "mldev",
        "--test",
        "inference_ordered",
        "--filelist",
        "quantized.onnx,qx,o,qy",
        "--quantized_io",
    ).passed()
    assert np.fromfile(raw / "o", np.float32).tolist() == [0, 0.5, 1, 1.5, 2, 2.5]


def test_mldev_ordered_stops_at_a_failure_and_debug_keeps_its_output(cli, raw):
    run = [
        "mldev",
        "--test",
        "inference_ordered",
        "--filelist",
        "double.onnx,x,o,near",
        "--filelist",
        "double.onnx,x,p",
    ]
    result = cli(*run, "--tolerance", 1, "--debug")
    result.failed("reference")
    assert sorted(file.name for file in raw.glob("[op]*")) == ["o.0", "o.q.0"]
    assert result.out.splitlines()[-1] == "Result: Failed"
    cli(*run, "--tolerance", 2).passed()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--filelist", "double.onnx,x,y,y"], "would overwrite"),
        (["--filelist", "double.onnx,x"], "model,input,output"),
        (["--filelist", "double.onnx,x,o", "--burst_size", 257], "to 256"),
        (["--filelist", "double.onnx,x,o", "--queue_pairs", 0], "whole number"),
        (["--filelist", "double.onnx,x,o", "--batches", 2], "expected 32 bytes"),
        (["--filelist", "double.onnx,x,o", "--dev_id", 1], "no devices"),
        (["--filelist", "double.onnx,x,o", "--socket_id", 99], "NUMA"),
    ],
)
def test_mldev_refuses_bad_options(cli, raw, flags, cause):
    cli("mldev", "--test", "inference_ordered", *flags).refused(cause)
