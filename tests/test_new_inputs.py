"""Inputs keep changing, every output is still checked, and the counts stay exact."""

import numpy as np
import pytest
from builders import doubler, write_model
from hypothesis import given
from hypothesis import strategies as st

from stress.workload.sequence import shuffles


def saved(result, kind):
    """The first bundle of this kind: its inputs, and the folder."""
    folder = min((result.folder / "failures").glob(f"*-{kind}*"))
    return dict(np.load(folder / "inputs.npz")), folder


@pytest.mark.parametrize(
    ("count", "extra"),
    [
        (1, []),
        (7, ["--workers", 3]),
        (1003, []),
        (1003, ["--workers", 3]),
        (1003, ["--reload-every", 400]),
    ],
)
def test_every_call_is_checked_and_a_fifth_are_on_new_inputs(cli, fault, count, extra):
    model = cli(*fault("clean", work_us=100), "-c", count, *extra).passed().model
    assert model["inferences"] == model["checked"] == count
    assert count // 5 - 3 <= model["distinct_inputs"] <= count // 5 + model["samples"]["count"]


def test_a_timed_run_leaves_nothing_unchecked_and_says_how_many_inputs(cli, fault):
    result = cli(*fault("clean"), "-d", "0.3s").passed()
    assert result.model["inferences"] == result.model["checked"]
    assert f"{result.model['distinct_inputs']:,} different inputs" in result.out


def test_files_and_no_new_inputs_run_only_their_samples(cli, tmp_path):
    model = doubler(tmp_path)
    new, old = cli(model, "-c", 500).passed(), cli(model, "-c", 500, "--no-new-inputs").passed()
    assert old.model["distinct_inputs"] == 5
    assert old.model["samples"]["sha256"] == new.model["samples"]["sha256"]
    (tmp_path / "x.json").write_text("[[1, 2, 3, 4]]")
    assert cli(model, "-c", 500, "--input", "x.json", "--no-twin").model["distinct_inputs"] == 1


def test_an_input_that_comes_again_is_counted_once(cli, tmp_path):
    model = write_model(tmp_path / "m.onnx", "(bool[3] x) => (bool[3] y) { y = Not(x) }")
    assert cli(model, "-c", 5000).passed().model["distinct_inputs"] == 8


@pytest.mark.parametrize("settings", [{}, {"dynamic": True}, {"width": 200_001, "work_us": 0}])
def test_a_fault_in_few_inputs_is_missed_by_anchors_and_found_by_new_ones(cli, fault, settings):
    flaky = [*fault("rare_flaky", size=700, **settings), "-c", 1500]
    cli(*flaky, "--no-new-inputs", "-c", 200).passed()
    result = cli(*flaky)
    result.failed("mismatch")
    assert saved(result, "mismatch")[0]["x"][0, 0] > 0.7


def test_a_new_inputs_wrong_baseline_is_corrected_when_it_runs_alone(cli, fault):
    result = cli(*fault("rare_alternating", size=700), "-c", 3000, "--workers", 2, "--no-audit")
    finding = result.failed("mismatch", "concurrency")
    bundle = result.folder / finding["failure"]["bundle"]
    expected, inputs = (np.load(bundle / f"{name}.npz") for name in ("expected", "inputs"))
    assert np.array_equal(expected["y"], inputs["x"])


def test_either_call_of_a_new_input_may_be_wrong_and_counts_once(cli, faults):
    result = cli(*faults([("flip", {"at": at}) for at in (40, 100, 139, 180, 333, 412)]), "-c", 400)
    assert {(m["mismatches"], m["checked"]) for m in result.report["models"]} == {(1, 400)}
    for finding in result.each_failed("mismatch"):
        folder = result.folder / finding["failure"]["bundle"]
        assert np.array_equal(
            np.load(folder / "expected.npz")["y"], np.load(folder / "inputs.npz")["x"]
        )


@pytest.mark.parametrize("kind", ["rare_error", "rare_nan"])
def test_an_input_that_the_cpu_rejects_too_is_saved_and_only_warned_of(cli, fault, kind):
    result = cli(*fault(kind, size=700), "-c", 5000).passed()
    assert result.model["invalid_inputs"] > 5
    assert [finding["severity"] for finding in result.report["findings"]] == ["warn"]
    assert saved(result, "invalid")[0]["x"][0, 0] > 0.7


def test_judging_an_invalid_input_adds_nothing_to_the_models_memory(cli, tmp_path):
    """The weights take 64 MB, and only new inputs reach 251."""
    text = """(uint8[1,64] x) => (float[1,262144] y, float[1,64] root) {
        f = Cast<to=1>(x) y = MatMul(f, w) d = Sub(top, f) root = Sqrt(d) }"""
    numbers = {"top": np.float32(250), "w": np.ones((64, 1 << 18), np.float32)}
    model = [write_model(tmp_path / "m.onnx", text, **numbers), "-c", 60, "--no-audit"]
    default, without = (cli(*model, *flags).passed().model for flags in ([], ["--no-new-inputs"]))
    assert default["invalid_inputs"]
    assert default["running_memory_bytes"] - without["running_memory_bytes"] < 48 << 20


def test_nor_does_it_hold_up_a_model_on_the_same_thread(cli, fault, tmp_path):
    """The plain session takes 3 s to load."""
    slow = fault("later_slow", size=700)
    flags = ["--schedule", "interleave", "--rate", 100, "-c", 200, "--require", "max<2.5s"]
    result = cli(
        slow[0], doubler(tmp_path), *slow[1:], *flags, "--no-audit", "--allow", "threshold"
    )
    assert result.model["invalid_inputs"]
    assert all(each["met"] for each in result.passed().report["requirements"])


def test_a_failure_without_value_checks_replays(cli, fault):
    model = fault("overrun", at=40, size=8)
    result = cli(*model, "-c", 100, "-p", 0)
    bundle = result.folder / result.failed("mismatch")["failure"]["bundle"]
    cli("replay", bundle, *model[1:]).failed("mismatch")


def test_a_crash_on_a_new_input_fails_and_its_input_is_built_again(cli, fault):
    crashing = fault("rare_crash", size=850)
    result = cli(*crashing, "-c", 100_000)
    result.failed("crash")
    inputs, folder = saved(result, "crash")
    assert inputs["x"][0, 0] > 0.85
    cli("replay", folder, *crashing[1:]).failed("crash")


def test_new_inputs_use_all_of_eight_bits(cli, tmp_path):
    text = """(uint8[64] x) => (float[64] y) { f = Cast<to=1>(x) d = Sub(top, f) y = Sqrt(d) }"""
    model = write_model(tmp_path / "m.onnx", text, top=np.asarray(250, np.float32))
    assert cli(model, "-c", 200, "--no-new-inputs").passed().model["invalid_inputs"] == 0
    assert saved(cli(model, "-c", 200).passed(), "invalid")[0]["x"].max() > 250


def test_outputs_whose_shape_follows_the_data_pass(cli, tmp_path):
    text = "(float[4] x) => (int64[1,n] y) { high = Greater(x, top) y = NonZero(high) }"
    model = write_model(tmp_path / "m.onnx", text, top=np.asarray(0.8, np.float32))
    result = cli(model, "-c", 5000).passed()
    assert (result.model["checked"], result.model["errors"]) == (5000, 0)


def test_compare_0_looks_for_nan(cli, fault):
    cli(*fault("clean"), "-c", 1000, "--compare", 0).passed()
    cli(*fault("nan"), "-c", 1000, "--compare", 0).failed("nonfinite")


@pytest.mark.parametrize("sizes", ["3,900", "1..900"])
def test_several_shapes_get_a_latency_each(cli, tmp_path, sizes):
    result = cli(doubler(tmp_path, shape="[1,n]"), "-c", 2000, "--dim", f"n={sizes}").passed()
    shapes = result.model["shapes"]
    assert len(shapes) == 2 if "," in sizes else len(shapes) > 2
    assert sum(shape["inferences"] for shape in shapes) == result.model["checked"] == 2000
    assert all(shape["label"] in result.out for shape in shapes)


@pytest.mark.parametrize("sizes", ["9..3", "1..", "-1..4"])
def test_a_bad_range_is_refused(cli, tmp_path, sizes):
    cli(doubler(tmp_path, shape="[1,n]"), f"--dim=n={sizes}").refused("--dim")


@given(st.integers(2, 9), st.integers(1, 200), st.integers(0, 2**32))
def test_no_anchor_follows_itself_and_all_are_run_equally(size, least, seed):
    after = seed % size
    order = shuffles(size, least, after, np.random.default_rng(seed))
    assert len(order) >= least
    assert np.diff([after, *order]).all()
    assert len(set(np.bincount(order, minlength=size))) == 1
