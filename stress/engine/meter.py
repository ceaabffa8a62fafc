"""What one worker has measured since it last reported."""

import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from msgspec.structs import replace

from stress.schema.histogram import BUCKET_BITS, Histogram
from stress.schema.messages import ENCODER, PROMPT, Interval
from stress.system.cpus import waited_for_cpu_ns
from stress.tensors.types import Array

SHIFT = 23 - BUCKET_BITS  # a float32's exponent and top mantissa bits are its bucket
CALLS_AT_ONCE = 4096  # whose times are kept one by one. More would make our own memory grow


class Meter:
    def __init__(self, decodes: bool = False) -> None:
        self.service, self.queued = array("q"), array("q")
        self.folded = Histogram(), Histogram()  # earlier times of those two
        self.loads, self.unloads, self.reloads = array("q"), array("q"), array("q")
        self.shapes = array("b")  # of each call in `service`, where there are several
        self.by_shape: dict[int, Histogram] = defaultdict(Histogram)
        self.first_tokens, self.encoder_ns = Histogram() if decodes else None, 0
        self.invalid: Counter[str] = Counter()
        self.new_inputs = self.pending = 0
        self.failures: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self.unchecked = self.turn_waits_ns = self.prompt_checks_ns = 0
        self.cpu_ns, self.waited_ns = 0, waited_for_cpu_ns()

    def restart_thread_clocks(self) -> tuple[int, int | None]:
        """Returns how long the calling thread has run, and waited for a CPU, since last time."""
        ran, waited = self.cpu_ns, self.waited_ns
        self.cpu_ns, self.waited_ns = time.thread_time_ns(), waited_for_cpu_ns()
        if waited is None or self.waited_ns is None:
            return self.cpu_ns - ran, None
        return self.cpu_ns - ran, self.waited_ns - waited

    def add_reload(self, unload_ns: int, load_ns: int) -> None:
        self.unloads.append(unload_ns)
        self.loads.append(load_ns)
        self.reloads.append(unload_ns + load_ns)

    def charge_wait(self, nanoseconds: int) -> None:
        """A wait for a turn counts into the last call, as one for a CPU would have."""
        if self.service and not self.queued:  # a request's latency has it already
            self.service[-1] += nanoseconds
            self.turn_waits_ns += nanoseconds

    def check_prompt(self, differs: Callable[[], object]) -> object:
        """A long prompt's outputs take long to check, which is no time between tokens."""
        started, found = time.perf_counter_ns(), differs()
        self.prompt_checks_ns += time.perf_counter_ns() - started
        return found

    def fold_if_full(self) -> None:
        if len(self.service) >= CALLS_AT_ONCE:
            self.fold(keep=2)  # `leave_out` looks at the last two

    def fold(self, keep: int) -> None:
        if self.shapes:
            count = len(self.service) - keep
            shapes, times = np.array(self.shapes[:count]), np.array(self.service[:count], np.int64)
            for shape in np.unique(shapes).tolist():
                self.by_shape[shape].add(fold(times[shapes == shape]) or Histogram())
            del self.shapes[:count]
            if self.first_tokens:  # an encoder's call comes right before its prompt's
                before = np.append(self.encoder_ns, times * (shapes == ENCODER))
                self.first_tokens.add(fold((times + before[:-1])[shapes == PROMPT]) or Histogram())
                self.encoder_ns = int(before[-1])
        for each, total in zip((self.service, self.queued), self.folded, strict=True):
            if folded := fold(each[: len(each) - keep]):
                total.add(folded)
                del each[: folded.count]

    def forget_calls(self) -> None:
        """Forget the calls but not their failures, as warm-up must."""
        for times in (
            self.service,
            self.queued,
            self.shapes,
            self.loads,
            self.unloads,
            self.reloads,
        ):
            del times[:]
        self.folded, self.unchecked = (Histogram(), Histogram()), 0
        self.by_shape, self.turn_waits_ns = defaultdict(Histogram), 0
        self.first_tokens = self.first_tokens and Histogram()
        self.prompt_checks_ns = 0

    @contextmanager
    def unmeasured(self) -> Iterator[None]:
        """The calls made meanwhile leave only their failures."""
        calls, counts = len(self.service), (self.unchecked, self.prompt_checks_ns)
        yield
        del self.service[calls:], self.shapes[calls:]
        self.unchecked, self.prompt_checks_ns = counts

    def leave_out(self, suspended_ns: int) -> None:
        """Take a suspension out of the last call, if that is the one that it fell in."""
        for times in (self.service, self.queued, self.reloads):
            if times and times[-1] > suspended_ns // 2:
                usual_ns = times[-2] if len(times) > 1 else 1000
                times[-1] = max(times[-1] - suspended_ns, usual_ns)

    def take(self, empty: Interval, checks_outputs: bool, pending: int) -> Interval:
        """Fill an interval in, and start again. `pending` outputs have yet to be compared."""
        cpu_ns, waited_ns = self.restart_thread_clocks()
        self.fold(keep=0)
        service, queued = self.folded
        checked = service.count - self.unchecked - (pending - self.pending)
        interval = replace(
            empty,
            cpu_ns=cpu_ns,
            waited_ns=waited_ns,
            turn_waits_ns=self.turn_waits_ns,
            inferences=service.count,
            checked=checked if checks_outputs else 0,
            new_inputs=self.new_inputs if checks_outputs else 0,
            invalid=dict(self.invalid),
            by_shape=dict(self.by_shape),
            first_tokens=self.first_tokens,
            prompt_checks_ns=self.prompt_checks_ns,
            failures=dict(self.failures),
            errors=dict(self.errors),
            service=service if service.count else None,
            queued=queued if queued.count else None,
            loads=fold(self.loads),
            unloads=fold(self.unloads),
            reloads=fold(self.reloads),
        )
        self.forget_calls()
        self.failures.clear()
        self.errors.clear()
        self.invalid.clear()
        self.new_inputs, self.pending = 0, pending
        return interval


def fold(nanoseconds: "array[int] | Array") -> Histogram | None:
    if not len(nanoseconds):
        return None
    times = np.frombuffer(nanoseconds, np.int64)
    buckets = np.maximum(times, 1 << BUCKET_BITS).astype(np.float32).view(np.int32) >> SHIFT
    lowest = buckets.min()
    counts = np.bincount(buckets - lowest)
    used = np.flatnonzero(counts)
    edges = ((used + lowest).astype(np.int32) << SHIFT).view(np.float32).astype(np.int64)
    by_edge = dict(zip(edges.tolist(), counts[used].tolist(), strict=True))
    return Histogram(by_edge, times.size, int(times.sum()), int(times.min()), int(times.max()))
