"""Read the engines' and the machine's sensors. One that cannot be read gives None."""

import platform
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec.structs import replace

from stress import __version__
from stress.schema.report import Environment, Usage
from stress.system.gpu import Gpus
from stress.system.limits import allowed_cpus
from stress.system.memory import allocated

SLOW_SENSORS_S = 5.0
UNREADABLE = (psutil.Error, OSError, AttributeError, NotImplementedError, ValueError)


def describe_machine() -> Environment:
    cpu = platform.machine() if platform.system() == "Linux" else platform.processor()
    if platform.system() == "Darwin":  # where every Apple chip is "arm"
        cpu = subprocess.getoutput("/usr/sbin/sysctl -n machdep.cpu.brand_string")
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        first = dict(re.findall(r"(?m)^([\w ]+?)\s*: (.*)$", file.read(8192).split("\n\n")[0]))
        # Virtual machines give different generations the same name.
        keys = ("cpu family", "model", "CPU implementer", "CPU part")
        details = ", ".join(
            f"{key.lower().removeprefix('cpu ')} {first[key]}" for key in keys if key in first
        )
        cpu = f"{first.get('model name', cpu)} ({details})"
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    memory = psutil.virtual_memory().total
    return Environment({"modelstress": __version__}, system, cpu, len(allowed_cpus()), memory)


class Sensors:
    def __init__(self, with_gpus: bool) -> None:
        self.processes: dict[int, psutil.Process] = {}
        self.temperature: float | None = None
        self.clock: float | None = None
        self.next_slow_read = 1.0
        self.gpus = Gpus.find() if with_gpus else None

    def process(self, pid: int) -> psutil.Process:
        if pid not in self.processes:
            process = psutil.Process(pid)
            if psutil.WINDOWS:  # a virtual environment's python.exe only launches the real one
                process = next(iter(process.children()), process)
            self.processes[pid] = process
        return self.processes[pid]

    def memory(self, pid: int) -> int:
        with suppress(*UNREADABLE):
            return self.process(pid).memory_info().rss
        return 0

    def is_stopped(self, pid: int) -> bool:
        with suppress(*UNREADABLE):
            return self.process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def read(self, t: float, pids: dict[int, int]) -> dict[int, Usage]:
        if t >= self.next_slow_read:
            self.next_slow_read = t + SLOW_SENSORS_S
            self.temperature, self.clock = hottest(), clock_mhz()
        found = {}
        for engine, pid in pids.items():
            with suppress(*UNREADABLE), (process := self.process(pid)).oneshot():
                files = getattr(process, "num_handles" if psutil.WINDOWS else "num_fds")()
                if memory := process.memory_info().rss:
                    used = memory, process.cpu_percent(), process.num_threads(), files
                    found[engine] = Usage(
                        round(t, 2), *used, allocated_bytes=allocated(pid) or memory
                    )
        ours = sum(usage.cpu_percent for usage in found.values())
        others = round(max(0.0, sum(psutil.cpu_percent(percpu=True)) - ours), 1)
        machine = {
            "other_cpu_percent": others,
            "temperature_c": self.temperature,
            "clock_mhz": self.clock,
        }
        found = {engine: replace(usage, **machine) for engine, usage in found.items()}
        if self.gpus:
            return {engine: self.gpus.extend(found[engine], pids[engine]) for engine in found}
        return found


def hottest() -> float | None:
    with suppress(*UNREADABLE):
        return max(one.current for group in psutil.sensors_temperatures().values() for one in group)
    return None


def clock_mhz() -> float | None:
    with suppress(*UNREADABLE):
        if clock := psutil.cpu_freq():
            return round(clock.current) or None
    return None


def total_usage(readings: list[Usage]) -> Usage:
    """All engines together. The machine's own sensors read the same for each."""
    summed = (
        "memory_bytes",
        "allocated_bytes",
        "cpu_percent",
        "threads",
        "open_files",
        "gpu_memory_bytes",
    )
    known = {name: [v for r in readings if (v := getattr(r, name)) is not None] for name in summed}
    return replace(readings[0], **{name: sum(values) for name, values in known.items() if values})
