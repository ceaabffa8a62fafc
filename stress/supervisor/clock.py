"""A run's time, which stands still while the supervisor is suspended."""

import time

TICK_S = 0.25
LONGEST_TICK_S = 1.0  # a longer one means that we were suspended, and the engines with us


class Clock:
    def __init__(self) -> None:
        self.last_tick = time.monotonic(), 0.0  # as one value, since other threads read it

    @property
    def t(self) -> float:
        moment, t = self.last_tick
        return t + min(time.monotonic() - moment, LONGEST_TICK_S)

    def until_tick(self) -> float:
        return max(0.0, self.last_tick[0] + TICK_S - time.monotonic())

    def tick(self) -> float:
        """Returns the seconds since the last tick."""
        before, t = self.last_tick[1], self.t
        self.last_tick = time.monotonic(), t
        return t - before
