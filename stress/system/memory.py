"""The machine's memory, and what a process holds of it."""

import re
from contextlib import suppress
from pathlib import Path

from stress.system.cpus import libc
from stress.system.limits import cgroup_values


def available_memory() -> int:
    import psutil

    limits = cgroup_values("", "memory.max") + cgroup_values("memory", "memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *(int(n) for n in limits if n.isdigit())])


def oom_kills() -> int:
    """How many processes the kernel has killed for memory since boot; 0 where it does not say."""
    with suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def allocated(pid: int) -> int:
    """What a leak adds to. Mapped weights page in as they are used, and leaked pages swap out."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_bytes()
        return 1024 * sum(map(int, re.findall(rb"(?:RssAnon|RssShmem|VmSwap):\s*(\d+)", status)))
    return 0


def release_freed_memory() -> None:
    """glibc keeps what a destroyed session freed, which would look like a leak."""
    if libc and hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
