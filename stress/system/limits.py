"""What this process may use of the machine: the CPUs that it is allowed, and container limits."""

import math
import os
from contextlib import suppress
from pathlib import Path

CAN_PIN = hasattr(os, "sched_setaffinity")


def allowed_cpus() -> tuple[int, ...]:
    return tuple(sorted(os.sched_getaffinity(0)) if CAN_PIN else range(os.cpu_count() or 1))


def cpu_budget() -> int:
    """How many threads can be busy at once."""
    quotas = [text.split() for text in cgroup_values("", "cpu.max")]
    periods = cgroup_values("cpu", "cpu.cfs_period_us")
    quotas += map(list, zip(cgroup_values("cpu", "cpu.cfs_quota_us"), periods, strict=False))
    shares = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return min([len(allowed_cpus()), *shares])


def cgroup_values(controller: str, file: str) -> list[str]:
    """A setting of this process's cgroup and of each one above it. Version 2 has no controller."""
    values = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(group.lstrip("/"))
                for folder in (own, *own.parents):
                    with suppress(OSError):
                        setting = Path("/sys/fs/cgroup", controller, folder, file)
                        values.append(setting.read_text().strip())
    return values
