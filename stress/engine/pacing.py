"""When requests fall due. It is told the time, in nanoseconds, and never reads a clock."""

from collections import deque

import numpy as np

from stress.schema.plan import ModelPlan, Plan

DEFAULT_QUEUE_SIZE = 10_000
LATE_NS = 100_000_000
POISSON_BURSTS = 5  # random arrivals bunch up, so a queue that keeps pace is at times this long


class TimedQueue:
    """A worker's requests at a fixed rate, each known by the time that it was due."""

    def __init__(
        self,
        rate: float,
        burst: int,
        size: int | None,
        poisson: np.random.Generator | None,
        call_ns: float = 0.0,
    ) -> None:
        self.burst, self.poisson = burst, poisson
        self.size = size or max(DEFAULT_QUEUE_SIZE, burst)
        self.gap = burst * 1e9 / rate  # between bursts, on average
        self.waiting: deque[int] = deque()
        self.next_due = 0.0
        self.dropped = self.late = 0
        self.call_ns = min(call_ns, 1e9 / rate)  # allowed for each request that is ahead
        self.patience = LATE_NS + (POISSON_BURSTS * burst * self.call_ns if poisson else 0)
        self.last_taken, self.place_in_burst = -1, 0

    def take(self, now: int) -> int | None:
        """The due time of the next request, or None if none is due by `now`."""
        self.admit(now)
        if not self.waiting:
            return None
        due = self.waiting.popleft()
        self.late += self.is_late(due, now)
        return due

    def count_overdue(self, now: int) -> int:
        """At the end: the requests that were never served, and had waited too long already."""
        return sum(self.is_late(due, now) for due in self.waiting)

    def is_late(self, due: int, now: int) -> bool:
        """Ask in order. A request may also wait for those before it in its own burst."""
        self.place_in_burst = self.place_in_burst + 1 if due == self.last_taken else 0
        self.last_taken = due
        return now - due > self.patience + self.call_ns * self.place_in_burst

    def admit(self, now: int) -> None:
        while self.next_due <= now:
            if room := self.size - len(self.waiting):
                admitted = min(room, self.burst)
                self.waiting.extend([int(self.next_due)] * admitted)
                self.dropped += self.burst - admitted
                self.next_due += self.poisson.exponential(self.gap) if self.poisson else self.gap
            else:
                self.drop_until(now)

    def drop_until(self, now: int) -> None:
        """Count the bursts that met a full queue without visiting each: there can be billions."""
        gaps_passed = (now - self.next_due) / self.gap
        if self.poisson:
            bursts = 1 + int(self.poisson.poisson(gaps_passed))
            self.next_due = now + self.poisson.exponential(self.gap)
        else:
            bursts = 1 + int(gaps_passed)
            self.next_due += bursts * self.gap
        self.dropped += bursts * self.burst


class FullQueue:
    """A worker's requests with no rate. The submitter waits for room, so nothing is dropped."""

    def __init__(self, burst: int, size: int | None) -> None:
        self.burst, self.size = burst, size or burst
        self.waiting: deque[int] = deque()
        self.left_in_burst = burst

    def take(self, now: int) -> int:
        # A burst that is larger than the queue goes in one queue's worth at a time.
        while (part := min(self.left_in_burst, self.size)) <= self.size - len(self.waiting):
            self.waiting.extend([now] * part)
            self.left_in_burst = self.left_in_burst - part or self.burst
        return self.waiting.popleft()


def request_queue(
    plan: Plan, model: ModelPlan, worker: int, seed: list[int], solo_ms: float
) -> TimedQueue | FullQueue | None:
    if not model.rate:
        is_queued = model.burst or model.queue_size
        return FullQueue(model.burst or 1, model.queue_size) if is_queued else None
    # A worker's share of the rate follows its share of the count, so that all end together.
    share = plan.share(model.workers, worker) / plan.count if plan.count else 1 / model.workers
    if not share:
        return None
    poisson = np.random.default_rng([*seed, worker, 1]) if model.arrivals == "poisson" else None
    queue = TimedQueue(
        model.rate * share, model.burst or 1, model.queue_size, poisson, 1.25e6 * solo_ms
    )
    # Workers start spread over one gap, or their requests would come as a burst.
    queue.next_due = queue.gap * worker / model.workers
    return queue
