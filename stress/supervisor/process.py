"""One engine process: its pipes, its log and its end."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import msgspec

from stress.runtime.environments import Interpreter
from stress.runtime.installed import without_source_places
from stress.schema.messages import Command, Event, Ready, Refused
from stress.system.processes import status_name

LOG_LINES = 2000  # enough for a stack dump of every thread
LINE_BYTES = 2000
DYING_S = 2.0
FATAL_SIGNALS = {"Segmentation fault": "SIGSEGV", "Aborted": "SIGABRT", "Bus error": "SIGBUS"}
FATAL_SIGNALS |= {"Illegal instruction": "SIGILL", "Floating point exception": "SIGFPE"}
FATAL_SIGNALS |= {"Floating-point exception": "SIGFPE"}
ENGINE_SCRIPT = Path(__file__).resolve().parents[1] / "engine" / "start.py"
# The runtime's own lines come first, and then those of its Python part.
LOADER_ERRORS = (r"\[E:onnxruntime.*Failed to load", r"Failed to (load|create)|^EP Error")
COLOURS = re.compile(r"\x1b\[[0-9;]*m")

Inbox = SimpleQueue[tuple["EngineProcess", Event | None] | None]  # an event of None: it has ended


class EngineProcess:
    def __init__(
        self, number: int, python: Interpreter, inbox: Inbox, on_log: Callable[[str], None]
    ) -> None:
        self.number = number
        self.log: deque[str] = deque(maxlen=LOG_LINES)
        self.alive, self.busy, self.greeted = True, False, False
        self.ready: Ready | None = None  # its workers wait for Go
        self.workers_started = False
        self.silent_s = 0.0  # since it last sent an event or changed a status
        self.dismissed = False  # we asked it to end, or ended it
        self.kill_at: float | None = None
        self.fatal_signal: str | None = None
        self.process = subprocess.Popen(
            [*python.command, "-u", ENGINE_SCRIPT, "stress.engine.process", *python.import_paths],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # numpy needs no threads there
        )
        self.log_reader = threading.Thread(target=self.read_log, args=(on_log,), daemon=True)
        self.log_reader.start()
        threading.Thread(target=self.read_events, args=(inbox,), daemon=True).start()

    def read_events(self, inbox: Inbox) -> None:
        assert self.process.stdout
        decoder = msgspec.json.Decoder(Event)
        with self.process.stdout as lines:
            for line in lines:
                try:
                    inbox.put((self, decoder.decode(line)))
                except msgspec.DecodeError as error:
                    if line.endswith(b"\n"):  # a crash may cut the last line short
                        inbox.put((self, Refused(f"the engine sent {line[:80]!r}: {error}")))
        self.process.wait()
        self.log_reader.join(1)
        inbox.put((self, None))

    def read_log(self, on_log: Callable[[str], None]) -> None:
        assert self.process.stderr
        with self.process.stderr as stream:
            for raw in iter(partial(stream.readline, LINE_BYTES), b""):
                line = COLOURS.sub("", raw.decode(errors="replace")).rstrip()
                self.log.append(line)
                on_log(line)
                if fatal := FATAL_SIGNALS.get(line.partition("Fatal Python error: ")[2]):
                    # Logging its native stack can deadlock a damaged process.
                    self.fatal_signal = fatal
                    timer = threading.Timer(DYING_S, self.process.kill)
                    timer.daemon = True
                    timer.start()

    def ending(self) -> str:
        """How it ended, as "SIGSEGV" or "status 3"."""
        return self.fatal_signal or status_name(self.process.returncode)

    def loader_error(self) -> str:
        """Once it has ended: why the runtime could not load a provider, which it only logs."""
        self.log_reader.join(1)
        found = (line for sign in LOADER_ERRORS for line in list(self.log) if re.search(sign, line))
        return without_source_places(next(found, ""))

    def send(self, command: Command) -> None:
        assert self.process.stdin
        with suppress(OSError, ValueError):  # its end arrives as an event
            self.process.stdin.write(msgspec.json.encode(command) + b"\n")
            self.process.stdin.flush()

    def dump_stacks(self, thread: int) -> None:
        """Have it log every thread's Python stack and, on Linux, this thread's native one."""
        if sys.platform != "win32" and self.process.poll() is None:
            # Linux gives a signal for a thread's id to that thread.
            ours = os.path.exists(f"/proc/{self.process.pid}/task/{thread}")
            with suppress(OSError):
                os.kill(thread if ours else self.process.pid, signal.SIGUSR1)
            time.sleep(0.2)

    def kill(self) -> None:
        assert self.process.stdin
        self.dismissed = True
        self.process.kill()
        # A process stuck inside a driver may never be reaped, and must not hold up the report.
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(2)
        with suppress(OSError):
            self.process.stdin.close()
