"""Read the stack dumps in an engine's log."""

import re
from itertools import dropwhile, takewhile

from stress.system.status import thread_key

DUMP_START = re.compile(
    r"(Fatal Python error|Windows fatal exception|Stack \(most|(Current t|T)hread 0x)"
)
THREAD = re.compile(r"(Current t|T)hread (0x[0-9a-f]+)")
SIGNALLED = re.compile(r"(Current|Native stack of) thread (0x[0-9a-f]+)(:| .*:)$")
NATIVE_FRAME = re.compile(r"\[0x[0-9a-f]+\]$")
INTERPRETER = re.compile(r"(lib)?python")
HANDLERS = re.compile(r"(lib)?python|_ctypes|libffi|libc\.so|\[?$")
LOG_LINES_KEPT = 20
STACK_DEPTH = 8


def last_words(log: list[str]) -> tuple[str, ...]:
    """What the runtime printed before the first dump."""
    before = takewhile(lambda line: not DUMP_START.match(line), log)
    return tuple(line for line in before if line)[-LOG_LINES_KEPT:]


def signalled_thread(log: list[str]) -> int | None:
    return next(
        (thread_key(int(found[2], 16)) for found in map(SIGNALLED.match, log) if found), None
    )


def stack_of(thread: int | None, log: list[str]) -> str:
    """The last native stack in the log, or else the Python stack of this thread."""
    native: list[str] = []
    python: dict[int, list[str]] = {}
    lines: list[str] = []
    for line in log:
        if match := THREAD.match(line):
            lines = python[thread_key(int(match[2], 16))] = []
        elif line.startswith("Native stack"):
            lines = native = []
        elif line.startswith("  ") or NATIVE_FRAME.search(line):
            lines.append(line.strip())
    # Above the fault lie the signal handlers, and below it the interpreter.
    frames = [NATIVE_FRAME.sub("", frame.rpartition("/")[2]) for frame in native]
    inner = list(takewhile(lambda f: not INTERPRETER.match(f), dropwhile(HANDLERS.match, frames)))
    return "\n".join((inner or python.get(thread or 0, []))[:STACK_DEPTH])
