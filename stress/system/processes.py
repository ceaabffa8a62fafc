"""How a child process ends."""

import ctypes
import signal
import sys

PR_SET_PDEATHSIG = 1
SIGKILL = 9  # Windows has no name for it
WINDOWS_STATUSES = {
    0xC0000005: "an access violation",
    0xC0000017: "lack of memory",
    0xC000001D: "an illegal instruction",
    0xC0000094: "an integer division by zero",
    0xC0000095: "an integer overflow",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a missing DLL",
    0xC0000139: "a missing DLL entry point",
    0xC0000374: "heap corruption",
    0xC0000409: "an abort or a stack buffer overrun",
    0xE06D7363: "an uncaught C++ exception",
}


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, SIGKILL)


def status_name(status: int) -> str:
    if status in WINDOWS_STATUSES:
        return f"status {status:#X} ({WINDOWS_STATUSES[status]})".replace("0X", "0x")
    return next((each.name for each in signal.Signals if each == -status), f"status {status}")
