"""Share the CPUs fairly among many threads whose calls are short.

Left alone, they starve each other: by the time that one wakes for the GIL, another has it again.
"""

import threading
from collections import deque

from stress.system.cpus import current_cpu, move_to

SHORT_CALL_MS = 20.0
THREADS_PER_CPU = 3  # up to here, the system's own scheduling is fair
ROUND_NS, SHORTEST_TURN_NS, LONGEST_TURN_NS = 400_000_000, 2_000_000, 20_000_000
ALL_AT_ONCE_EVERY = 16  # rounds
PATIENCE_S = 5.0


class Turns:
    """Threads run in the order in which they asked, one for each CPU."""

    def __init__(self, threads: int, cpus: tuple[int, ...], at_once: int) -> None:
        self.threads, self.cpus, self.free = threads, cpus, at_once
        self.turn_ns = max(SHORTEST_TURN_NS, min(LONGEST_TURN_NS, ROUND_NS * at_once // threads))
        self.lock = threading.Lock()
        self.waiting: deque[tuple[threading.Lock, int]] = deque()
        self.turns_ended = 0

    def join(self) -> None:
        with self.lock:
            self.free -= 1

    def leave(self) -> None:
        with self.lock:
            self.free += 1
            self.admit(everyone=False)

    def wait_for_next(self) -> None:
        (gate := threading.Lock()).acquire()
        with self.lock:
            self.waiting.append((gate, threading.get_native_id()))
            self.free += 1
            self.turns_ended += 1
            # Some faults need many calls in flight, so now and then every thread runs.
            self.admit(everyone=self.turns_ended % (ALL_AT_ONCE_EVERY * self.threads) == 0)
        while not gate.acquire(timeout=PATIENCE_S):  # stalled calls hold every CPU's turn
            with self.lock:
                self.admit(everyone=True)
        move_to(self.cpus)

    def admit(self, everyone: bool) -> None:
        while self.waiting and (everyone or self.free > 0):
            self.free -= 1
            gate, thread = self.waiting.popleft()
            # The system would often wake it on a busy CPU, and leave this one idle.
            if not everyone and (cpu := current_cpu()) is not None:
                move_to([cpu], thread)
            gate.release()
