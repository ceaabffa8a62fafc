"""The dashboard, driven by keys, on injected snapshots and on a real run."""

import asyncio
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from builders import doubler
from msgspec.structs import replace
from rich.cells import cell_len
from simulation import simulated_run

from stress.schema.facts import Difference, Element, Failure
from stress.schema.histogram import Histogram
from stress.schema.messages import Failed, Interval
from stress.schema.plan import ModelPlan, Plan
from stress.schema.report import RequirementResult, Usage
from stress.supervisor.events import Measured
from stress.supervisor.run import Supervisor
from tui.app import Dashboard

SIZES = [(80, 24), (120, 40), (200, 60)]
LONG_NAME = "[bold]模型-" + "very-long-" * 8 + "end"


class Recording:
    """Stands in for a run: hands out one snapshot, and notes what it is told."""

    def __init__(self, models):
        names = [*(f"model{n}" for n in range(models - 1)), LONG_NAME]
        state = simulated_run(names, duration_s=200)
        for t in range(1, 91):
            for model in range(models):
                ns = 2**17 + 1024 * model
                failures = {"mismatch": int(t == 80 and model == models - 1)}
                times = Histogram({ns: 500}, 500, 500 * ns, ns, ns)
                interval = Interval(
                    model, 0, "running", 1, 500, 500, failures=failures, service=times
                )
                state.apply(interval, t)
            state.apply(Measured({0: Usage(t, 2**28, 180, 4, 4)}), t)
        found = Difference(
            "y", "at [3] expected 1.5, got 2.5", 1, 9, (Element((3,), "1.5", "2.5", "0x7fe00000"),)
        )
        failure = Failure(
            "mismatch", "inference", 77, 0, 1, "then", 0, differences=(found,), bundle="failures/x"
        )
        state.apply(Failed(models - 1, failure), 80)
        self.frozen, self.told = replace(state.snapshot(90), activity="running"), []

    def snapshot(self):
        return self.frozen

    def pause(self, row, paused):
        self.told.append((row, paused))

    def stop(self, number):
        self.told.append(number)


async def screen(pilot, *keys):
    await pilot.press(*keys)
    await pilot.pause()
    lines = [strip.text for strip in pilot.app.screen._compositor.render_strips()]
    assert {cell_len(line) for line in lines} == {pilot.app.size.width}
    return "\n".join(lines)


def drive(app, size, script):
    async def session():
        async with app.run_test(size=size) as pilot:
            await pilot.pause()
            await script(pilot)

    asyncio.run(session())


@pytest.mark.parametrize(("size", "models"), [(SIZES[0], 1), *((size, 64) for size in SIZES)])
@pytest.mark.oldest
def test_keys_lead_from_the_verdict_to_the_failure(size, models):
    run = Recording(models)

    async def script(pilot):
        overview = await screen(pilot, "end")
        assert "FAIL" in overview.replace(" ", "")[:40]
        for expected in (
            "0:01:30",
            "45%, 0:01:50 left",
            "256 MB",
            "▶[bold",
            "end running",
            "131 µs" if models == 1 else "196 µs",
            "q quit",
        ):
            assert expected in overview
        model = await screen(pilot, "enter")
        for expected in (
            "inferences per second",
            "▲",
            "calls by latency",
            "last minute",
            "45,000 checked",
        ):
            assert expected in model
        assert "whole run" in await screen(pilot, "w")
        finding = await screen(pilot, "escape", "tab", "enter")
        for expected in ("inference 77", "0x7fe00000", "modelstress replay out/failures/x"):
            assert expected in finding
        assert "pause or resume all" in await screen(pilot, "question_mark")
        await screen(pilot, "escape", "p", "p", "a", "q", "ctrl+c")
        assert run.told[:2] == [(models - 1, True), (models - 1, False)]
        assert sorted(run.told[2:-2]) == [(row, True) for row in range(models)]
        assert run.told[-2:] == [signal.SIGINT] * 2

    drive(Dashboard(run.snapshot, run), size, script)


def test_every_finding_can_be_read_at_80_by_24_by_one_who_only_watches():
    run = Recording(3)
    (found,) = run.frozen.report.findings
    findings = tuple(replace(found, message="long " * 40 + f"end{n}.") for n in range(30))
    watched = replace(run.frozen, report=replace(run.frozen.report, findings=findings))

    async def script(pilot):
        assert "pause" not in await screen(pilot, "tab")
        assert "end1." in await screen(pilot, "down", "enter")
        assert "end29." in await screen(pilot, "escape", "end", "enter")

    drive(Dashboard(lambda: watched), (80, 24), script)


def test_a_large_terminal_charts_several_models_and_the_memory():
    run = Recording(3)

    async def script(pilot):
        shown = await screen(pilot)
        assert all(t in shown for t in ("model0: per second", "model1: per second", "memory, MB"))

    drive(Dashboard(run.snapshot, run), (200, 60), script)


def test_each_requirement_shows_its_state_while_the_run_goes_on():
    run = Recording(1)
    result = RequirementResult("camera", "p99<5ms", 7.0, "7 ms", False, settled=False)
    run.frozen = replace(run.frozen, report=replace(run.frozen.report, requirements=(result,)))

    async def script(pilot):
        assert "camera p99<5ms NOT MET so far (7 ms)" in await screen(pilot)

    drive(Dashboard(run.snapshot, run), (80, 24), script)


def test_sorting_brings_failures_to_the_top_and_survives_resizing(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")

    async def script(pilot):
        assert "▶[bold" not in await screen(pilot)
        await screen(pilot, "s")
        for size in (*SIZES, (30, 8), (80, 24)):
            await pilot.resize_terminal(*size)
            await pilot.pause()
            shown = await screen(pilot)
            assert size[0] < 80 or ("by failures" in shown and "▶[bold" in shown)

    drive(Dashboard(Recording(64).snapshot), (80, 24), script)


def test_a_pause_counts_neither_as_time_nor_as_a_hang(tmp_path):
    run = Supervisor(Plan((ModelPlan("m", str(doubler(tmp_path))),), timeout_s=0.6), None)

    async def script(pilot):
        async def until(text):
            deadline = time.monotonic() + 30
            while text not in await screen(pilot):
                assert time.monotonic() < deadline
                await asyncio.sleep(0.1)

        await until("PASSING")
        await pilot.press("p")
        await until("paused")
        before = run.snapshot().report.models[0]
        await asyncio.sleep(1.5)
        assert run.snapshot().report.models[0].inferences == before.inferences
        await pilot.press("p")
        await until("running")
        await pilot.press("q")

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(run.run)
        try:
            drive(Dashboard(run.snapshot, run), (80, 24), script)
            report = result.result(30)
        finally:
            run.stop(signal.SIGINT)
    assert report.verdict == "pass"
    assert report.models[0].seconds < report.seconds - 1.5
