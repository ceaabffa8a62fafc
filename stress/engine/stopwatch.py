"""A worker's own time, in nanoseconds, without the stretches that must not count."""

from time import perf_counter_ns as now


class Stopwatch:
    def __init__(self, origin: int) -> None:
        self.origin = origin
        self.stopped_at: int | None = None

    def elapsed_at(self, moment: int) -> int:
        return (self.stopped_at or moment) - self.origin

    def stop(self) -> None:
        self.stopped_at = self.stopped_at or now()

    def resume(self) -> None:
        if self.stopped_at:
            self.origin, self.stopped_at = self.origin + now() - self.stopped_at, None

    def leave_out(self, nanoseconds: int) -> None:
        if not self.stopped_at:
            self.origin += nanoseconds
