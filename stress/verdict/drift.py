"""Hold each window of a model's calls to the best before it, in memory that does not grow.

A busy machine must not pass for a slow model. So the best window counts without the time that its
thread surely waited for a CPU, and a later one without all the time that it may have.
"""

import sys
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from stress.schema.histogram import Histogram
from stress.schema.messages import Interval
from stress.schema.plan import ModelPlan, Plan
from stress.schema.report import ModelReport

WINDOW_S = 0.24
TAIL_CALLS = 300  # in a window, for its p99 to mean something
CONFIRM_S = 3.0  # a spell must last this long, and three windows, to count as a slowdown
RECOVERED_S = 1.0
# Calls can take this much longer in any run: for cold caches after a sleep, and for threads that
# hand work or the GIL to each other.
PACED_SLACK_MS, SHARED_SLACK_MS, TAIL_SLACK_MS = 0.1, 0.01, 0.05
# What other programs can cost even so: shared caches, and a pool's threads waiting for each other.
CROWDED_FACTOR, CROWDED_POOL_FACTOR = 1.5, 3.0
MOST_RIVALS = 4
FEWEST_WINDOWS = 5  # for a run to count as judged
UNEVEN_CALLS = 32
TIME_SLICE_NS = 2_000_000  # the fastest of some calls that are this short has hardly waited
EPISODES_PER_WINDOW = 2  # a step takes longer as its cache grows, which is no slowdown
QUANTILES = {"median": 0.5, "p99": 0.99}


def calls_per_window(plan: Plan, model: ModelReport) -> int:
    """Enough that a window cannot hold only the cheap calls."""
    session, samples, wiring = model.session, model.samples, model.info and model.info.wiring
    if not (session and samples and (session.uneven or session.decoded)):
        # On a shared device, one call slips between another worker's and the next queues.
        return UNEVEN_CALLS if model.device and plan.threads_at_once > 1 else 1
    uneven = max(UNEVEN_CALLS, 2 * samples.count)
    if not wiring:
        return uneven
    has_sizes = len({fill.shape for recipe in samples.recipes for fill in recipe[:1]}) > 1
    return (uneven if has_sizes else EPISODES_PER_WINDOW) * wiring.steps


@dataclass
class Window:
    times: Histogram = field(default_factory=Histogram)
    seconds: float = 0.0
    waiting_ns: float = 0.0  # the most that it can have been
    sure_waiting_ns: float = 0.0  # and the least
    fewest_workers: int = sys.maxsize  # that ran in the whole plan meanwhile
    most_workers: int = 0
    crowded: bool = False

    def measured_ms(self, measure: str) -> float:
        if measure == "mean":
            return (self.times.total_ns - self.sure_waiting_ns) / 1e6 / self.times.count
        return self.times.quantiles_ms(QUANTILES[measure])[0]

    def own_ms(self, measure: str) -> float:
        """The least that it can have been, if all the waiting fell on the calls that decide it."""
        waiting_ms, calls = self.waiting_ns / 1e6, self.times.count
        if measure == "mean":
            return (self.times.total_ns / 1e6 - waiting_ms) / calls
        return self.measured_ms(measure) - waiting_ms / (calls * (1 - QUANTILES[measure]))


class Slowness(NamedTuple):
    """One window against the best."""

    ratio: float
    measure: str
    best_ms: float
    now_ms: float
    seconds: float
    crowded: bool
    calls: str


@dataclass
class Spell:
    """A time in which windows were slower than a threshold, with no long break."""

    began: float
    typical: Slowness  # of its recent slow windows
    last_slow_at: float = 0.0
    age_s: float = 0.0  # to which one stalled window adds a second at most
    slow_windows: int = 0
    clean_s: float = 0.0
    recent: deque[Slowness] = field(default_factory=deque)
    was_confirmed: bool = False

    @property
    def is_mature(self) -> bool:
        return self.age_s >= CONFIRM_S and self.slow_windows >= 3

    @property
    def recent_ratio(self) -> float:
        """Weighted as throughput is, so that stalls count for the time that they take."""
        return sum(s.seconds for s in self.recent) / sum(s.seconds / s.ratio for s in self.recent)


class Spells:
    def __init__(self, threshold: float, shortest_windows: int) -> None:
        self.threshold, self.shortest_windows = threshold, shortest_windows
        self.open: Spell | None = None
        self.worst_ended: Spell | None = None
        self.ended = 0

    @property
    def confirmed(self) -> Spell | None:
        spell = self.open
        return spell if spell and spell.is_mature and spell.recent_ratio >= self.threshold else None

    @property
    def is_undecided(self) -> bool:
        return self.open is not None and (not self.open.is_mature or self.open.clean_s > 0)

    def add(self, seen: Slowness, t: float) -> None:
        is_slow = seen.ratio >= self.threshold
        if not (spell := self.open):
            if not is_slow:
                return
            spell = self.open = Spell(max(0.0, t - seen.seconds), seen)
        spell.age_s += min(seen.seconds, 1.0)
        spell.recent.append(seen)
        while (
            len(spell.recent) > 3 and sum(min(s.seconds, 1) for s in spell.recent) > CONFIRM_S + 1
        ):
            spell.recent.popleft()
        spell.clean_s = 0.0 if is_slow else spell.clean_s + seen.seconds
        if is_slow:
            slow = sorted(each for each in spell.recent if each.ratio >= self.threshold)
            spell.typical, spell.last_slow_at = slow[(len(slow) - 1) // 2], t
            spell.slow_windows += 1
        spell.was_confirmed |= self.confirmed is spell
        if spell.clean_s >= RECOVERED_S:
            self.end(spell)

    def end(self, spell: Spell) -> None:
        self.open = None
        if spell.was_confirmed or spell.slow_windows >= self.shortest_windows:
            self.ended += 1
            if not self.worst_ended or spell.slow_windows > self.worst_ended.slow_windows:
                self.worst_ended = spell


class Drift:
    """Follows some measures of one model's speed, in windows of at least `fewest_calls`."""

    def __init__(
        self,
        plan: Plan,
        model: ModelPlan,
        has_pool: bool,
        fewest_calls: int,
        tail: bool = False,
        calls: str = "call",
    ) -> None:
        self.workers, self.is_paced = model.workers, bool(model.rate)
        self.on_device, self.fewest_calls, self.calls = model.on_device, fewest_calls, calls
        self.measures = ("p99", "mean", "median") if tail else ("mean", "median")
        threads = plan.threads_beside(plan.models.index(model))
        self.rivals = min(threads - 1, MOST_RIVALS)  # for the GIL
        shares = self.rivals > 0 or has_pool
        self.slack_ms = PACED_SLACK_MS * self.is_paced + SHARED_SLACK_MS * shares
        self.crowded_factor = CROWDED_POOL_FACTOR if has_pool else CROWDED_FACTOR
        self.severe, self.mild = (
            Spells(plan.slowdown_fail, 2),
            Spells(plan.slowdown_warn, sys.maxsize),
        )
        self.window = Window()
        self.best: dict[int, dict[str, float]] = {}  # by the number of workers that ran
        self.previous: dict[str, float] | None = None
        self.windows = 0

    def add(self, interval: Interval, t: float, running: int, crowded: bool) -> None:
        window = self.window
        window.seconds += interval.seconds / self.workers
        if not interval.service:
            return
        window.times.add(interval.service)
        window.waiting_ns += waiting_ns(interval, interval.service.total_ns, self.rivals)
        if not self.on_device:  # a device works on while the thread waits
            window.sure_waiting_ns += sure_waiting_ns(interval, interval.service)
        window.fewest_workers = min(window.fewest_workers, running)
        window.most_workers = max(window.most_workers, running)
        window.crowded |= crowded
        if window.seconds >= WINDOW_S and window.times.count >= self.fewest_calls:
            self.window = Window()
            self.judge(window, t)
            self.remember(window)

    def judge(self, window: Window, t: float) -> None:
        # A time that was reached in more company can be expected in less, and not the other way.
        known = [best for workers, best in self.best.items() if workers >= window.most_workers]
        if not known:
            return
        self.windows += 1
        best = {measure: min(each[measure] for each in known) for measure in self.measures}
        seen = self.slowness(window, best)
        if window.crowded:
            seen = seen._replace(ratio=seen.ratio / self.crowded_factor)
        self.severe.add(seen, t)
        self.mild.add(seen, t)

    def slowness(self, window: Window, best: dict[str, float]) -> Slowness:
        own = {measure: window.own_ms(measure) for measure in self.measures}
        ratios = {m: max(1.0, own[m] / (best[m] + self.slack_ms)) for m in ("mean", "median")}
        # Where samples differ in cost the median can jump between them; the mean cannot.
        ratios["median"] = min(ratios["median"], ratios["mean"] ** 2)
        measure = "median" if ratios["median"] >= 0.9 * ratios["mean"] else "mean"
        ratio = max(ratios.values())
        if "p99" in own:
            # Any machine has a few slow calls. These count once they take a tenth of the time.
            skew = own["mean"] / window.measured_ms("median") * best["median"] / best["mean"]
            tail = own["p99"] / (best["p99"] + TAIL_SLACK_MS + 5 * self.slack_ms)
            measure, ratio = "p99", max(1.0, tail) if skew >= 1.1 else 1.0
        best_ms, now_ms = best[measure], window.measured_ms(measure)
        return Slowness(ratio, measure, best_ms, now_ms, window.seconds, window.crowded, self.calls)

    def remember(self, window: Window) -> None:
        level = {measure: max(1e-6, window.measured_ms(measure)) for measure in self.measures}
        previous, self.previous = self.previous, level
        if self.is_paced:  # a window in which it catches up has warm caches, so take two
            if not previous:
                return
            level = {measure: max(level[measure], previous[measure]) for measure in level}
        best = self.best.setdefault(window.fewest_workers, dict(level))
        best |= {measure: min(best[measure], level[measure]) for measure in level}


def sure_waiting_ns(interval: Interval, calls: Histogram) -> int:
    """The best is the lowest of many windows, so one that has too much taken out would set it.

    The CPU time can be an estimate, or come from a coarse clock. The fastest call is measured.
    """
    least_ns = max(interval.cpu_ns, calls.count * min(calls.min_ns, TIME_SLICE_NS))
    return max(0, min(waiting_ns(interval, calls.total_ns, 0), calls.total_ns - least_ns))


def waiting_ns(interval: Interval, in_calls_ns: int, rivals: int) -> int:
    """The part of an interval's calls that the model cannot be blamed for."""
    off_cpu_ns = max(0, in_calls_ns - interval.cpu_ns)
    if interval.waited_ns is None:
        return off_cpu_ns
    # A rival that waits for a CPU may hold the GIL meanwhile, which looks like sleep here.
    waits_ns = min(off_cpu_ns, interval.turn_waits_ns + interval.waited_ns * (1 + rivals))
    # The CPU time of long checks hides the calls' waits, so give them at least their share.
    share = min(1.0, in_calls_ns / max(1.0, interval.seconds * 1e9))
    return max(waits_ns, int(interval.waited_ns * share))
