"""How many streams, whether one model may replace another, and what a run is doing."""

import json
import shlex
import shutil
import signal

import modelstress
import numpy as np
import pytest
from builders import doubler, weights, write_model
from conftest import ROOT, wait_for, wait_until_measuring
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from simulation import final_report, simulated_run

from stress.schema.answers import Load
from stress.schema.report import Finding
from stress.storage.agreement import while_the_tokens_agree
from stress.tensors.agreement import AgreementMeter
from stress.verdict.capacity import bounds, fewer, is_overloaded, next_streams

QUICK = {"count": 10, "audit": False, "intra_threads": 1, "samples": 40}


def classifier(path, noise=0.0, bias=0.0):
    """Only its middle layer takes the noise."""
    rng = np.random.default_rng(0)
    a, b, c, change = rng.normal(size=(4, 8, 8)).astype(np.float32)
    text = """(float[1,8] x) => (float[1,8] logits)
        { one = MatMul(x, a) two = MatMul(one, b) three = MatMul(two, c) logits = Add(three, d) }"""
    d = np.float32([bias] + [0] * 7)
    return write_model(path, text, a=a, b=b + np.float32(noise) * change, c=c, d=d)


@given(st.integers(1, 10**5), st.integers(2, 10**5))
def test_the_search_ends_between_the_answer_and_one_more(most, streams):
    loads = [Load(1, 1.0, True, {}, {})]
    while streams:
        loads.append(Load(streams, 1.0, streams <= most, {}, {}))
        streams = next_streams(loads)
    assert bounds(loads) == (most, most + 1)
    assert len(loads) < 50


def test_capacity_confirms_its_answer_and_gives_a_command_that_runs(cli, fault):
    model = [*fault("stall", at=10**9, work_us=10_000), "--no-audit"]
    result = cli("capacity", *model, "--rate", 10, "--workers", 1, "-d", 2).passed()
    found = result.report["capacity"]
    held = [load["streams"] for load in found["loads"] if load["held"]]
    assert found["streams"] in held
    assert result.report["plan"]["models"][0].get("workers", 1) == 1
    assert "Latency against load" in (result.folder / "report.html").read_text()
    soak = shlex.split(found["command"])
    assert soak[soak.index("--rate") + 1] == str(10 * found["streams"])
    assert cli(*soak[1:-2], "-c", 4).model["inferences"]


def test_one_stream_too_many_and_a_wrong_answer_both_fail(cli, fault, tmp_path):
    slow = [*fault("stall", at=10**9, work_us=3000), "--require", "max<1ms"]
    result = cli("capacity", *slow, "--rate", 100, "-d", 2)
    assert result.failed("threshold") and result.report["capacity"]["streams"] == 0
    result = cli("capacity", *fault("flip", at=200), "--rate", 2000, "-d", 10)
    assert (result.folder / result.failed("mismatch")["failure"]["bundle"]).is_dir()
    assert not result.report.get("capacity")
    cli("capacity", doubler(tmp_path)).refused("--rate")


def test_a_killed_search_does_not_show_as_the_pass_of_a_try(cli, tmp_path):
    process = cli.start("capacity", doubler(tmp_path), "--rate", 50, "-d", 10, "--no-audit")
    wait_for(lambda: next(process.folder.glob("loads/02-*"), None))
    process.kill()
    process.wait()
    assert cli("show", process.folder, out=False).code == 128 + signal.SIGKILL
    assert (process.folder / "summary.md").exists()


def test_compare_gates_on_agreement_and_names_the_layer(cli, tmp_path):
    first, second = classifier(tmp_path / "a.onnx"), classifier(tmp_path / "b.onnx", noise=0.5)
    inputs = np.random.default_rng(1).normal(size=(30, 1, 8)).astype(np.float32)
    (tmp_path / "in").mkdir()
    for number, sample in enumerate(inputs):
        np.save(tmp_path / f"in/{number}.npy", sample)
    flags = ["--input", "in", "-c", 10, "--require", "cosine>0.5", "--require", "top1>99%"]
    result = cli("compare", first, second, *flags)
    assert "top1>99%" in result.failed("threshold")["message"]
    a, b, c, change = np.random.default_rng(0).normal(size=(4, 8, 8))
    one, other = (inputs[:, 0] @ a @ middle @ c for middle in (b, b + 0.5 * change))
    cosines = (one * other).sum(1) / np.linalg.norm(one, axis=1) / np.linalg.norm(other, axis=1)
    (found,) = result.report["agreement"]
    assert found["cosine"] == pytest.approx(cosines.mean(), abs=1e-5)
    assert found["top1"] == (one.argmax(1) == other.argmax(1)).mean()
    assert result.report["models"][1]["audit"]["layers"][0]["node"] == "two"
    assert "| logits |" in (result.folder / "summary.md").read_text()
    cli("compare", first, second, "--max-slowdown", 5).refused("--max-slowdown", "--require")


def test_inputs_with_few_classes_do_not_count_against_top_5():
    meter = AgreementMeter("logits")
    for classes in (3, 9):
        meter.add(weights(classes), weights(classes))
    assert meter.result().top5 == 1


def test_another_shape_on_one_input_is_the_largest_error():
    meter = AgreementMeter("boxes")
    meter.add(weights(3, 4), weights(3, 4))
    assert meter.result().error == 0
    meter.add(weights(3, 4), weights(2, 4))
    assert meter.result().error > 1e38


@pytest.mark.parametrize(("bias", "verdict"), [(0, "pass"), (1e6, "error")])
def test_one_class_for_all_generated_inputs_proves_no_top_1(tmp_path, bias, verdict):
    models = [classifier(tmp_path / f"{name}.onnx", bias=bias) for name in "ab"]
    report = modelstress.compare(*models, require="top1>98%", out=tmp_path / "run", **QUICK)
    assert (report.verdict, report.agreement[0].top1) == (verdict, 1)


@pytest.mark.parametrize(
    ("output", "first", "second", "required", "verdict"),
    [
        ("float[1,1] y", "ReduceMax(x)", "ReduceL1(x)", "cosine>0.99", "error"),
        ("float[1,1] y", "ReduceMax(x)", "ReduceL1(x)", "error<0.01", "fail"),
        ("float[1,1] y", "ReduceMax(x)", "ReduceMax(x)", "error<0.01", "pass"),
        ("float[1,8] y", "Identity(x)", "Add(x, x)", "cosine>0.99", "error"),
        ("uint8[1,8] label", "Cast<to=2>(x)", "Cast<to=2>(next)", "top1>98%", "fail"),
        ("float[1,8] logits", "Add(x, mask)", "Sub(mask, x)", "cosine>0.99", "fail"),
    ],
)
def test_no_gate_is_met_by_being_blind(tmp_path, output, first, second, required, verdict):
    """The second model has a fixed batch, which the first must follow."""
    constants = {"one": np.float32(1), "mask": np.float32([0] * 7 + [-1e4])}
    models = [
        write_model(
            tmp_path / f"{name}.onnx",
            f"(float[{batch},8] x) => ({output.replace('[1,8', f'[{batch},8')}) "
            f"{{ next = Add(x, one) {output.split()[1]} = {node} }}",
            **constants,
        )
        for name, batch, node in (("a", "n", first), ("b", 2, second))
    ]
    options = {"require": required, "range": {"x": [1, 9]}, "out": tmp_path / "run"}
    assert modelstress.compare(*models, **options, **QUICK).verdict == verdict


@pytest.mark.parametrize(("low", "high", "verdict"), [(300, 500, "fail"), (600, 700, "pass")])
def test_a_comparison_covers_the_midst_of_a_range(tmp_path, low, high, verdict):
    text = """(float[1,n] x) => (float[1,n] y) { n = Size(x) a = Greater(n, low) b = Less(n, high)
        c = And(a, b) minus = Neg(x) y = Where(c, minus, x) }"""
    models = [
        write_model(tmp_path / f"{name}.onnx", text, low=np.array(a), high=np.array(b))
        for name, a, b in (("a", 0, 0), ("b", low, high))
    ]
    options = {"dim": "n=1..512", "require": ["error<0.001", "top5>=100%"], "out": tmp_path / "run"}
    assert modelstress.compare(*models, **options, **QUICK).verdict == verdict


@pytest.mark.parametrize(("labels", "verdict"), [("1,2,3", "error"), ("0,1,2", "pass")])
def test_maps_agree_only_under_the_same_keys(tmp_path, labels, verdict):
    text = """(float[1,3] x) => (seq(map(int64,float)) scores)
        {{ scores = ai.onnx.ml.ZipMap<classlabels_int64s=[{}]>(x) }}"""
    models = [
        write_model(tmp_path / f"{name}.onnx", text.format(keys))
        for name, keys in (("a", "0,1,2"), ("b", labels))
    ]
    report = modelstress.compare(*models, require="error<0.001", out=tmp_path / "run", **QUICK)
    assert (report.verdict, "keys" in report.reason) == (verdict, verdict == "error")


def test_a_key_that_is_a_number_is_not_the_same_key_as_text(tmp_path):
    text = "(float[1,2] x) => (seq(map({},float)) y) {{ y = ai.onnx.ml.ZipMap<{}>(x) }}"
    models = (
        write_model(tmp_path / "a.onnx", text.format("int64", "classlabels_int64s=[1,2]")),
        write_model(tmp_path / "b.onnx", text.format("string", 'classlabels_strings=["1","2"]')),
    )
    report = modelstress.compare(*models, require="error<0.001", out=tmp_path / "run", **QUICK)
    assert (report.verdict, "keys" in report.reason) == ("error", True)


def test_a_long_prompt_does_not_hide_what_a_decoder_writes():
    first = np.random.default_rng(0).normal(size=(1, 100, 9))
    second = np.hstack([first[:, :-3], -first[:, -3:]])
    assert [side.shape[1] for side in while_the_tokens_agree(first, second, 4)] == [2, 2]


def test_models_with_other_inputs_are_refused_with_both_signatures(tmp_path):
    models = classifier(tmp_path / "a.onnx"), doubler(tmp_path)
    with pytest.raises(modelstress.InputError, match=r"x float32 1x8.* x float32 1x4"):
        modelstress.compare(*models, out=tmp_path / "run", **QUICK)


@pytest.mark.parametrize("broken", [np.nan, np.inf, 0.0])
def test_a_dead_output_agrees_with_nothing(broken):
    meter = AgreementMeter("logits")
    for row in weights(20, 10):
        meter.add(row, np.full_like(row, broken))
    found = meter.result()
    assert found.cosine == 0
    assert max(found.top1, found.top5) < 0.5


def test_a_series_of_runs_shows_a_loss_that_is_small_each_night(cli, tmp_path):
    first = cli(doubler(tmp_path), "-c", 2000, "--no-audit").passed()
    for night in range(4):
        report = first.report
        report["models"][0]["peak_memory_bytes"] = int(500e6 * 1.1**night)
        folder = shutil.copytree(first.folder, tmp_path / f"night{night}")
        (folder / "report.json").write_text(json.dumps(report))
    any_speed = ["--max-slowdown", 100]
    assert cli("compare", "night1", "night2", "night2", *any_speed, out=False).code == 0
    result = cli("compare", *(f"night{n}" for n in range(4)), *any_speed, out=False)
    assert result.code == 1
    assert "since the first" in result.out.splitlines()[-1]


def test_show_tells_a_live_run_from_a_killed_one_and_rebuilds_its_reports(cli, tmp_path):
    process = cli.start(doubler(tmp_path), "-d", 60, "--rate", 100, "--no-audit", out=False)
    process.folder = wait_for(lambda: next(tmp_path.glob("modelstress-runs/*"), None))
    wait_until_measuring(process)
    live = cli("show", "-q", out=False)
    assert (live.code, live.out.count("\n"), "still going" in live.out) == (0, 1, True)
    assert not (process.folder / "report.html").exists()
    process.send_signal(signal.SIGKILL)
    process.wait()
    killed = cli("show", "--json", out=False)
    assert killed.code == 128 + signal.SIGKILL
    assert "killed" in json.loads(killed.out)["reason"]
    assert "killed" in (process.folder / "junit.xml").read_text()
    assert (process.folder / "report.html").exists()
    cli(process.folder).refused("modelstress show")


def test_show_opens_a_run_of_the_first_release(cli):
    result = cli("show", ROOT / "tests/stored/0.1.0", out=False)
    assert (result.code, result.out.splitlines()[-1]) == (1, "FAIL: reference in double")


def test_json_is_alone_on_standard_output_and_markdown_keeps_names_as_text(cli, tmp_path):
    result = cli(doubler(tmp_path, "a_<b>_|"), "-c", 5, "--json").passed()
    assert json.loads(result.out) == result.report
    assert result.err.splitlines()[-1].startswith("PASS")
    assert r"| a\_\<b\>\_\| |" in (result.folder / "summary.md").read_text()


@pytest.mark.parametrize(("streams", "setbacks", "tried"), [(50, 0, 48), (20, 5, 1), (1, 0, 0)])
def test_after_a_setback_the_search_tries_a_whole_number_of_streams(streams, setbacks, tried):
    assert repr(fewer(streams, setbacks)) == repr(tried)


def test_a_slowdown_ends_the_search_and_is_not_taken_for_overload():
    def failing(*kinds):
        findings = tuple(Finding(kind, "fail", "m", "") for kind in kinds)
        return replace(final_report(simulated_run("m"), 1), findings=findings)

    assert is_overloaded(failing("threshold"))
    assert not is_overloaded(failing("threshold", "slowdown"))
