import math
import random

import pytest
from builders import doubler

from stress.schema.plan import ModelPlan, Plan
from stress.schema.report import Usage
from stress.schema.units import MB
from stress.verdict.trends import Pace, growth, slowdown

PLAN = Plan((ModelPlan("m", "m.onnx"),))


def test_a_small_leak_is_found_with_its_rate_and_its_model(cli, fault):
    others = [fault("plateau", "levels", size=100 * MB, work_us=200)[0]]
    result = cli(*others, *fault("leak", size=64), "-d", "7s", "--isolate")
    finding = result.failed("leak")
    assert finding["model"] == "model"
    assert 50 < finding["figures"]["bytes_per_inference"] < 130  # with the allocator's own share
    assert result.model["trends_judged"] == ["leak", "slowdown"]


def test_a_leak_per_reload_is_found_and_plain_reloading_is_none(cli, fault):
    others = [fault("clean", "other")[0]]
    result = cli(
        *others, *fault("reload_leak", size=MB), "-d", "6s", "--reload-every", 1500, "--isolate"
    )
    finding = result.failed("leak")
    assert finding["model"] == "model"
    assert finding["figures"]["bytes_per_reload"] == pytest.approx(MB, rel=0.5)


def test_a_shared_process_leak_blames_no_single_model(cli, fault):
    finding = cli(fault("clean", "other")[0], *fault("file_leak"), "-d", "6s").failed("leak")
    assert (finding["model"], "open files" in finding["message"]) == (None, True)


def test_a_slowdown_fails_or_warns_by_its_limits(cli, fault):
    slowing = [*fault("slowdown", size=2000), "-d", "2.5s"]
    cli(*slowing).failed("slowdown")
    findings = cli(*slowing, "--slowdown-fail", 100).passed().report["findings"]
    assert [(f["kind"], f["severity"]) for f in findings] == [("slowdown", "warn")]


def test_a_short_run_says_that_it_cannot_judge(cli, fault):
    assert "too few calls, to judge leaks" in cli(*fault("leak", size=4096), "-c", 500).passed().out


def test_requirements_show_what_was_observed(cli, tmp_path):
    models = [doubler(tmp_path, "a"), doubler(tmp_path, "b"), "-c", 100]
    generous = ["--require", "p99<1h", "--require", "throughput>0/s", "--require", "memory<100GB"]
    assert cli(*models, *generous).passed().out.count(" met") == 6
    result = cli(*models, *generous, "--require", "b:p99.9<1ns", "--require", "a:memory<1MB")
    assert sorted((f["kind"], f["model"]) for f in result.failing) == [
        ("threshold", "a"),
        ("threshold", "b"),
    ]
    assert result.out.count("NOT MET") == 2


@pytest.mark.parametrize(
    ("seconds", "megabytes", "leaks"),
    [
        (20, lambda t: t, True),
        (86400, lambda t: t / 10_000, True),
        (3600, lambda t: 2 * (t // 100), True),
        (3600, lambda t: max(0, t - 2500) / 10, True),
        (600, lambda t: t / 5 + t % 7, True),
        (9, lambda t: 50 * (t // 2), True),
        (28_800, lambda t: 1000 * (t // 6000), True),
        (600, lambda t: 2 ** int(1 + t).bit_length(), True),
        (600, lambda t: 30 * min(4, t // 40), False),
        (600, lambda t: 30 * (t // 50 % 2), False),
        (20, lambda t: 0, False),
        (20, lambda t: 60 * min(t, 3), False),
        (10, lambda t: 60 * min(t, 8.5), False),
        (600, lambda t: 200 * (1 - math.exp(-t / 60)), False),
        (600, lambda t: 100 * (t > 500), False),
        (600, lambda t: t % 50, False),
    ],
)
def test_only_growth_that_goes_on_is_a_leak(seconds, megabytes, leaks):
    noise = random.Random(1)
    times = [seconds * n / 200 for n in range(201)]
    points = [(t, (100 + megabytes(t) + noise.random() / 4) * MB) for t in times]
    assert (growth(points, 2 * MB) is not None) == leaks


@pytest.mark.parametrize(
    ("p50", "mean", "others", "severity"),
    [
        (lambda t: 2 + t, lambda t: 2 + t, 0, "fail"),
        (lambda t: 2 + t / 10, lambda t: 2 + t / 10, 0, "warn"),
        (lambda t: 2 + t, lambda t: 2 + t, 10, "warn"),
        (lambda t: 2, lambda t: 2 + t, 0, None),
        (lambda t: 1 if t < 10 else 9, lambda t: 5, 0, None),
        (lambda t: 9 if 9 < t < 11 else 2, lambda t: 2, 0, None),
    ],
    ids=["drift", "mild", "crowded", "tail-only", "two-shapes", "a-blip"],
)
def test_drift_is_judged_by_the_first_and_last_quarters(p50, mean, others, severity):
    times = [n / 4 for n in range(80)]
    usage = [Usage(t, 1, 100, 1, 1, other_cpu_percent=others * t) for t in times]
    finding = slowdown("m", [Pace(t, p50(t), mean(t)) for t in times], usage, PLAN)
    assert (finding and finding.severity) == severity
