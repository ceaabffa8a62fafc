"""Workers, schedules, pacing and reloads."""

import json

import numpy as np
import pytest
from builders import doubler
from msgspec.structs import replace
from simulation import simulated_run

from stress.engine.pacing import FullQueue, TimedQueue
from stress.report.interference import Threads, matrix, show_interference

SECOND = 10**9


@pytest.mark.parametrize(("sessions", "mismatches"), [("shared", 1), ("own", 3)])
def test_workers_split_the_count_and_share_one_baseline(cli, fault, sessions, mismatches):
    model = cli(*fault("flip", at=200), "-c", 1000, "--workers", 3, "--sessions", sessions).model
    assert [worker["inferences"] for worker in model["workers"]] == [334, 333, 333]
    assert (model["checked"], model["mismatches"]) == (1000, mismatches)


def test_ordered_gives_each_model_the_whole_duration_in_turn(cli, tmp_path):
    report = (
        cli(doubler(tmp_path, "a"), doubler(tmp_path, "b"), "-d", "0.5s", "--schedule", "ordered")
        .passed()
        .report
    )
    assert min(model["seconds"] for model in report["models"]) >= 0.5
    assert report["seconds"] >= 1


def test_interleaved_models_advance_in_step(cli, fault, tmp_path):
    run = cli(
        doubler(tmp_path), *fault("clean", work_us=500), "-d", "0.3s", "--schedule", "interleave"
    )
    fast, slow = (model["inferences"] for model in run.passed().report["models"])
    assert abs(fast - slow) <= 1


def test_a_stall_shows_in_the_latency_of_those_that_waited(cli, fault):
    result = cli(*fault("stall", size=500_000, at=300), "--rate", 1000, "-c", 1500)
    assert "waited too long" in result.failed("threshold")["message"]
    model = result.model
    assert model["pacing"]["late"] >= 400
    assert model["latency_ms"]["p99"] > 400 > model["pacing"]["service_ms"]["p99"]
    assert model["seconds"] >= 1.499


@pytest.mark.parametrize("arrivals", ["constant", "poisson"])
def test_overload_drops_requests_and_fails(cli, fault, arrivals):
    pacing = ["--rate", "1e9", "--queue-size", 50, "--arrivals", arrivals]
    result = cli(*fault("clean"), "-d", "0.5s", *pacing)
    assert "was not held" in result.failed("threshold")["message"]
    assert result.model["pacing"]["dropped"] == pytest.approx(5e8, rel=0.02)
    assert result.model["pacing"]["backlog"] <= 50


def test_reloads_are_counted_and_timed(cli, fault):
    reloads = cli(*fault("clean"), "-c", 100, "--reload-every", 10).passed().model["reloads"]
    assert reloads["count"] == 10
    assert min(reloads["load_ms"]["min"], reloads["unload_ms"]["min"]) > 0


def drain(queue, now):
    return list(iter(lambda: queue.take(now), None))


def test_requests_fall_due_on_schedule_however_late_they_are_taken():
    assert drain(TimedQueue(4, 1, None, None), SECOND) == [n * SECOND // 4 for n in range(5)]
    assert drain(TimedQueue(4, 2, None, None), SECOND - 1) == [0, 0, SECOND // 2, SECOND // 2]
    full = TimedQueue(100, 1, 10, None)
    assert (len(drain(full, SECOND - 1)), full.dropped) == (10, 90)


def test_a_request_is_late_after_a_tenth_of_a_second_and_its_place_in_a_burst():
    even = TimedQueue(100, 1, None, None)
    drain(even, SECOND - 1)
    assert even.late == 90
    bursts = TimedQueue(10, 10, None, None, call_ns=SECOND / 10)
    for place in range(5):  # served as fast as the model can, and then no more
        bursts.take(place * SECOND // 10)
    assert (bursts.late, bursts.count_overdue(SECOND * 85 // 100)) == (0, 3)


def test_all_of_many_workers_get_their_turn(cli, tmp_path):
    workers = (
        cli(doubler(tmp_path), "--workers", 100, "-d", "1.5s", "--no-audit")
        .passed()
        .model["workers"]
    )
    assert min(worker["inferences"] for worker in workers) > 1


def test_poisson_gaps_are_exponential():
    gaps = np.diff(drain(TimedQueue(1000, 1, 10**6, np.random.default_rng(1)), 20 * SECOND))
    assert [gaps.mean(), gaps.std()] == pytest.approx([1e6, 1e6], rel=0.03)


def test_without_a_rate_bursts_wait_for_room():
    queue = FullQueue(5, 2)
    assert [queue.take(now) for now in range(7)] == [0, 0, 2, 2, 3, 5, 5]


def test_interference_measures_each_model_alone_and_in_company(cli, fault, tmp_path):
    models = [fault("clean", name, work_us=100)[0] for name in "ab"]
    result = cli("interference", *models, *fault("clean", "c"), "-d", "6s")
    assert result.code == 0, result.err
    measured = json.loads((result.folder / "interference.json").read_text())
    assert [sorted(row["beside"]) for row in measured["rows"]] == [
        ["b", "c"],
        ["a", "c"],
        ["a", "b"],
    ]
    stages = json.loads((result.folder / "matrix/report.json").read_text())["legs"]
    assert [len(stage) for stage in stages] == [1, 1, 1, 2, 2, 2, 3] * 3
    assert measured["rows"][0]["alone_per_s"] == sorted(s["a"] for s in stages[::7])[1]
    assert "How many times slower" in result.out
    assert cli("interference", models[0], *fault("flip"), "-d", "3s").code == 1
    cli("interference", *models * 10, "-d", "3s").refused("--duration")


def test_interference_is_the_ratio_of_speeds_alone_and_in_company():
    def measured(*stages):
        report = simulated_run(["a", "b"]).snapshot(0).report
        return replace(report, legs=stages)

    rounds = [({"a": 100}, {"b": 60}, {"a": shared, "b": 20}) for shared in (50, 40, 25)]
    reports = {Threads(1, True): measured(*sum(rounds, ()))}
    reports[Threads(2, False)] = measured({"a": 80, "b": 40})
    found = matrix(reports, [])
    a, b = found.rows
    assert (a.beside["b"].value, a.beside["b"].noise, b.with_all.value) == (2.5, 1, 3)
    assert found.settings[1].speed.value == pytest.approx(2)
    assert "\nBest measured: --intra-threads 2 --no-spinning." in list(show_interference(found, 2))


def test_isolated_models_start_together_after_the_slowest_warm_up(cli, fault):
    slow = fault("clean", "slow", work_us=100_000)
    report = (
        cli(fault("clean")[0], *slow, "--isolate", "--warmup", 20, "-d", "0.5s").passed().report
    )
    assert (
        abs(report["models"][0]["series"][-1]["t"] - report["models"][1]["series"][-1]["t"]) < 1.5
    )


def test_a_rate_that_is_held_meets_the_same_throughput(cli, tmp_path):
    result = cli(doubler(tmp_path), "-d", "1s", "--rate", 4, "--require", "throughput>=4/s")
    assert result.model["throughput_per_s"] == 4 or result.model["pacing"]["late"]
