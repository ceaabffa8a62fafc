"""Crashes, hangs, signals and a hostile environment end in an honest report."""

import json
import os
import pty
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from builders import doubler, write_model
from conftest import needs_runtime, wait_for, wait_until_measuring

from stress.schema.plan import ModelPlan, Plan
from stress.supervisor.clock import Clock
from stress.supervisor.run import Supervisor


def engines(process):
    return wait_for(lambda: psutil.Process(process.pid).children())


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_crash_names_its_model_call_signal_and_library(cli, fault):
    result = cli(fault("clean", "bystander")[0], *fault("crash"), "-d", "forever")
    finding = result.failed("crash")
    failure = finding["failure"]
    assert (finding["model"], failure["signal"], failure["phase"]) == (
        "model",
        "SIGSEGV",
        "inference",
    )
    assert 600 < failure["inference"] < 700
    assert "libfaults.so" in failure["stack"]
    assert [model["state"] for model in result.report["models"]] == ["stopped", "crashed"]
    assert np.load(result.folder / failure["bundle"] / "inputs.npz")["x"].shape == (1, 64)


def test_a_crash_keeps_the_runtimes_last_words(cli, fault):
    failure = cli(*fault("noisy"), "-c", 1000).failed("crash")["failure"]
    assert (failure["signal"], failure["log"]) == ("SIGABRT", ["driver says hello"])


def test_an_engine_that_exits_with_status_0_is_still_a_crash(cli, fault):
    assert "status 0" in cli(*fault("exit"), "-c", 1000).failed("crash")["message"]


def test_a_crash_on_the_users_input_while_choosing_samples(cli, tmp_path):
    model = write_model(
        tmp_path / "m.onnx", "(int32[2] a, int32[2] b) => (int32[2] y) { y = Div(a, b) }"
    )
    cli(model, "-c", 100).passed()
    (tmp_path / "in.json").write_text(json.dumps({"a": [-(2**31)] * 2, "b": [-1, -1]}))
    result = cli(model, "-c", 1, "--input", "in.json")
    if result.code != 1:
        pytest.skip("this CPU or runtime does not trap on the overflow")
    bundle = result.folder / result.failed("crash")["failure"]["bundle"]
    assert np.load(bundle / "inputs.npz")["b"].tolist() == [-1, -1]


def test_a_killed_engine_blames_nobody(cli, tmp_path):
    process = cli.start(doubler(tmp_path, "one"), doubler(tmp_path, "two"), "-d", "forever")
    wait_until_measuring(process)
    engines(process)[0].kill()
    finding = cli.finish(process).failed("crash")
    assert finding["model"] is None
    assert "SIGKILL while running" in finding["message"]


@pytest.mark.parametrize(
    ("kind", "phase"),
    [("hang", "inference"), ("load_hang", "loading"), ("unload_hang", "clean-up")],
)
def test_a_hang_is_named_and_leaves_nothing_running(cli, fault, kind, phase):
    process = cli.start(*fault(kind), "-c", 1000, "--timeout", "1s", "--load-timeout", "1s")
    children = engines(process)
    finding = cli.finish(process).failed("hang")
    assert (finding["model"], finding["failure"]["phase"]) == ("model", phase)
    assert all(map(gone, children))


@pytest.mark.parametrize("kind", ["crash", "hang", "load_hang"])
def test_isolated_models_outlive_a_neighbour(cli, fault, kind):
    timeouts = ["--timeout", "1s", "--load-timeout", "2s"]
    result = cli(
        *fault(kind), "-m", fault("clean", "other")[0], "-c", 20_000, "--isolate", *timeouts
    )
    assert [finding["model"] for finding in result.failing] == ["model"]
    assert result.report["models"][1]["checked"] == 20_000


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_group_interrupts_a_bounded_run(cli, tmp_path, number):
    process = cli.start(doubler(tmp_path), "-d", "1h", "--no-audit", start_new_session=True)
    wait_until_measuring(process)
    os.killpg(process.pid, number)
    result = cli.finish(process)
    assert (result.code, result.report["verdict"]) == (128 + number, "interrupted")
    assert "<error" in (result.folder / "junit.xml").read_text()


def test_stopping_an_open_ended_run_is_a_pass_and_nohup_keeps_going(cli, tmp_path):
    def ignore_hangup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    process = cli.start(doubler(tmp_path), "-d", "forever", preexec_fn=ignore_hangup)
    wait_until_measuring(process)
    process.send_signal(signal.SIGHUP)
    time.sleep(1)
    assert process.poll() is None
    process.send_signal(signal.SIGINT)
    cli.finish(process).passed()


def test_stopping_does_not_turn_a_stuck_call_into_a_pass(cli, fault):
    process = cli.start(*fault("hang", at=70), "-d", "forever", "--rate", 100)
    wait_until_stuck(process)
    process.send_signal(signal.SIGINT)
    cli.finish(process).failed("hang")


def test_stopping_while_loading_is_never_a_pass(cli, fault):
    process = cli.start(*fault("load_hang"), "-d", "forever")
    engines(process)
    time.sleep(1)
    process.send_signal(signal.SIGTERM)
    assert cli.finish(process).code == 128 + signal.SIGTERM


def test_a_second_signal_ends_the_engines_at_once(tmp_path):
    run = Supervisor(Plan((ModelPlan("m", str(doubler(tmp_path))),)), None)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(run.run)
        wait_for(lambda: run.snapshot().report.models[0].inferences)
        run.stop(signal.SIGINT)
        run.stop(signal.SIGINT)
    # One signal would have been this run's normal end, and the engine would have exited by itself.
    assert (result.result().verdict, result.result().exit_code) == ("interrupted", 130)
    assert run.engines.processes[0].process.returncode == -signal.SIGKILL


def test_a_killed_parent_takes_its_engine_along_and_leaves_no_pass(cli, fault):
    process = cli.start(*fault("hang", at=70), "-d", "forever", "--rate", 100)
    wait_until_measuring(process)
    children = engines(process)
    process.kill()
    wait_for(lambda: all(map(gone, children)))
    report = cli.finish(process).report
    assert (report["verdict"], report["complete"]) == ("interrupted", False)


def test_a_suspended_run_is_no_hang_and_no_stall(cli, fault):
    limits = ["--timeout", "1s", "--require", "max<1.5s", "--rate", 200, "--queue-size", 300]
    process = cli.start(*fault("clean", work_us=2000), "-d", "2s", *limits, start_new_session=True)
    wait_until_measuring(process)
    os.killpg(process.pid, signal.SIGSTOP)
    time.sleep(2.5)
    os.killpg(process.pid, signal.SIGCONT)
    assert cli.finish(process).passed().model["pacing"]["dropped"] == 0


@pytest.mark.parametrize(("kind", "code"), [("clean", 0), ("flip", 1)])
def test_a_closed_pipe_keeps_the_verdict(cli, fault, kind, code):
    reader, writer = os.pipe()
    os.close(reader)
    result = cli(*fault(kind), "-c", 1000, stdout=writer)
    os.close(writer)
    assert (result.code, result.report["exit_code"], result.err) == (code, code, "")


@pytest.mark.parametrize(("kind", "code", "word"), [("clean", 2, "ERROR"), ("flip", 1, "FAIL")])
def test_a_full_disk_is_never_a_pass(cli, fault, kind, code, word):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (900, 900))

    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    result = cli(*fault(kind), "-c", 1000, preexec_fn=small_files, env=environment)
    assert result.code == code
    assert result.out.splitlines()[-1].startswith(word)
    assert "cannot write the report" in result.out


@pytest.mark.parametrize("ending", ["q", "hangup"])
def test_the_dashboard_ends_in_a_report_on_a_real_terminal(cli, tmp_path, ending):
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = cli.start(doubler(tmp_path), env=os.environ | {"TERM": "xterm"}, **terminal)
    os.close(theirs)
    screen = bytearray()

    def shows(text):
        try:
            screen.extend(os.read(ours, 1 << 20))
        except OSError:
            time.sleep(0.01)
        return text in screen

    wait_for(lambda: shows(b"PASSING"))
    if ending == "q":
        os.write(ours, b"q")
        wait_for(lambda: shows(b"every output checked"))
        assert screen.rindex(b"\x1b[?1049l") < screen.index(b"versions")
    os.close(ours)
    cli.finish(process).passed()


def test_a_call_that_returns_after_the_timeout_is_a_hang_too(cli, fault):
    stalling = [*fault("stall", size=300_000), "-c", 1000]
    cli(*stalling, "--timeout", "0.2s").failed("hang")
    cli(*stalling, "--timeout", "5s").passed()


def wait_until_stuck(process):
    """Until four lines in a row show the same count."""

    def stuck():
        lines = (process.folder / "intervals.jsonl").read_text().split("\n")[:-1]
        counts = [json.loads(line)["models"][0]["inferences"] for line in lines[-4:]]
        return len(counts) == 4 and counts[0] and len(set(counts)) == 1

    wait_until_measuring(process)
    wait_for(stuck)


def test_stopping_does_not_turn_a_stuck_reload_into_a_pass(cli, fault):
    process = cli.start(
        *fault("reload_hang", at=3), "-d", "forever", "--reload-every", 60, "--rate", 100
    )
    wait_until_stuck(process)
    process.send_signal(signal.SIGINT)
    assert cli.finish(process).failed("hang")["failure"]["phase"] == "loading"


def test_an_abandoned_call_is_no_pass_even_after_one_as_slow(cli, fault):
    slow_then_stuck = fault("stall_then_hang", at=2000, size=2_200_000, work_us=500)
    process = cli.start(*slow_then_stuck, "-d", "forever")
    wait_until_stuck(process)
    process.send_signal(signal.SIGINT)
    assert cli.finish(process).code in (1, 130)


def test_an_engine_that_is_stopped_is_a_hang_in_a_call_or_between_them(cli, fault):
    cli(*fault("self_stop"), "-d", "forever", "--timeout", "2s").failed("hang")
    process = cli.start(*fault("clean"), "-d", "forever", "--rate", 0.01, "--timeout", "2s")
    wait_until_measuring(process)
    engines(process)[0].suspend()
    assert "between calls" in cli.finish(process).failed("hang")["message"]


@needs_runtime(1, 23)
def test_a_plug_in_that_blocks_on_import_meets_the_load_timeout(cli, tmp_path):
    (tmp_path / "stuck_plugin.py").write_text("import time; time.sleep(600)")
    plug_in = ["--provider", "x", "--provider-library", "stuck_plugin", "--load-timeout", "1s"]
    result = cli(doubler(tmp_path), *plug_in, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert result.failed("hang")["failure"]["phase"] == "loading"


def test_one_stall_of_the_parent_switches_no_check_off():
    clock = Clock()
    clock.last_tick = time.monotonic() - 30, 0.0
    assert clock.tick() <= 0.5
    assert (round(clock.suspension_within(30.1)), clock.suspension_within(5)) == (30, 0)
    clock.last_tick = time.monotonic(), 100.0
    assert clock.suspension_within(30.1) == 0


@pytest.mark.parametrize("handles", [6, 9, 12, 15])
def test_too_few_file_handles_are_our_fault_and_not_the_models(cli, tmp_path, handles):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (handles, handles))

    result = cli(doubler(tmp_path), "-c", 5, preexec_fn=few_files)
    assert result.passed() if result.code == 0 else result.refused("open files")
