"""Leaks are found wherever they begin, and growth that levels off or is given back is none."""

import math
import random
import signal
from itertools import pairwise

import pytest
from conftest import wait_until_measuring
from msgspec.structs import replace
from simulation import final_report, interval, simulated_run, ticks

from stress.schema.report import Usage
from stress.schema.units import MB
from stress.supervisor.events import Measured, RunningOn

WEEK = 7 * 86400


def soak(seconds, megabytes, phase=0.0, in_one_call=False):
    """Memory follows this function of time, and the run goes on for as long as it asks to."""
    state, noise = simulated_run("m"), random.Random(1)

    def tick(t, last, **flags):
        size = (100 + megabytes(t + phase) + noise.random() / 4) * MB
        calls = interval(0, t - last, 2**17, extra=flags.pop("extra", False))
        state.apply(replace(calls, inferences=0, service=None) if in_one_call else calls, t)
        state.apply(Measured({0: Usage(t, size, 100, 4, 4, allocated_bytes=size)}, **flags), t)

    for last, t in pairwise([0, *ticks(seconds)]):
        tick(t, last, all_waiting=t > seconds - 0.25)
    live = state.snapshot(t).report
    if state.wants_more_calls(t):
        state.apply(RunningOn(), t)
        while state.wants_more_calls(t):
            tick(t + 0.25, t, extra=True)
            t += 0.25
        tick(t + 0.01, t, extra=True, all_waiting=True)
    return live, final_report(state, t), t - seconds


LEAKS = {
    "steady": (20, lambda t: t),
    "short": (0.5, lambda t: 100 * t),
    "slow": (86400, lambda t: t / 10_000),
    "last-4s": (10, lambda t: 60 * max(0, t - 6)),
    "last-second": (3600, lambda t: 40 * max(0, t - 3599)),
    "last-minute-of-a-week": (WEEK, lambda t: max(0, t - WEEK + 60)),
    "last-hours-of-a-week": (WEEK, lambda t: max(0, t - WEEK + 7200) / 500),
    "small-steps": (3600, lambda t: 2 * (t // 100)),
    "big-steps": (9, lambda t: 50 * (t // 2)),
    "rare-steps": (28_800, lambda t: 1000 * (t // 6000)),
    "doubling": (600, lambda t: 2 ** int(1 + t).bit_length()),
    "under-a-sawtooth": (10, lambda t: 50 * (t % 1.5) + 8 * (t // 1.5)),
    "under-a-slow-sawtooth": (3600, lambda t: t % 100 + t / 50),
    "under-three-teeth": (10, lambda t: 50 * (t % 3) + 40 * (t // 3)),
    "under-three-long-teeth": (28_800, lambda t: t % 9000 / 10 + 200 * (t // 9000)),
    "around-one-free": (10, lambda t: 200 * (t < 5) + 18 * t),
    "around-one-late-free": (28_800, lambda t: 500 * (t < 14_400) + t / 36),
    "under-ripples": (600, lambda t: t / 5 + t % 7),
    "after-a-spike": (60, lambda t: 500 * (3 < t < 4) + max(0, t - 40)),
}
HEALTHY = {
    "flat": (20, lambda t: 0),
    "plateau": (20, lambda t: 60 * min(t, 3)),
    "plateau-after-the-end": (1, lambda t: 60 * min(t, 3)),
    "long-plateau-after-the-end": (6, lambda t: 20 * min(t, 8)),
    "plateau-at-the-end": (10, lambda t: 60 * min(t, 8.5)),
    "levelling-off": (600, lambda t: 200 * (1 - math.exp(-t / 60))),
    "steps-that-end": (600, lambda t: 30 * min(4, t // 40)),
    "one-late-step": (600, lambda t: 100 * (t > 599)),
    "up-and-down": (600, lambda t: 30 * (t // 50 % 2)),
    "sawtooth": (10, lambda t: 50 * (t % 1.5)),
    "drifting-sawtooth": (30, lambda t: 50 * (t % 1.49)),
    "one-tooth": (1, lambda t: 50 * (t % 1.5)),
    "second-tooth": (80, lambda t: t % 50),
    "slow-sawtooth": (630, lambda t: t % 50),
    "hours-of-sawtooth": (28_800, lambda t: t % 701),
}


@pytest.mark.parametrize("name", LEAKS)
def test_growth_that_goes_on_fails(name):
    _, report, ran_on_s = soak(*LEAKS[name])
    assert [(f.kind, f.severity) for f in report.findings] == [("leak", "fail")]
    assert ran_on_s <= 10


@pytest.mark.parametrize("phase", [0.11, 0.6])
@pytest.mark.parametrize("name", HEALTHY)
def test_growth_that_ends_or_is_given_back_is_clean(name, phase):
    assert soak(*HEALTHY[name], phase)[1].findings == ()


def test_a_lasting_leak_fails_live_with_its_rate_and_start_and_needs_no_more_time():
    live, report, ran_on_s = soak(600, lambda t: 2 * max(0, t - 400))
    (leak,) = report.findings
    assert (live.verdict, ran_on_s) == ("fail", 0)
    assert leak.figures["bytes_per_hour"] == pytest.approx(7200 * MB, rel=0.25)
    assert leak.time_s == pytest.approx(400, abs=50)
    (young,) = soak(10, lambda t: t)[0].findings
    assert (young.severity, young.provisional) == ("warn", True)


def test_memory_that_one_long_call_takes_is_no_leak():
    live, report, _ = soak(50, lambda t: 10 * t, in_one_call=True)
    assert (live.verdict, [f.severity for f in report.findings]) == ("interrupted", ["warn"])


def test_real_leaks_of_every_resource_are_found_and_named(cli, fault):
    planted = {
        "a": (fault("leak", "a", size=4096), "memory grows"),
        "b": (fault("late_leak", "b", at=1500, size=40_000), "memory grows"),
        "c": (fault("file_leak", "c", at=100), "open files"),
        "d": (fault("reserve_leak", "d", at=200, size=40 * MB), "address space"),
        "e": (fault("unjoined_leak", "e", at=100), "address space"),
        "f": (fault("zombie_leak", "f", at=200), "child processes"),
        "g": (fault("helper_leak", "g", at=100, size=100_000), "memory grows"),
    }
    models = [arguments[0] for arguments, _ in planted.values()]
    healthy = fault("plateau", "healthy", size=100 * MB)
    result = cli(*models, *healthy, "-c", 200, "--rate", 200, "--isolate", "--allow", "threshold")
    leaks = {f["model"]: f for f in result.failing if f["kind"] == "leak"}
    assert leaks.keys() == planted.keys(), result.out
    assert all(words in leaks[name]["message"] for name, (_, words) in planted.items())
    assert leaks["a"]["figures"]["bytes_per_inference"] == pytest.approx(4096, rel=0.3)
    assert {(m["inferences"], m["checked"]) for m in result.report["models"]} == {(200, 200)}


def test_a_leak_too_fast_to_watch_fails_and_blames_no_single_model_in_a_shared_process(cli, fault):
    finding = cli(fault("clean", "other")[0], *fault("leak", size=400_000), "-c", 100).failed(
        "leak"
    )
    assert (finding["model"], "--isolate" in finding["next_step"]) == (None, True)


def test_a_leak_per_reload_is_found_after_ctrl_c_and_plain_reloading_is_none(cli, fault):
    models = [fault("clean", "other")[0], *fault("reload_leak", size=MB)]
    pace = ["--rate", 200, "--reload-every", 20, "--allow", "threshold"]
    process = cli.start(*models, "-d", "forever", "--isolate", *pace)
    wait_until_measuring(process)
    process.send_signal(signal.SIGINT)
    finding = cli.finish(process).failed("leak")
    assert finding["model"] == "model"
    assert finding["figures"]["bytes_per_reload"] == pytest.approx(MB, rel=0.5)


def test_a_memory_requirement_covers_loading_and_fails_fast(cli, fault):
    limit = ["--require", "memory<300MB", "--fail-fast"]
    result = cli(*fault("load_spike", size=400 * MB), "-d", "forever", *limit)
    assert "memory<300MB" in result.failed("threshold")["message"]
    assert result.model["peak_memory_bytes"] > 400 * MB > result.model["running_memory_bytes"]
    cli(*fault("load_spike", size=40 * MB), "-c", 10, *limit).passed()


def test_a_short_run_says_what_it_cannot_rule_out(cli, fault):
    assert (
        "too short to rule out slow leaks" in cli(*fault("leak", size=64), "-c", 500).passed().out
    )
