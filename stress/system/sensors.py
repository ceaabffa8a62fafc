"""Read the engines' and the machine's sensors. Whatever goes wrong in one, the run goes on."""

import os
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
from stress.system.memory import allocated, count_mappings, memory_sizes

SLOW_SENSORS_S = 5.0
MOST_HELPERS = 16
SHORTEST_CPU_READ_S = 0.2  # the system counts CPU time in steps of 10 ms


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
        self.next_slow_read, self.next_cpu_read = 1.0, 0.0
        self.cpu_percent: dict[int, float] = {}  # by process id
        self.helpers: dict[int, psutil.Process] = {}  # the engines' children
        self.other_cpu_percent = 0.0
        self.gpus = Gpus.find() if with_gpus else None

    def process(self, pid: int) -> psutil.Process:
        if pid not in self.processes:
            process = psutil.Process(pid)
            if psutil.WINDOWS:  # a virtual environment's python.exe only launches the real one
                process = next(iter(process.children()), process)
            self.processes[pid] = process
        return self.processes[pid]

    def memory(self, pid: int) -> int:
        with suppress(Exception):
            return self.process(pid).memory_info().rss
        return 0

    def peak_memory(self, pid: int) -> int:
        with suppress(Exception):
            info = self.process(pid).memory_info()
            return memory_sizes(pid).get("VmHWM") or int(getattr(info, "peak_wset", info.rss))
        return 0

    def is_in_debugger(self, pid: int) -> bool:
        with suppress(Exception):
            return self.process(pid).status() == psutil.STATUS_TRACING_STOP
        return False

    def read(self, t: float, pids: dict[int, int]) -> dict[int, Usage]:
        if t >= self.next_slow_read:
            self.next_slow_read = t + SLOW_SENSORS_S
            self.temperature, self.clock = hottest(), clock_mhz()
        if t >= self.next_cpu_read:
            self.next_cpu_read = t + SHORTEST_CPU_READ_S
            with suppress(Exception):
                self.read_cpus(list(pids.values()))
        found = {}
        for engine, pid in pids.items():
            with suppress(Exception):
                if (usage := self.usage_of(t, pid)).memory_bytes:
                    found[engine] = self.gpus.extend(usage, pid) if self.gpus else usage
        return found

    def read_cpus(self, pids: list[int]) -> None:
        is_first, self.cpu_percent = not self.cpu_percent, {}
        for pid in (os.getpid(), *pids):
            with suppress(Exception):
                self.cpu_percent[pid] = self.process(pid).cpu_percent()
        each = psutil.cpu_percent(percpu=True)
        ours = allowed_cpus()
        # The list leaves out CPUs that are offline, and a container may show only its own.
        busy = sum(each[cpu] for cpu in ours) if max(ours) < len(each) else sum(each)
        others = busy - sum(self.cpu_percent.values()) - self.helpers_cpu_percent(pids)
        self.other_cpu_percent = 0.0 if is_first else round(max(0.0, others), 1)

    def helpers_cpu_percent(self, pids: list[int]) -> float:
        """What an engine has started is no other program."""
        known, self.helpers, percent = self.helpers, {}, 0.0
        for pid in pids:
            with suppress(Exception):
                for child in children_of(self.process(pid))[:MOST_HELPERS]:
                    self.helpers[child] = known.get(child) or psutil.Process(child)
                    percent += self.helpers[child].cpu_percent()
        return percent

    def usage_of(self, t: float, pid: int) -> Usage:
        sizes = memory_sizes(pid)
        with (process := self.process(pid)).oneshot():
            resident, children = process.memory_info().rss, children_of(process)
            # A driver may keep its state, and its leak, in a helper process.
            in_helpers = sum(allocated(memory_sizes(child)) for child in children[:MOST_HELPERS])
            return Usage(
                round(t, 2),
                resident,
                self.cpu_percent.get(pid, 0.0),
                process.num_threads(),
                getattr(process, "num_handles" if psutil.WINDOWS else "num_fds")(),
                self.other_cpu_percent,
                (allocated(sizes) or resident) + in_helpers,
                self.temperature,
                self.clock,
                address_space_bytes=sizes.get("VmSize"),
                mappings=count_mappings(pid),
                child_processes=len(children),
            )


def children_of(process: psutil.Process) -> list[int]:
    # psutil has to read every process on the machine, where Linux can list a thread's children.
    if lists := list(Path(f"/proc/{process.pid}/task").glob("*/children")):
        return [int(pid) for file in lists for pid in file.read_bytes().split()]
    return [child.pid for child in process.children()]


def hottest() -> float | None:
    with suppress(Exception):
        return max(one.current for group in psutil.sensors_temperatures().values() for one in group)
    return None


def clock_mhz() -> float | None:
    with suppress(Exception):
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
        "address_space_bytes",
        "mappings",
        "child_processes",
    )
    known = {name: [v for r in readings if (v := getattr(r, name)) is not None] for name in summed}
    return replace(readings[0], **{name: sum(values) for name, values in known.items() if values})
