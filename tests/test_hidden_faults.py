"""Faults that give each input the same wrong answer twice, and leave the first answers right."""

import modelstress
import numpy as np
import pytest
from builders import write_planted_model
from decoders import plant, sample_decoder, stream, with_meaning


@pytest.fixture
def run(tmp_path, library):
    def report(*models, **options):
        out = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        return modelstress.run(*models, custom_ops=library, intra_threads=1, out=out, **options)

    return report


def causes(report):
    return [(f.kind, f.cause) for f in report.findings if f.severity == "fail"]


def test_a_cache_that_goes_wrong_for_new_inputs_is_found_by_a_fresh_process(cli, faults, library):
    cases = [
        ("by_address", {"at": 100}),
        ("by_address", {"at": 1400, "width": 5000}),
        ("weak_key", {}),
        ("inputs_full", {"size": 40, "at": 0}),
        ("inputs_full", {"size": 250, "at": 0, "dynamic": True}),
        ("thread_full", {"size": 200}),
        ("process_full", {"size": 200}),
    ]
    result = cli(*faults(cases), "-c", 1500)
    findings = result.each_failed("mismatch", "session-state")
    assert findings[0]["failure"]["phase"] == "recheck"
    bundle = result.folder / findings[0]["failure"]["bundle"]
    assert (
        np.load(bundle / "expected.npz")["y"].tolist()
        == np.load(bundle / "inputs.npz")["x"].tolist()
    )
    cli("replay", bundle, "--custom-ops", library, "-c", 20).not_judged("the many inputs")


def test_a_cache_that_has_room_is_no_fault(cli, fault):
    result = cli(*fault("inputs_full", size=100_000, at=0), "-c", 1500, "--workers", 2).passed()
    assert (result.model["rechecked"] > 1, "no recheck" in result.out) == (True, False)
    assert "no recheck of model" in cli(*fault("clean"), "-c", 30, "--no-audit").passed().out


def test_a_recheck_that_falls_short_says_so_and_why(cli, faults):
    cases = [("later_refusal", {}), ("clean", {}), ("later_kill", {"at": 4}), ("clean", {})]
    result = cli(*faults(cases)[:-2], "-c", 1500, "--no-audit").passed()  # one process for all
    refused, whole, killed, unreached = result.report["models"]
    assert [m["rechecked"] for m in (refused, killed, unreached)] == [0, 3, 0]
    assert (whole["rechecked"] > 3, whole["recheck_shortfall"]) == (True, "")
    assert "device busy" in refused["recheck_shortfall"]
    assert f"{killed['name']} was rechecked only in part: " in result.out
    assert "ended with SIGKILL" in unreached["recheck_shortfall"]
    assert result.report["reason"].endswith(
        f"; no recheck of {refused['name']}, {unreached['name']}; "
        f"only a partial recheck of {killed['name']}"
    )


@pytest.mark.parametrize(("call", "status"), [(1, 1), (9, 0)])
def test_a_runtime_that_ends_the_fresh_process_fails(cli, fault, call, status):
    result = cli(*fault("later_exit", at=call, size=status), "-c", 1500, "--no-audit")
    assert f"a fresh process ended with status {status}" in result.failed("error")["message"]


def test_the_answers_that_wait_for_it_are_no_part_of_the_models_memory(cli, fault):
    """Each has 1 MB of tensors."""
    large = [*fault("inputs_full", size=100_000, at=0, width=1 << 17), "-c", 1000, "--no-audit"]
    default, without = (cli(*large, *flags).passed().model for flags in ([], ["--no-new-inputs"]))
    held = default["peak_memory_bytes"] - without["peak_memory_bytes"]
    assert default["rechecked"] > 1
    assert held < 60 << 20


def test_a_tolerance_that_accepts_zeros_does_not_pass_the_recheck(cli, fault):
    full = fault("inputs_full", size=100, at=0)
    cli(*full, "-c", 1500, "--atol", 2, "--no-audit").not_judged("accept zeros")


def test_a_cache_that_a_reload_empties_is_not_blamed_on_the_hardware(cli, fault):
    reloading = ["--reload-every", 1000, "-c", 6000, "--no-audit"]
    finding = cli(*fault("inputs_full", size=50, at=0), *reloading).failed("mismatch")
    assert finding["cause"] != "transient"


def test_each_workers_session_is_rechecked(cli, fault):
    """The first session only chooses samples."""
    own = ["--workers", 2, "--sessions", "own", "--no-audit"]
    cli(*fault("inputs_full", size=20, at=3), "-c", 3000, *own).failed("mismatch", "session-state")


def test_so_is_a_cache_of_shapes_and_one_in_a_decoder(run, tmp_path):
    shapes = write_planted_model(tmp_path / "shapes.onnx", "shapes_full", size=30)
    decoder = sample_decoder(tmp_path)
    plant(decoder / "model.onnx", "present.0.key", "long_full", at=64 * 40, size=8)
    models = {"path": shapes, "dim": "rows=1..200"}, {"path": decoder, "new_tokens": 12}
    report = run(*models, count=1500, audit=False)
    assert causes(report) == [("mismatch", "session-state")] * 2


def test_an_input_that_only_this_process_rejects_is_not_invalid(cli, fault):
    result = cli(*fault("exhausted", at=22, size=850), "-c", 20_000, "--no-audit", "-p", 0)
    assert "cannot allocate" in result.failed("error")["message"]


def test_every_listed_shape_is_audited(run, tmp_path):
    model = write_planted_model(tmp_path / "m.onnx", "wrong_at_length", size=32 * 7, layers=60)
    assert causes(run(model, dim="rows=1,2,3,7", samples=60, count=1)) == [("incorrect", "kernel")]


def test_a_late_file_is_audited_too(run, tmp_path):
    model = write_planted_model(tmp_path / "m.onnx", "wrong_between", 0, at=800, size=1000)
    files = [np.full((1, 32), 0.9 if number == 7 else number / 20) for number in range(9)]
    assert causes(run(model, input=files, duration=500, fail_fast=True)) == [
        ("incorrect", "kernel")
    ]


def test_a_longer_audit_takes_more_inputs_and_the_midst_of_episodes(tmp_path, library):
    rare = write_planted_model(tmp_path / "rare.onnx", "wrong_input_in", size=40)
    summing = stream(tmp_path / "s.onnx", update="Identity(sum)")
    midway = with_meaning(plant(summing, "stateN", "wrong_between", at=3000, size=3700))
    fixed = (
        {"path": rare, "dim": "rows=2", "range": "x=0:1"},
        {"path": midway, "range": "chunk=0:0.6"},
    )
    report = modelstress.audit(*fixed, custom_ops=library, duration=300, out=tmp_path / "audit")
    assert [(f.model, f.kind) for f in report.findings] == [
        ("rare", "incorrect"),
        ("s", "incorrect"),
    ]
