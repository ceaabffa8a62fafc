import json
import re

import pytest
from builders import doubler, write_model
from conftest import SAMPLES


def test_models_run_together_for_exactly_the_count(cli, tmp_path):
    model = doubler(tmp_path)
    result = cli(model, "-m", model, SAMPLES / "cnn.onnx", "-c", 123, "--seed", 7).passed()
    models = result.report["models"]
    assert [(m["name"], m["inferences"], m["checked"]) for m in models] == [
        ("double", 123, 123),
        ("double-2", 123, 123),
        ("cnn", 123, 123),
    ]
    latency = models[2]["latency_ms"]
    assert 0 < latency["min"] <= latency["p50"] <= latency["p99"] <= latency["max"]
    assert result.report["seed"] == 7
    for expected in (
        result.report["environment"]["versions"]["onnxruntime"],
        "CPUExecutionProvider",
        "after clean-up",
        "PASS: 369 inferences",
    ):
        assert expected in result.out
    last = json.loads((result.folder / "intervals.jsonl").read_text().splitlines()[-1])
    assert [model["inferences"] for model in last["models"]] == [123] * 3


def test_a_duration_ends_the_run_and_progress_lines_carry_the_time(cli, tmp_path):
    result = cli(doubler(tmp_path), "-d", "2500ms", "-c", 10**12).passed()
    assert result.model["seconds"] >= 2.5
    assert re.search(r"(?m)^\d{4}-\d\d-\d\dT\S+ 0:00:\d\d (PASSING|STARTING)", result.out)


@pytest.mark.oldest
def test_the_demo_passes_its_references_and_takes_run_options(cli):
    report = cli("demo", "-c", 5).passed().report
    assert [model["samples"]["references"] for model in report["models"]] == [1] * 5
    assert cli("demo", "-c", 5, "--compare", 0).passed().model["checked"] == 0
    assert sum(file.stat().st_size for file in SAMPLES.glob("*.*")) < 3 << 20


def test_the_seed_decides_the_samples(cli, tmp_path):
    model = doubler(tmp_path)
    digests = [cli(model, "-c", 1, "--seed", seed).model["samples"]["sha256"] for seed in (3, 3, 4)]
    assert digests[0] == digests[1] != digests[2]


def test_compare_0_checks_nothing_and_says_so(cli, fault):
    result = cli(*fault("flip"), "-c", 1000, "-p", 0).passed()
    assert (result.model["inferences"], result.model["checked"]) == (1000, 0)
    assert "not checked" in result.out.splitlines()[-1]
    cli(*fault("error"), "-c", 1000, "-p", 0).failed("error")


def test_a_bare_verbose_flag_does_not_swallow_a_model(cli, tmp_path):
    assert cli("-v", doubler(tmp_path), "-c", 1).passed().report["plan"]["verbose"] == 1
    assert "[I:onnxruntime" in cli(doubler(tmp_path), "-v", 2, "-c", 1).passed().err


@pytest.mark.oldest
def test_shmsize_caps_the_shared_arena(cli, tmp_path):
    text = "(float[512,1024] x) => (float y) { a = Exp(x) b = Sin(a) y = ReduceSum<keepdims=0>(b) }"
    model = write_model(tmp_path / "roomy.onnx", text)
    cli(model, model, "-c", 3, "-s", "64MB").passed()
    assert "memory" in cli(model, "-c", 3, "-s", "1MB").failed("error")["message"]


def test_models_that_hardly_overlap_are_a_warning(cli, fault, tmp_path):
    findings = (
        cli(doubler(tmp_path), *fault("clean", work_us=2000), "-c", 200).passed().report["findings"]
    )
    assert [f["kind"] for f in findings] == ["weak-check"]
    assert "double" in findings[0]["message"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (b"<html>Not Found</html>", "not an ONNX model"),
        ((SAMPLES / "cnn.onnx").read_bytes()[:5000], "cut off"),
        (b"\x08\x63" + (SAMPLES / "cnn.onnx").read_bytes()[2:], "IR version"),
        (b"\x10\0\0\0ORTM\xff\xff", "cut off"),
    ],
    ids=["empty", "lfs", "html", "cut", "too-new", "ort"],
)
def test_a_bad_model_is_refused_before_any_stress(cli, tmp_path, content, cause):
    (tmp_path / "bad.onnx").write_bytes(content)
    result = cli(doubler(tmp_path), "bad.onnx", "--schedule", "ordered").refused("bad.onnx", cause)
    assert (result.report["verdict"], result.model["inferences"]) == ("error", 0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.onnx"], "no such file"),
        (["-c", "0"], "whole number"),
        (["-d", "soon"], "1h30m"),
        (["--atol", "nan"], "number"),
        (["--cuont", "3"], "--count"),
        (["--provider", "cuda"], "not in this ONNX Runtime"),
        (["--device-id", "1"], "no devices"),
        (["--provider-library", "no_such_plugin"], "library"),
        (["--provider", "cpu,azure"], "Put it last"),
        (["--no-arena", "-s", "1GB"], "--no-arena"),
        (["--custom-ops", "double.onnx"], "custom operators"),
        (["--shape", "z=1x4"], "no input named 'z'"),
        (["--shape", "x=2x4"], "expected shape 1x4"),
        (["--batch", "3"], "cannot take a batch"),
        (["--session-config", "dubble:a=1"], "Did you mean 'double'"),
        (["--samples", "3", "--input", "double.onnx"], "--samples"),
        (["--rate", "dubble:5"], "Did you mean 'double'"),
        (["--seed", "double:5"], "whole run"),
        (["--require", "p99<5"], "needs a unit"),
        (["--require", "p98<5ms"], "no metric"),
        (["--require", "p99>5ms"], "Did you mean 'p99<5ms'"),
        (["--require", "throughput<=5/s"], "Did you mean 'throughput>=5/s'"),
        (["--ref-atol", "1"], "it has none"),
        (["--tolerance", "1"], "it has none"),
        (["--allow", "leaks"], "expected mismatch or"),
        (["--pin", "4000"], "cannot pin"),
        (["--isolate", "--schedule", "interleave"], "--isolate"),
        (["--isolate", "-s", "1GB"], "--shmsize"),
        (["-p", "0", "--atol", "1"], "--compare 0"),
        (["--arrivals", "poisson"], "--rate"),
        (["--workers", "2", "--sessions", "shared", "--reload-every", "5"], "--sessions own"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_bad_flag_or_combination_is_refused_by_name(cli, tmp_path, arguments, cause):
    cli(doubler(tmp_path), *arguments).refused(cause)


def test_an_unregistered_operator_points_to_custom_ops(cli, fault):
    cli(fault("clean")[0]).refused("--custom-ops")


def test_an_earlier_run_is_never_overwritten(cli, tmp_path):
    first = cli(doubler(tmp_path), "-c", 1).passed()
    before = first.report
    cli(doubler(tmp_path), "-c", 2, "--out", first.folder, out=False).refused("never overwritten")
    assert first.report == before
    for _ in range(2):
        cli(doubler(tmp_path), "-c", 1, out=False)
    assert len(list(tmp_path.glob("modelstress-runs/*/report.json"))) == 2
    cli(doubler(tmp_path), "--out", "double.onnx/run", out=False).refused("double.onnx/run")


def test_modules_in_the_users_folder_are_not_imported_by_the_engine(cli, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("raise SystemExit(9)")
    cli(doubler(tmp_path), "-c", 1).passed()


def test_a_folder_is_searched_at_any_depth_but_not_its_run_folders(cli, tmp_path):
    for folder in ("a", "b/onnx", ".cache", "old-run"):
        (tmp_path / "zoo" / folder).mkdir(parents=True)
        doubler(tmp_path / "zoo" / folder, "model")
    (tmp_path / "zoo/old-run/intervals.jsonl").touch()
    (tmp_path / "zoo/a/loop").symlink_to(tmp_path / "zoo")
    assert [m["name"] for m in cli("zoo", "-c", 1).passed().report["models"]] == [
        "model",
        "model-2",
    ]
