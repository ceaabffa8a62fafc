"""A run's time, which stands still while the supervisor is suspended."""

import math
import time

TICK_S = 0.25
LONGEST_TICK_S = 1.0  # a longer one means that we were suspended, and the engines with us


class Clock:
    def __init__(self) -> None:
        self.last_tick = time.monotonic(), 0.0  # as one value, since other threads read it
        self.last_suspension = -math.inf, 0.0  # when it ended, and how long it was

    @property
    def t(self) -> float:
        moment, t = self.last_tick
        return t + min(time.monotonic() - moment, LONGEST_TICK_S)

    def until_tick(self) -> float:
        return max(0.0, self.last_tick[0] + TICK_S - time.monotonic())

    def tick(self) -> float:
        """Returns the seconds since the last tick for which the engines surely could run too."""
        (moment, before), t = self.last_tick, self.t
        self.last_tick = time.monotonic(), t
        if (away := self.last_tick[0] - moment) > 2 * TICK_S:
            self.last_suspension = t, away
        return min(t - before, 2 * TICK_S)

    def suspension_within(self, seconds: float) -> float:
        """How long we were suspended during a call that has just taken this long."""
        ended, length = self.last_suspension
        return length if self.t - ended < 2 and seconds > length - 2 * TICK_S else 0.0
