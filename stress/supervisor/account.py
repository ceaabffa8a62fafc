"""The running totals of one model."""

from collections import Counter, deque
from dataclasses import dataclass, field

from stress.facts import Evidence, Failure, ModelInfo, Origin, SampleInfo, SessionInfo
from stress.histogram import Histogram, merged
from stress.messages import (
    Chosen,
    Described,
    Explained,
    Failed,
    Interval,
    ModelEvent,
    Started,
    Trying,
    WorkerState,
)
from stress.plan import ModelPlan
from stress.results import Finding, ModelReport, Pacing, Point, Reloads, State, WorkerReport
from stress.supervisor.series import Series
from stress.verdict.failures import runtime_error, wrong_output

RECENT_POINTS = 60


@dataclass
class WorkerAccount:
    state: WorkerState | None = None
    seconds: float = 0.0
    backlog: int = 0
    unreported: int = 0  # inferences since its last interval, when the engine was lost
    latency: Histogram = field(default_factory=Histogram)
    reloads: Histogram = field(default_factory=Histogram)
    window_seconds: float = 0.0
    window_inferences: int = 0

    def report(self) -> WorkerReport:
        count, latency, reloads = self.latency.count, self.latency.summary(), self.reloads
        rate = count / self.seconds if self.seconds else 0.0
        count += self.unreported
        return WorkerReport(count, self.seconds, rate, latency, reloads.count, reloads.summary())


class Account:
    def __init__(self, plan: ModelPlan) -> None:
        self.plan = plan
        self.state: State = "waiting"
        self.info: ModelInfo | None = None
        self.samples: SampleInfo | None = None
        self.session: SessionInfo | None = None
        self.evidence: Evidence | None = None
        self.origins: tuple[Origin, ...] = ()
        self.trying: Origin | None = None
        self.unused_names: dict[str, str] = {}
        self.workers = [WorkerAccount() for _ in range(plan.workers)]
        self.checked = self.dropped = self.peak_memory = self.slowest_call_ns = 0
        self.counts: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self.failures: list[tuple[float, Failure]] = []
        self.service, self.loads, self.unloads = Histogram(), Histogram(), Histogram()
        self.window, self.window_failures = Histogram(), 0
        self.series: Series[Point] = Series()
        self.recent: deque[Point] = deque(maxlen=RECENT_POINTS)

    def take(self, event: ModelEvent, t: float) -> None:
        match event:
            case Interval():
                self.add(event)
            case Described():
                self.info = event.info
            case Trying():
                self.trying = event.origin
            case Chosen():
                self.samples, self.origins = event.info, event.origins
                self.unused_names = event.unused_names
            case Started():
                self.session = event.info
            case Failed():
                self.failures.append((t, event.failure))
            case Explained():
                self.evidence = event.evidence

    def add(self, interval: Interval) -> None:
        self.counts.update(interval.failures)
        self.errors.update(interval.errors)
        self.window_failures += sum(interval.failures.values()) + sum(interval.errors.values())
        if interval.state is None:
            return
        worker = self.workers[interval.worker]
        worker.state, worker.backlog = interval.state, interval.backlog
        worker.seconds += interval.seconds
        worker.window_seconds += interval.seconds
        worker.window_inferences += interval.inferences
        self.checked += interval.checked
        if interval.service:
            self.slowest_call_ns = max(self.slowest_call_ns, interval.service.max_ns)
        self.dropped += interval.dropped
        latency = interval.queued or interval.service
        for total, part in (
            (worker.latency, latency),
            (self.window, latency),
            (self.service, interval.queued and interval.service),
            (worker.reloads, interval.reloads),
            (self.loads, interval.loads),
            (self.unloads, interval.unloads),
        ):
            if part:
                total.add(part)
        states = {worker.state for worker in self.workers}
        if self.state not in ("hung", "crashed"):
            ranked: tuple[WorkerState, ...] = ("running", "paused", "gave up", "done")
            self.state = next(state for state in ranked if state in states)

    def close_window(self, t: float) -> None:
        """Turn what came in since the last point into the next one."""
        if not self.window.count:
            return
        timed = [worker for worker in self.workers if worker.window_seconds]
        rate = sum(worker.window_inferences / worker.window_seconds for worker in timed)
        p50, p99 = self.window.quantiles_ms(0.5, 0.99)
        worst = self.window.max_ns / 1e6
        point = Point(round(t, 2), round(rate, 3), p50, p99, worst, self.window_failures)
        self.series.add(point)
        self.recent.append(point)
        self.window, self.window_failures = Histogram(), 0
        for worker in self.workers:
            worker.window_seconds, worker.window_inferences = 0.0, 0

    def findings(self) -> list[Finding]:
        found = []
        for kind in ("mismatch", "reference", "nonfinite"):
            if kept := [(t, failure) for t, failure in self.failures if failure.kind == kind]:
                failures, count = [failure for _, failure in kept], self.counts[kind]
                found.append(
                    wrong_output(self.plan.name, failures, count, kept[0][0], self.evidence)
                )
        firsts = {f.text: (t, f) for t, f in self.failures if f.kind == "error"}
        for text in firsts | self.errors:
            t, first = firsts.get(text, (0.0, None))
            count, gave_up = max(1, self.errors[text]), self.state == "gave up"
            found.append(runtime_error(self.plan.name, text, count, t, first, gave_up))
        return found

    def report(self, trends_judged: tuple[str, ...]) -> ModelReport:
        workers = tuple(worker.report() for worker in self.workers)
        histogram = merged(worker.latency for worker in self.workers)
        seconds = round(max(worker.seconds for worker in workers), 9)
        kept = Counter(failure.kind for _, failure in self.failures)
        pacing = reloads = None
        if self.plan.rate or self.plan.burst or self.plan.queue_size:
            backlog = sum(worker.backlog for worker in self.workers)
            pacing = Pacing(self.plan.rate, self.service.summary(), self.dropped, backlog)
        if self.plan.reload_every:
            reloads = Reloads(self.loads.count, self.loads.summary(), self.unloads.summary())
        return ModelReport(
            self.plan.name,
            self.state,
            inferences=sum(worker.inferences for worker in workers),
            checked=self.checked,
            # A failure is sent at once; the interval that counts it can die with the engine.
            mismatches=max(self.counts["mismatch"], kept["mismatch"]),
            errors=max(self.errors.total(), kept["error"]),
            seconds=seconds,
            throughput_per_s=histogram.count / seconds if seconds else 0.0,
            latency_ms=workers[0].latency_ms if len(workers) == 1 else histogram.summary(),
            peak_memory_bytes=self.peak_memory,
            trends_judged=trends_judged,
            pacing=pacing,
            reloads=reloads,
            workers=workers,
            info=self.info,
            samples=self.samples,
            session=self.session,
            histogram=histogram,
            series=tuple(self.series.rows),
        )
