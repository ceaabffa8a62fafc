"""Tell a run that is still going from one that was killed, by what its folder holds."""

import os
import platform
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

LIVE = ".live"
SILENT_S = 15.0  # three times the longest wait between two lines of intervals.jsonl


class Writer(msgspec.Struct):
    host: str
    pid: int
    age_of_system_s: float  # when the process began, which tells it from a later one with its id


def writer(pid: int) -> Writer:
    began = psutil.Process(pid).create_time() - psutil.boot_time()
    return Writer(platform.node(), pid, began)


def mark_live(folder: Path) -> None:
    with suppress(OSError, psutil.Error):
        (folder / LIVE).write_bytes(msgspec.json.encode(writer(os.getpid())))


def is_live(folder: Path) -> bool:
    """Of a run on another machine, only the age of its last line can be seen."""
    with suppress(OSError, msgspec.DecodeError):
        known = msgspec.json.decode((folder / LIVE).read_bytes(), type=Writer)
        if known.host == platform.node():
            return is_running(known)
    with suppress(OSError):
        return time.time() - (folder / "intervals.jsonl").stat().st_mtime < SILENT_S
    return False


def is_running(known: Writer) -> bool:
    with suppress(psutil.Error, ValueError):
        is_same = abs(writer(known.pid).age_of_system_s - known.age_of_system_s) < 2
        return is_same and psutil.Process(known.pid).status() != psutil.STATUS_ZOMBIE
    return False
