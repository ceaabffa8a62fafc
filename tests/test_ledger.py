"""Long runs, simulated through the code that a real one uses."""

import json

from stress.histogram import Histogram
from stress.messages import Interval
from stress.plan import ModelPlan, Plan
from stress.results import Usage
from stress.supervisor.folder import RunFolder
from stress.supervisor.ledger import Ledger
from stress.supervisor.sensors import describe_machine
from stress.supervisor.series import CAPACITY
from stress.units import MB

WEEK = 7 * 86400


def ledger_for(models):
    return Ledger(
        Plan(tuple(ModelPlan(f"m{n}", "m.onnx") for n in range(models))), describe_machine(), None
    )


def interval(model, seconds, ns, state="running", **more):
    times = Histogram({ns: 1000}, 1000, 1000 * ns, ns, ns)
    return Interval(model, 0, state, seconds, 1000, 1000, service=times, **more)


def test_a_week_stays_bounded_and_keeps_its_counts_peaks_and_slow_leak(tmp_path):
    ledger, folder, step = ledger_for(5), RunFolder(str(tmp_path)), 120
    for t in range(step, WEEK + 1, step):
        for model in range(5):
            odd = model == 2 and t == 300 * step
            ledger.take(
                interval(model, step, 2**29 if odd else 2**17, failures={"mismatch": int(odd)}), t
            )
        ledger.observe(t, {0: Usage(t, 300 * MB, 200, 9, 9, allocated_bytes=100 * MB + 20 * t)})
        if t % 36_000 == 0:
            folder.record(ledger.snapshot(t))
    ledger.close(WEEK)
    report = ledger.report(WEEK)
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
    ledger = ledger_for(2)
    for tick in range(80):
        crowded = tick >= 40
        for model in range(1 + crowded):
            ledger.take(interval(model, 0.25, 2**20 if crowded else 2**17), tick / 4)
    ledger.close(20)
    report = ledger.report(20)
    assert report.findings == ()
    assert report.models[0].trends_judged == ("slowdown",)


def test_a_run_that_measured_nothing_is_never_a_pass():
    ledger = ledger_for(2)
    ledger.take(interval(0, 1, 2**17, "done"), 1)
    ledger.close(1)
    assert ledger.report(1).verdict == "error"
