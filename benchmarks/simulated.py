"""What cannot be waited for or racked up: simulated.py week | simulated.py cluster [HOSTS]

Made-up intervals go through the product's own state, run folder, Dask link and reports.
"""

import asyncio
import logging
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from array import array
from pathlib import Path

import numpy as np
import psutil

from stress.api import write_reports
from stress.engine.meter import fold
from stress.schema.facts import SampleInfo, SessionInfo
from stress.schema.messages import Chosen, Interval, Started
from stress.schema.plan import ModelPlan, Plan, Stage
from stress.schema.report import Usage
from stress.schema.units import MB
from stress.storage.folder import RunFolder
from stress.supervisor.events import Measured, RunEnded, StageBegan
from stress.supervisor.state import RunState
from stress.system.sensors import describe_machine

SAMPLES = Path(__file__).parents[1] / "sample_models"
RUN_S = 60
TIMES = fold(array("q", np.random.default_rng(0).lognormal(12, 0.5, 2000).astype(np.int64)))


def begin(run, models):
    run.apply(StageBegan(Stage("run", tuple(range(models)))), 0)
    session = SessionInfo("CPUExecutionProvider", {}, 1, 1, True, 1, 1, True, (), (), "same")
    for model in range(models):
        run.apply(Chosen(model, SampleInfo(5, 5, 0, 0, (), (), (), "same"), (), {}), 0)
        run.apply(Started(model, session), 0)


def advance(run, models, t, seconds, state="running"):
    for model in range(models):
        run.apply(Interval(model, 0, state, seconds, TIMES.count, TIMES.count, service=TIMES), t)
    run.apply(Measured({0: Usage(t, 100 * MB, 198.5, 9, 9, 1.5, 80 * MB, 61, 3200)}), t)


def week():
    plan = Plan(tuple(ModelPlan(file.stem, str(file)) for file in SAMPLES.glob("*.onnx")))
    with tempfile.TemporaryDirectory() as out:
        state, folder = RunState(plan, describe_machine(), out), RunFolder(out)
        begin(state, len(plan.models))
        for t in (*range(1, 3600), *range(3600, 7 * 86400 + 1, 5)):
            advance(state, len(plan.models), t, 1 if t < 3600 else 5)
            if t >= folder.next_line_s:
                folder.record(state.snapshot(t))
            if t % 86400 == 0:
                size = sum(file.stat().st_size for file in Path(out).iterdir())
                memory = psutil.Process().memory_info().rss
                print(f"day {t // 86400}: folder {size / MB:.1f} MB, memory {memory / MB:.1f} MB")
        advance(state, len(plan.models), t + 5, 5, "done")
        state.apply(RunEnded(), t + 5)
        started = time.perf_counter()
        report = write_reports(folder, state.snapshot(t + 5).report)
        print(f"{report.verdict}; the reports took {time.perf_counter() - started:.2f} s")


class SimulatedSupervisor:
    def __init__(self, plan, _):
        self.state, self.began = RunState(plan, describe_machine(), None), time.monotonic()
        self.models = len(plan.models)
        begin(self.state, self.models)

    def snapshot(self):
        return self.state.snapshot(time.monotonic() - self.began)

    def stop(self, _):
        raise RuntimeError("a simulated host lost touch with its controller")

    def run(self):
        for t in range(5, RUN_S + 1, 5):
            time.sleep(5)
            advance(self.state, self.models, t, 5, "running" if t < RUN_S else "done")
        self.state.apply(RunEnded(), RUN_S)
        return self.state.snapshot(RUN_S).report


async def serve_hosts(hosts, scratch):
    """A real scheduler and real workers on loopback, whose supervisors are simulated."""
    import dask
    from distributed import Scheduler, Worker

    from stress.cluster import host

    host.Supervisor = SimulatedSupervisor
    logging.disable(logging.ERROR)
    quiet = {"worker.profile.enabled": False, "admin.tick.interval": "10s"}
    quiet |= {"admin.system-monitor.gil.enabled": False, "admin.system-monitor.interval": "60s"}
    quiet |= {"scheduler.work-stealing": False, "scheduler.active-memory-manager.start": False}
    dask.config.set({f"distributed.{key}": value for key, value in quiet.items()})
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    async with Scheduler(dashboard=False, **local) as scheduler:
        for n in range(hosts):
            own = {"name": f"host{n:03}", "local_directory": scratch, "memory_limit": 0}
            await Worker(scheduler.address, nthreads=1, **own, **local)
        print(await asyncio.to_thread(measure_controller, scheduler.address, scratch), flush=True)
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)  # closing hundreds of workers in one process takes minutes


def measure_controller(address, scratch):
    command = [sys.executable, "-m", "stress", SAMPLES, "--cluster", address, "-d", str(RUN_S)]
    process = psutil.Popen([*command, "--out", f"{scratch}/run"], stdout=subprocess.PIPE, text=True)
    readings, peak = [], 0
    while process.poll() is None and process.status() != psutil.STATUS_ZOMBIE:
        sockets = subprocess.check_output(["ss", "-tinpOH"], text=True).splitlines()
        own = " ".join(line for line in sockets if f"pid={process.pid}," in line)
        moved = [
            sum(map(int, re.findall(rf"bytes_{way}:(\d+)", own))) for way in ("received", "sent")
        ]
        readings.append((time.monotonic(), sum(process.cpu_times()[:2]), *moved))
        peak = max(peak, process.memory_info().rss)
        time.sleep(2)
    # From when the files are out until just before the first host ends.
    sent = next(n for n, row in enumerate(readings) if row[2] > 2 * MB)
    seconds, cpu, down, up = np.subtract(readings[sent + 20], readings[sent])
    return (
        f"{process.communicate()[0].splitlines()[-1]}\ncontroller: {cpu / seconds:.0%} of a core, "
        f"{peak / MB:.0f} MB at the peak, {down / seconds / 1024:.0f} KB/s in, "
        f"{up / seconds / 1024:.1f} KB/s out, {readings[sent][3] / MB:.1f} MB sent at the start"
    )


if __name__ == "__main__":
    if sys.argv[1] == "week":
        week()
    else:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            asyncio.run(serve_hosts(int(sys.argv[2]) if sys.argv[2:] else 500, folder))
