"""Every window is held to the best, and a busy machine is not a slow model."""

from itertools import pairwise

import pytest
from msgspec.structs import replace
from simulation import final_report, histogram, interval, simulated_run, ticks

from stress.report.words import figures
from stress.schema.facts import Device, SampleInfo, SessionInfo
from stress.schema.messages import Chosen, Started
from stress.schema.plan import ModelPlan, Plan, Stage
from stress.schema.report import Usage
from stress.schema.units import MB
from stress.supervisor.drifts import calls_for_drifts
from stress.supervisor.events import Measured, RunningOn, StageBegan
from stress.verdict.drift import Drift, sure_waiting_ns, waiting_ns
from stress.verdict.slowdowns import slowdown

US, MS = 1000, 1000_000


def soak(seconds, call_ns, waited=lambda t: 0, others=lambda t: 0, uneven=False, cpu=lambda t: 100):
    """`call_ns` gives each moment's call time, or a mix of them with their shares."""
    state = simulated_run("m")
    session = SessionInfo("CPU", {}, 1, 1, True, 1, 1, True, (), (), "", uneven=uneven)
    state.apply(Started(0, session), 0)
    state.apply(Chosen(0, SampleInfo(50, 0, 0, 0, (), (), (), ""), (), {}), 0)
    state.apply(StageBegan(Stage("run", (0,))), 0)

    def tick(t, last, extra=False):
        mix = call_ns(t) if isinstance(call_ns(t), dict) else {call_ns(t): 1}
        calls = max(1, (t - last) * 1e9 / sum(ns * share for ns, share in mix.items()))
        counts = {ns: round(calls * share) for ns, share in mix.items()}
        state.apply(Measured({0: Usage(t, MB, cpu(t), 1, 1, others(t))}), t)
        state.apply(interval(0, t - last, counts, waited=waited(t), extra=extra), t)

    for last, t in pairwise([0, *ticks(seconds)]):
        tick(t, last)
    live = state.snapshot(t).report
    if state.wants_more_calls(t):
        state.apply(RunningOn(), t)
        while state.wants_more_calls(t):
            tick(t + 0.25, t, extra=True)
            t += 0.25
    return live, final_report(state, t)


@pytest.mark.parametrize(
    ("seconds", "start"), [(10, 0.3), (10, 5), (10, 9.7), (28_800, 2700), (604_800, 604_799)]
)
@pytest.mark.parametrize("usual", [20 * US, 5 * MS])
def test_a_slowdown_fails_wherever_it_begins_and_says_when(seconds, start, usual):
    (finding,) = soak(seconds, lambda t: usual * (4 if t > start else 1))[1].findings
    assert (finding.kind, finding.severity) == ("slowdown", "fail")
    assert finding.time_s == pytest.approx(start, abs=max(0.3, seconds / 600))
    assert finding.figures["ratio"] == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize(
    ("call_ns", "severity", "words"),
    [
        (lambda t: 50 * US * (1 + t / 2), "fail", "median"),
        (lambda t: 50 * US * (1 + t / 20), "warn", "median"),
        (lambda t: {50 * US: 0.9, 51 * US + t * MS: 0.1}, "fail", "throughput"),
        (lambda t: {MS: 0.98, (12 * MS if t > 8 else MS + 1): 0.02}, "fail", "p99"),
        (lambda t: 50 * US * (20 if 5 < t < 12 else 1), "warn", "recovered at 0:00:12"),
        (lambda t: 50 * US * (20 if 19 < t < 21 else 1), "warn", "recovered"),
        (lambda t: 50 * US * (20 if 9 < t < 9.3 else 1), None, ""),
        (lambda t: 50 * US * (20 if t < 3 else 1), None, ""),
        (lambda t: {MS: 0.98, 12 * MS: 0.02}, None, ""),
        (lambda t: {MS: 0.51, 9 * MS: 0.49} if t < 9 else {MS: 0.49, 9 * MS: 0.51}, None, ""),
    ],
    ids=[
        *("gradual", "mild", "stalls", "tail", "spell", "spell-at-the-end", "blip"),
        *("warm-up", "steady-tail", "two-shapes"),
    ],
)
def test_the_median_the_tail_and_the_throughput_are_each_judged(call_ns, severity, words):
    findings = soak(20, call_ns)[1].findings
    assert [f.severity for f in findings] == [severity] * bool(severity)
    assert all(words in f.message + f.evidence for f in findings)


def test_cheap_samples_first_are_no_slowdown():
    assert soak(60, lambda t: (10 if t % 5 < 0.3 else 50) * MS, uneven=True)[1].findings == ()


@pytest.mark.parametrize(("waited_ms", "excused_ms"), [(400, 200), (0, 0)])
def test_long_checks_do_not_hide_that_the_calls_waited_for_a_cpu(waited_ms, excused_ms):
    """The calls take half of a second, and the checks the other half."""
    times = {"cpu_ns": (1000 - waited_ms) * MS, "waited_ns": waited_ms * MS, "turn_waits_ns": 0}
    seen = replace(interval(0, 1.0, {MS: 500}), **times)
    assert waiting_ns(seen, 500 * MS, 0) == excused_ms * MS


def test_a_busy_machine_is_named_and_hides_no_real_slowdown():
    busy = {"waited": lambda t: 0.8 * (t > 5), "others": lambda t: 180 * (t > 5)}
    _, crowded = soak(20, lambda t: 5 * MS * (5 if t > 5 else 1), **busy)
    assert (crowded.findings, crowded.models[0].disturbed) == ((), True)
    assert crowded.notes[0].startswith("* Other programs")
    assert all(cell.endswith("*") for cell in figures(crowded.models[0])[2:5])
    assert soak(20, lambda t: 5 * MS * (40 if t > 5 else 1), **busy)[1].verdict == "fail"
    assert not soak(20, lambda t: MS)[1].models[0].disturbed


def test_live_it_is_at_risk_and_fails_once_it_has_lasted():
    for seconds, verdict, provisional in ((15, "interrupted", True), (40, "fail", False)):
        live, _ = soak(seconds, lambda t: MS * (9 if t > 5 else 1))
        assert (live.verdict, live.findings[0].provisional) == (verdict, provisional)


def test_a_real_slowdown_just_before_the_end_is_confirmed_by_running_on(cli, fault):
    slowing = [*fault("slow_after", at=1500, size=20_000, work_us=500), "-d", "2s"]
    assert "times as long" in cli(*slowing).failed("slowdown")["message"]


@pytest.mark.parametrize("start", [1, 9])
def test_a_wait_for_the_runtimes_own_stray_threads_is_no_excuse(start):
    def later(before, after):
        return lambda t: after if t > start else before

    starved = {"call_ns": later(20 * US, 120 * US), "waited": later(0, 5 / 6)}
    (finding,) = soak(10, **starved, cpu=later(100, 200))[1].findings
    assert (finding.kind, finding.severity) == ("slowdown", "fail")
    assert not soak(10, **starved, cpu=later(100, 17), others=later(0, 183))[1].findings


def test_a_window_that_was_all_waiting_sets_no_impossible_best():
    state = simulated_run("m")
    for t in range(1, 60):
        calls = interval(0, 0.25, 100 * US, calls=2500)
        state.apply(replace(calls, waited_ns=10**9) if t == 3 else calls, t / 4)
    assert final_report(state, 15).findings == ()


def test_a_prompt_that_waited_is_excused_and_makes_no_token_look_faster():
    prompts, tokens = histogram({MS: 9, 101 * MS: 1}), histogram({MS: 100})
    seen = interval(0, 0.21, {MS: 109, 101 * MS: 1}, cpu_ns=110 * MS, waited_ns=100 * MS)
    seen = replace(seen, by_shape={1: prompts, 2: tokens}, first_tokens=prompts)
    later, _, first = calls_for_drifts(seen)
    assert waiting_ns(first, prompts.total_ns, 0) == pytest.approx(100 * MS, rel=0.01)
    assert sure_waiting_ns(later, tokens) < MS


@pytest.mark.parametrize("prompt_ns", [100 * US, 1500 * US])
def test_a_wrong_guess_at_the_prompts_cpu_time_sets_no_impossible_best(prompt_ns):
    """In one interval the only tokens waited long, so that they seem to have taken all of it."""
    drift = Drift(Plan((model := ModelPlan("m", "m.onnx"),)), model, False, 2, calls="prompt")
    for n in range(1, 40):
        token_ns, count = (120 * MS, 2) if n == 3 else (40 * US, 6000)
        prompts, tokens = histogram({prompt_ns: 2}), histogram({token_ns: count})
        own_ns = 2 * prompt_ns + count * 40 * US
        seen = interval(0, 0.25, {prompt_ns: 2, token_ns: count}, cpu_ns=own_ns)
        seen = replace(seen, by_shape={1: prompts, 2: tokens}, first_tokens=prompts)
        seen = replace(seen, waited_ns=seen.service.total_ns - own_ns)
        drift.add(calls_for_drifts(seen)[2], n / 4, 1, False)
    assert slowdown("m", [drift], ended=True) is None
    for n in range(40, 60):
        drift.add(interval(0, 0.25, 5 * prompt_ns, calls=2), n / 4, 1, False)
    assert "the median prompt took 5" in slowdown("m", [drift], ended=True).message


def on_a_device(call_ns, waited=lambda n: 0):
    """Of two models that share it, the first one's findings. Each interval has one call."""
    state = simulated_run([ModelPlan(name, "m.onnx", provider="cuda") for name in "ab"])
    session = SessionInfo("CUDA", {}, 1, 1, True, 1, 1, True, (), (), "", device=Device("GPU", ""))
    state.apply(Started(0, session), 0)
    state.apply(StageBegan(Stage("run", (0, 1))), t := 0)
    for n in range(400):
        seconds = call_ns(n) / 1e9
        state.apply(interval(0, seconds, call_ns(n), calls=1, waited=waited(n)), t := t + seconds)
    return [(f.kind, f.severity) for f in final_report(state, t).findings]


def test_a_device_works_while_the_thread_waits_and_serves_others_between_its_calls():
    assert not on_a_device(lambda n: 40 * MS, waited=lambda n: 0.95 * (n < 100))
    assert not on_a_device(lambda n: (10 if n % 25 in (5, 6, 7) else 400) * MS)
    assert on_a_device(lambda n: (40 if n < 300 else 200) * MS) == [("slowdown", "fail")]
