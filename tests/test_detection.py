"""Each planted fault is found and explained, and its healthy twin passes."""

import re

import numpy as np
import pytest
from builders import write_model
from conftest import CPUS, needs_runtime, two_cpus


@pytest.fixture
def lone_input(tmp_path):
    np.save(tmp_path / "x.npy", np.linspace(0.1, 0.9, 64, dtype=np.float32)[None])
    return ["--input", "x.npy"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_healthy_model_has_no_findings(cli, fault, dynamic):
    result = cli(*fault("clean", dynamic=dynamic), "-c", 1000).passed()
    assert result.report["findings"] == []
    assert result.model["session"]["preallocated"] != dynamic


@pytest.mark.parametrize("width", [64, 300_001])
@pytest.mark.oldest
def test_one_flipped_bit_is_one_transient_mismatch(cli, fault, width):
    result = cli(*fault("flip", at=90, width=width), "-c", 200)
    failure = result.failed("mismatch", "transient")["failure"]
    (element,) = failure["differences"][0]["elements"]
    assert (element["index"], element["differing_bits"]) == ([0, width - 1], "0x00000001")
    assert (result.model["mismatches"], result.model["checked"]) == (1, 200)
    assert f"inference {failure['inference']}, output 'y': at [0, {width - 1}]" in result.out
    assert f"expected {element['expected']}, got {element['actual']}" in result.out


def test_a_fault_is_found_in_the_baseline_and_the_warm_up_too(cli, faults):
    cases = [(kind, {"at": at}) for kind in ("flip", "stale_inner") for at in (2, 6, 16, 17, 25)]
    assert [f["count"] for f in cli(*faults(cases), "-c", 30).each_failed("mismatch")] == [1] * 10


@pytest.mark.parametrize("kind", ["low", "nan"])
def test_a_tolerance_does_not_hide_a_gross_fault(cli, fault, kind):
    result = cli(*fault(kind), "-c", 1000, "--atol", 0.01, "--rtol", 0.01)
    result.failed("mismatch")
    assert len(result.failing) == 1


@pytest.mark.parametrize("from_file", [False, True])
def test_an_unwritten_result_is_stale(cli, faults, lone_input, from_file):
    cases = [(kind, {"dynamic": d}) for d in (False, True) for kind in ("stale", "stale_inner")]
    found = cli(*faults(cases), "-c", 1000, *lone_input * from_file).each_failed("mismatch")
    assert [finding["cause"] for finding in found[:2]] == ["stale"] * 2


@pytest.mark.parametrize("extra", [["--constant", "x=0.5"], ["--range", "x=1:1.01", "--atol", 0.1]])
@pytest.mark.oldest
def test_poison_finds_a_large_stale_output_when_samples_agree(cli, faults, extra):
    cases = [("stale", {"at": 60, "width": 50_000, "dynamic": d}) for d in (False, True)]
    cli(*faults(cases), "-c", 100, *extra).each_failed("mismatch")


def test_a_declined_twin_still_leaves_the_poison(cli, fault, lone_input):
    result = cli(*fault("stale"), "-c", 1000, *lone_input, "--no-twin")
    result.failed("mismatch", "stale")
    assert result.model["samples"]["count"] == 1


def test_a_wrong_first_call_does_not_become_the_baseline(cli, fault):
    result = cli(*fault("first"), "-c", 100)
    result.failed("mismatch", "first-run")
    assert result.model["mismatches"] == 1
    reloaded = cli(*fault("first"), "-c", 100, "--reload-every", 25)
    assert reloaded.failed("mismatch", "first-run")["count"] == 5


@pytest.mark.parametrize("extra", [[], ["--reload-every", 900]])
def test_a_session_that_stays_wrong_is_session_state(cli, fault, extra):
    cli(*fault("sticky"), "-c", 1000, *extra).failed("mismatch", "session-state")


def test_nondeterminism_fails_and_the_suggested_tolerance_passes(cli, fault):
    jitter = [*fault("jitter"), "-c", 1000, "--range", "x=0.5:0.9"]
    advice = cli(*jitter).failed("mismatch", "nondeterministic")["next_step"]
    assert "--atol 6e-08" in advice
    cli(*jitter, *re.search(r"--atol \S+", advice)[0].split()).passed()
    cli(*jitter, "--rtol", 1e-5, "--atol", 1e-30).passed()
    cli(*jitter, "--cpu-reference", "--ref-atol", 0.1).failed("mismatch")


@two_cpus
def test_a_race_passes_alone_and_is_concurrency_in_company(cli, fault):
    race = fault("race", work_us=200)
    cli(*race, "-c", 300).passed()
    cli(*race, "-c", 600, "--workers", 2).failed("mismatch", "concurrency")
    together = cli(race[0], *race, "-c", 300)
    assert {(f["model"], f["cause"]) for f in together.failing} == {
        ("model", "concurrency"),
        ("model-2", "concurrency"),
    }
    cli(race[0], *race, "-c", 300, "--schedule", "ordered").passed()


@two_cpus
@pytest.mark.parametrize("count", [1, 500])
def test_a_faulty_core_is_found_by_a_lone_model(cli, faults, count):
    cpus = CPUS[0], CPUS[-1]
    result = cli(*faults([("core", {"size": cpu}) for cpu in cpus]), "-c", count)
    for cpu, finding in zip(cpus, result.each_failed("mismatch", "core"), strict=True):
        assert str(cpu) in finding["evidence"]


@two_cpus
def test_pinned_workers_stay_off_other_cores(cli, fault):
    cli(*fault("core", size=CPUS[1]), "-c", 500, "--pin", CPUS[0]).passed()


def test_an_error_is_counted_and_the_run_goes_on(cli, fault):
    result = cli(*fault("error"), "-c", 1000)
    assert "device [bold]lost <b>&" in result.failed("error")["message"]
    assert "device [bold]lost <b>&" in result.out
    assert [result.model[key] for key in ("inferences", "checked", "errors")] == [1000, 999, 1]


@pytest.mark.parametrize("at", [1, 8])
def test_an_error_before_the_load_is_a_failure_not_a_usage_error(cli, fault, at):
    result = cli(*fault("error", at=at), "-c", 10)
    assert (result.failed("error")["count"], result.model["inferences"]) == (1, 10)


@needs_runtime(1, 24)
def test_an_error_that_is_not_utf8_keeps_the_runtimes_words(cli, fault):
    assert "Ger\\xe4t fort" in cli(*fault("latin1_error"), "-c", 1000).failed("error")["message"]


def test_a_model_that_keeps_failing_is_given_up_quietly(cli, fault):
    result = cli(*fault("broken"), "-d", "forever")
    assert 1000 <= result.failed("error")["count"] < 1300  # also those before the row began
    assert result.model["state"] == "gave up"
    assert len(result.out) < 3000
    assert "\x1b" not in result.out


@pytest.mark.parametrize("extra", [[], ["--isolate"]])
def test_fail_fast_stops_every_model(cli, fault, extra):
    result = cli(fault("clean", "other")[0], *fault("flip"), "-d", "forever", "--fail-fast", *extra)
    assert result.failed("mismatch")["model"] == "model"


def test_where_noise_cannot_be_fixed_only_outputs_that_vary_are_excused(cli, tmp_path):
    text = "(float[8] x) => (float[8] noisy, float[8] plain, float[8] muted) {"
    text += (
        "n = RandomNormalLike(x) noisy = Add(x, n) plain = Neg(x) z = Sub(n, n) muted = Add(x, z) }"
    )
    result = cli(write_model(tmp_path / "m.onnx", text, opset=9), "-c", 50).passed()
    assert (result.model["session"]["excused"], result.model["checked"]) == (["noisy"], 50)
    assert "m:noisy" in result.out.splitlines()[-1]


def test_an_excused_output_must_still_be_finite(cli, tmp_path):
    text = "(float[1] x) => (float[1] y) { n = RandomUniformLike<low=-0.002>(x) y = Sqrt(n) }"
    result = cli(write_model(tmp_path / "m.onnx", text, opset=9), "-c", 20_000, "--no-new-inputs")
    result.failed("nonfinite")
    assert result.model["checked"] == 0


@pytest.mark.parametrize(
    ("body", "weakness"),
    [
        ("y = Sub(x, x)", "same for every sample"),
        ("m = ReduceMean(x) z = Sub(x, m) y = Sqrt(z)", "NaN"),
    ],
)
def test_a_baseline_that_proves_little_is_a_warning(cli, tmp_path, body, weakness):
    model = write_model(tmp_path / "m.onnx", f"(float[8] x) => (float[8] y) {{ {body} }}")
    (finding,) = cli(model, "-c", 5).passed().report["findings"]
    assert finding["kind"] == "weak-check"
    assert weakness in finding["message"]


def test_a_repeated_file_sample_does_not_hide_a_stale_buffer(cli, faults, tmp_path):
    (tmp_path / "in").mkdir()
    for name, value in (("0", 1), ("1", 1), ("2", 2)):
        np.save(tmp_path / "in" / name, np.full((1, 64), value, np.float32))
    models = faults([("stale_inner", {"at": at}) for at in (100, 101, 102)])
    cli(*models, "-c", 200, "--input", "in").each_failed("mismatch", "stale")


def test_a_reference_that_cannot_be_checked_is_refused(cli, tmp_path):
    text = "(float[2] x) => (float[2] y) { n = RandomNormalLike(x) y = Add(x, n) }"
    (tmp_path / "x.json").write_text("[1, 2]")
    cli(
        write_model(tmp_path / "m.onnx", text), "--input", "x.json", "--reference", "x.json"
    ).refused("random")
