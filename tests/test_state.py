"""Long runs, simulated through the code that a real one uses."""

import json
from itertools import pairwise

from simulation import final_report, interval, simulated_run

from stress.schema.report import Usage
from stress.schema.series import CAPACITY
from stress.schema.units import MB
from stress.storage.folder import RunFolder
from stress.storage.intervals import IntervalLog
from stress.supervisor.events import Measured

WEEK = 7 * 86400


def test_a_week_stays_bounded_and_keeps_its_counts_peaks_and_slow_leak(tmp_path):
    state, folder, step = simulated_run("abcde"), RunFolder(str(tmp_path)), 300
    for t in range(step, WEEK + 1, step):
        for model in range(5):
            odd = model == 2 and t == 300 * step
            state.apply(
                interval(model, step, 2**29 if odd else 2**17, failures={"mismatch": int(odd)}), t
            )
        state.apply(
            Measured({0: Usage(t, 300 * MB, 200, 9, 9, allocated_bytes=100 * MB + 20 * t)}), t
        )
        if t % 36_000 == 0:
            folder.record(state.snapshot(t))
    report = final_report(state, WEEK)
    model = report.models[2]
    assert (model.inferences, model.mismatches) == (1000 * WEEK // step, 1)
    assert max(len(model.series), len(report.usage)) <= CAPACITY
    assert sum(point.failures for point in model.series) == 1
    assert max(point.max_ms for point in model.series) == 2**29 / 1e6
    assert model.series[-1].t > 0.99 * WEEK
    (leak,) = [finding for finding in report.findings if finding.kind == "leak"]
    assert abs(leak.figures["bytes_per_hour"] / 72_000 - 1) < 0.02
    lines = (tmp_path / "intervals.jsonl").read_text().splitlines()
    assert max(map(len, lines)) * 86400 / 5 < 100 * MB
    assert json.loads(lines[-1])["models"][2]["mismatches"] == 1


def test_another_model_starting_is_not_drift():
    state = simulated_run("ab")
    for tick in range(80):
        crowded = tick >= 40
        for model in range(1 + crowded):
            state.apply(interval(model, 0.25, 2**20 if crowded else 2**17), tick / 4)
    report = final_report(state, 20)
    assert report.findings == ()
    assert report.models[0].trends_judged == ("slowdown",)


def test_a_run_that_measured_nothing_is_never_a_pass():
    state = simulated_run("ab")
    state.apply(interval(0, 1, 2**17, "done"), 1)
    assert final_report(state, 1).verdict == "error"


def test_the_intervals_stay_under_their_limit_and_keep_the_whole_history(tmp_path):
    log = IntervalLog(file := tmp_path / "intervals.jsonl", limit=40_000)
    for t in range(20_000):
        row = {"name": "m", "mismatches": int(t >= 77), "max_ms": 900 if t == 1234 else 1}
        log.append({"t": t, "models": [row]})
        assert log.file.tell() <= 40_000
    log.close()
    lines = list(map(json.loads, file.read_text().splitlines()))
    times = [line["t"] for line in lines]
    assert times[-100:] == list(range(19_900, 20_000))
    assert all(0 < later - earlier < 400 for earlier, later in pairwise([-1, *times]))
    (peak,) = (line["t"] for line in lines if line["models"][0]["max_ms"] == 900)
    assert (1234 <= peak < 1634, list(tmp_path.iterdir())) == (True, [file])
