"""Add up the time for which the process was stopped, as by Ctrl-Z.

SIGCONT stays blocked, so it is already pending when the first thread wakes. A handler would run
only after the workers had taken the stop for a stall.
"""

import signal
import sys
import threading
from time import perf_counter_ns as now

LATE_TICK_NS = 300_000_000


def hold_resume_signal() -> None:
    """Call this before any thread starts."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])


class Suspensions:
    def __init__(self) -> None:
        self.ticked, self.total_ns, self.lock = now(), 0, threading.Lock()

    def tick(self) -> None:
        with self.lock:
            moment = now()
            if sys.platform != "win32" and signal.SIGCONT in signal.sigpending():
                signal.sigwait([signal.SIGCONT])
                moment = now()
                if moment - self.ticked > LATE_TICK_NS:
                    self.total_ns += moment - self.ticked
            self.ticked = moment

    def total(self, moment: int) -> int:
        if moment - self.ticked > LATE_TICK_NS:
            self.tick()
        return self.total_ns
