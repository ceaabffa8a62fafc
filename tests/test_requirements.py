"""Requirements and rates, live and at the end; --allow and --strict."""

import pytest
from builders import doubler, write_model
from simulation import final_report, histogram, interval, simulated_run

from stress.planning.values import requirement
from stress.report.summary import progress_line
from stress.report.words import verdict_so_far
from stress.schema.plan import ModelPlan

MS = 1000_000


def after_ten_seconds(rule, times, **plan):
    ((required,),) = requirement(rule).values()
    state = simulated_run([ModelPlan("m", "m.onnx", requirements=(required,))], **plan)
    state.apply(interval(0, 10, times), 10)
    return state.snapshot(10)


MIXED = {1 * MS: 500, 19 * MS: 500}  # 100 a second, and 1,000 if all were as fast as the fastest


@pytest.mark.parametrize(
    ("rule", "plan", "state"),
    [
        ("p99<50ms", {}, "met so far"),
        ("p99<5ms", {}, "NOT MET so far"),
        ("p99<5ms", {"count": 100_000}, "NOT MET so far"),
        ("p99<5ms", {"count": 10_000}, "NOT MET"),
        ("p99<5ms", {"duration_s": 30}, "NOT MET"),
        ("p50<0.5ms", {}, "NOT MET"),
        ("max<5ms", {}, "NOT MET"),
        ("mean<5ms", {"count": 5000}, "NOT MET so far"),
        ("mean<5ms", {"count": 1500}, "NOT MET"),
        ("throughput>500/s", {"duration_s": 100}, "NOT MET so far"),
        ("throughput>500/s", {"duration_s": 12}, "NOT MET"),
        ("throughput>2000/s", {}, "NOT MET"),
    ],
)
def test_a_live_requirement_fails_only_when_it_cannot_recover(rule, plan, state):
    snapshot = after_ten_seconds(rule, MIXED, **plan)
    word = {"met so far": "PASSING", "NOT MET so far": "AT RISK", "NOT MET": "FAIL"}[state]
    assert (snapshot.report.requirements[0].state, verdict_so_far(snapshot)) == (state, word)
    assert f"m {rule} {state} (" in progress_line(snapshot)


@pytest.mark.parametrize(
    ("late", "seconds", "live", "final"),
    [
        (0, 100, [], []),
        (40, 100, ["warn"], ["warn"]),
        (60, 100, ["warn"], ["fail"]),
        (60, 11, ["fail"], ["fail"]),
    ],
)
def test_a_rate_is_judged_on_every_request(late, seconds, live, final):
    state = simulated_run([ModelPlan("m", "m.onnx", rate=100)], duration_s=seconds)
    state.apply(interval(0, 10, MS, queued=histogram({MS: 1000}), late=late), 10)
    assert [f.severity for f in state.snapshot(10).report.findings] == live
    assert [f.severity for f in final_report(state, 10).findings] == final


def test_requirements_show_what_was_observed(cli, tmp_path):
    models = [doubler(tmp_path, "a"), doubler(tmp_path, "b"), "-c", 100]
    generous = ["--require", "p99<1h", "--require", "throughput>0/s", "--require", "memory<100GB"]
    assert [r["met"] for r in cli(*models, *generous).passed().report["requirements"]] == [True] * 6
    result = cli(*models, *generous, "--require", "b:p99.9<1ns", "--require", "a:memory<1MB")
    assert sorted((f["kind"], f["model"]) for f in result.failing) == [
        ("threshold", "a"),
        ("threshold", "b"),
    ]


def test_a_percentile_of_too_few_calls_is_not_judged(cli, tmp_path):
    cli(doubler(tmp_path), "-c", 99, "--require", "p99<1h").not_judged("99 of 100", "--count 100")


def test_fail_fast_ends_a_rate_that_no_call_can_hold(cli, fault):
    result = cli(
        *fault("clean", work_us=5000), "-d", "forever", "--rate", 1000, "--fail-fast", "--no-audit"
    )
    assert "was not held" in result.failed("threshold")["message"]


def test_an_allowed_finding_warns_for_that_model_only_and_the_verdict_says_so(cli, fault):
    run = [fault("flip", "other")[0], *fault("flip"), "-c", 1000, "--allow", "model:mismatch"]
    assert cli(*run).failed("mismatch")["model"] == "other"
    result = cli(*run, "--allow", "other:leak,mismatch", "--fail-fast", "--strict").passed()
    assert "allowed by --allow: mismatch in" in result.out.splitlines()[-1]
    assert [model["checked"] for model in result.report["models"]] == [1000, 1000]


def test_an_allowed_crash_does_not_pass_the_models_that_it_took_along(cli, fault):
    run = [fault("clean", "other")[0], *fault("crash", at=60), "--rate", 100, "-c", 200]
    cli(*run, "--allow", "crash,threshold").not_judged("other", "--isolate")


def test_strict_fails_on_a_warning(cli, tmp_path):
    model = write_model(tmp_path / "m.onnx", "(float[8] x) => (float[8] y) { y = Sub(x, x) }")
    cli(model, "-c", 5, "--strict").failed("weak-check")
    cli(doubler(tmp_path), "-c", 5, "--strict").passed()


@pytest.mark.parametrize(
    ("rule", "unserved", "plan", "met"),
    [
        ("p99<20ms", {"dropped": 30}, {}, False),
        ("p99<20ms", {"dropped": 5}, {}, True),
        ("p90<20ms", {"dropped": 30}, {}, True),
        ("max<20ms", {"dropped": 1}, {}, False),
        ("p99<20ms", {"backlog": 30}, {}, False),
        ("p99<1s", {"backlog": 30}, {}, True),
        ("p99<20ms", {"backlog": 30}, {"count": 1000}, True),
    ],
)
def test_a_request_that_got_no_answer_counts_as_too_slow(rule, unserved, plan, met):
    ((required,),) = requirement(rule).values()
    state = simulated_run([ModelPlan("m", "m.onnx", rate=100, requirements=(required,))], **plan)
    state.apply(interval(0, 10, MS, "done", queued=histogram({MS: 1000}), **unserved), 10)
    assert [result.met for result in final_report(state, 10).requirements] == [met]
