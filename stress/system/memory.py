"""The machine's memory, and what a process holds of it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stress.system.cpus import libc
from stress.system.limits import cgroup_values

M_PERTURB = -6
FILLS = (0x3C, 0xC1)  # as floats, small and large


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


def memory_sizes(pid: int) -> dict[str, int]:
    """The kernel's own figures for a process, in bytes. Only Linux has them."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
        return {name: 1024 * int(kb) for name, kb in re.findall(r"(\w+):\s*(\d+) kB", status)}
    return {}


def allocated(sizes: dict[str, int]) -> int:
    """What a leak adds to. Mapped weights page in as they are used, and leaked pages swap out."""
    return sum(sizes.get(name, 0) for name in ("RssAnon", "RssShmem", "VmSwap"))


def count_mappings(pid: int) -> int | None:
    with suppress(OSError):
        return Path(f"/proc/{pid}/maps").read_bytes().count(b"\n")
    return None


def forget_peak(pid: int) -> None:
    with suppress(OSError):  # then the peak also covers choosing the samples
        Path(f"/proc/{pid}/clear_refs").write_text("5")


def release_freed_memory() -> None:
    """glibc keeps what a destroyed session freed, which would look like a leak."""
    if libc and hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


@contextmanager
def new_memory_filled_with(byte: int) -> Iterator[None]:
    """With glibc, what malloc hands out meanwhile holds this byte and not what lay there."""
    can_fill = libc and hasattr(libc, "mallopt")
    if libc and can_fill:
        libc.mallopt(M_PERTURB, byte ^ 0xFF)
    try:
        yield
    finally:
        if libc and can_fill:
            libc.mallopt(M_PERTURB, 0)


def resident_memory() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)
