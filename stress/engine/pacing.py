"""When requests fall due. Pure in the time that it is given, which is in nanoseconds."""

from collections import deque

import numpy as np

DEFAULT_QUEUE_SIZE = 10_000


class RequestQueue:
    """A bounded queue of one worker's requests, each known by the time that it was due."""

    def __init__(
        self, rate: float | None, burst: int, size: int | None, poisson: np.random.Generator | None
    ) -> None:
        self.burst, self.poisson = burst, poisson
        self.size = size or (max(DEFAULT_QUEUE_SIZE, burst) if rate else burst)
        self.gap = burst * 1e9 / rate if rate else None
        self.waiting: deque[int] = deque()
        self.next_due = 0.0
        self.unsubmitted = 0
        self.dropped = 0

    def take(self, now: int) -> int | None:
        """The due time of the next request, or None if none is due by `now`."""
        self.admit(now)
        return self.waiting.popleft() if self.waiting else None

    def admit(self, now: int) -> None:
        if self.gap is None:
            self.top_up(now)
            return
        while self.next_due <= now:
            room = self.size - len(self.waiting)
            bursts = 1
            if not room:  # all that fell due are lost: count them without visiting each
                late = (now - self.next_due) / self.gap
                bursts += int(self.poisson.poisson(late) if self.poisson else late)
            taken = min(room, self.burst)
            self.waiting.extend([int(self.next_due)] * taken)
            self.dropped += bursts * self.burst - taken
            if self.poisson:
                self.next_due = (self.next_due if room else now) + self.poisson.exponential(
                    self.gap
                )
            else:
                self.next_due += bursts * self.gap

    def top_up(self, now: int) -> None:
        """With no rate, the submitter waits for room, so nothing is dropped."""
        while (room := self.size - len(self.waiting)) >= (
            part := min(self.unsubmitted or self.burst, self.size)
        ) and room:
            self.waiting.extend([now] * part)
            self.unsubmitted = (self.unsubmitted or self.burst) - part
