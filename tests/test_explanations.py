"""Faults of order, memory, early calls and random models are found, and rightly explained."""

from itertools import product

import numpy as np
import pytest
from builders import write_fault_model, write_model


def bundle(result):
    return min((result.folder / "failures").iterdir())


@pytest.mark.parametrize("sizes", ["64,128", "9,5000", "8..64"])
def test_a_result_that_follows_the_last_shape_is_history(cli, fault, tmp_path, sizes):
    model = [*fault("after_smaller", width="n"), "-c", 200, "--range", "x=1:2"]
    cli(*model, "--dim", f"n={sizes}", "--save-samples", "kept").failed("mismatch", "history")
    for file in tmp_path.glob("kept/model/outputs/*"):
        assert np.load(file)["y"].all()
    cli(*model, "--dim", "n=64").passed()


def test_the_answer_to_the_call_before_is_history(cli, fault):
    cli(*fault("lag"), "-c", 200).failed("mismatch", "history")


def test_a_write_outside_the_outputs_is_an_overwrite(cli, faults):
    cases = [("write_input", 3), *product(["write_input", "overrun"], [25, 300, 510])]
    result = cli(*faults([(kind, {"at": at, "size": 4}) for kind, at in cases]), "-c", 500)
    for finding in result.each_failed("mismatch", "overwrite"):
        assert np.load(result.folder / finding["failure"]["bundle"] / "inputs.npz")["x"].max() <= 1


@pytest.mark.parametrize("at", [1, 3])
def test_the_first_calls_of_the_process_are_seen(cli, fault, at):
    cli(*fault("process_first", at=at), "-c", 50).failed("mismatch", "first-run")
    assert (
        "not ready"
        in cli(*fault("process_first_error", at=at), "-c", 50).failed("error")["message"]
    )


@pytest.mark.parametrize("at", [3, 20, 35])
def test_wrong_early_calls_are_first_run_and_their_bundle_passes_once_mended(
    cli, fault, tmp_path, at
):
    early = fault("first_calls", at=at)
    result = cli(*early, "-c", 200)
    result.failed("mismatch", "first-run")
    mended = write_fault_model(tmp_path / "mended.onnx", "clean")
    cli("replay", bundle(result), "--model", mended, *early[1:]).passed()


def test_a_changed_rounding_mode_is_the_threads_state(cli, fault):
    finding = cli(*fault("rounding"), "-c", 2000).failed("mismatch", "session-state")
    assert "rounding mode" in finding["next_step"]
    cli(*fault("rounding", at=0), "-c", 2000).passed()


def test_no_tolerance_is_suggested_for_a_corrupt_result(cli, fault):
    result = cli(*fault("garbage"), "-c", 500)
    assert "corrupt" in result.failed("mismatch")["next_step"]
    assert "--atol" not in result.out


def test_an_element_that_is_never_written_is_unset_memory(cli, fault):
    cli(*fault("short_write"), "-c", 100).failed("mismatch", "unset-memory")


@pytest.mark.parametrize(("kind", "at"), [("low", 30), ("low", 900), ("sticky", 500)])
def test_a_random_model_is_checked_by_value(cli, fault, kind, at):
    cli(*fault(kind, at=at, noisy=True), "-c", 1000).failed("mismatch")


@pytest.mark.parametrize(
    "body",
    [
        "n = RandomNormalLike(x) y = Add(x, n)",
        "c = Bernoulli(x) y = Mul(x, c)",
        "n = RandomUniform<shape=[8]>() s = Shape(n) y = Reshape(x, s)",
        "y = Dropout(x, ratio, training)",
    ],
)
def test_a_healthy_random_model_passes_with_every_output_checked(cli, tmp_path, body):
    inputs = "float[8] x" + ", bool training" * ("training" in body)
    text = f"({inputs}) => (float[8] y) {{ {body} }}"
    model = write_model(tmp_path / "m.onnx", text, ratio=np.asarray(0.5, np.float32))
    result = cli(model, "-c", 500).passed()
    assert (result.model["session"]["excused"], result.model["checked"]) == ([], 500)
