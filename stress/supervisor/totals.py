"""The running totals of one model. Only `RunState` writes to them."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from stress.schema.audits import AuditInfo
from stress.schema.facts import Evidence, Failure, ModelInfo, Origin, Phase, SampleInfo, SessionInfo
from stress.schema.histogram import Histogram, merged
from stress.schema.messages import (
    Audited,
    Chosen,
    Described,
    Doubted,
    Explained,
    Failed,
    Interval,
    ModelEvent,
    Rechecked,
    Started,
    Trying,
    WorkerState,
)
from stress.schema.plan import Action, ModelPlan
from stress.schema.report import (
    ModelReport,
    Pacing,
    Point,
    Reloads,
    State,
    Usage,
    WorkerReport,
)
from stress.schema.series import Series
from stress.supervisor.generation import generation, shape_reports
from stress.verdict.failures import FailedCalls

RECENT_POINTS = 60
DISTURBED_SHARE = 0.1  # of the time
STATE_DURING: dict[Action, State] = {
    "choose": "loading",
    "load": "loading",
    "start": "baseline",
    "audit": "audit",
    "explain": "triage",
}
WORKER_STATES: tuple[WorkerState, ...] = ("running", "paused", "gave up", "done")  # first one wins


class SavedFailure(NamedTuple):
    """A failure that has a bundle, and what it takes to build its model's inputs again."""

    model: int
    failure: Failure
    guess: Origin | None  # the candidate that a crash or hang met while samples were chosen
    anchors: tuple[Origin, ...]
    blueprint: bytes


@dataclass
class WorkerTotals:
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


class ModelTotals:
    def __init__(self, plan: ModelPlan) -> None:
        self.plan = plan
        self.action: Action | None = None  # of the stage that it is in
        self.fate: State | None = None  # "hung" or "crashed"
        self.engine_gone = self.baselines_tried = self.was_only_audited = False
        self.versions: dict[str, str] = {}
        self.info: ModelInfo | None = None
        self.samples: SampleInfo | None = None
        self.session: SessionInfo | None = None
        self.evidence: Evidence | None = None
        self.audit: AuditInfo | None = None
        self.origins: tuple[Origin, ...] = ()
        self.trying: Origin | None = None
        self.unused_names: dict[str, str] = {}
        self.workers = [WorkerTotals() for _ in range(plan.workers)]
        self.checked = self.dropped = self.late = self.peak_memory = self.running_memory = 0
        self.is_loaded = False
        self.readings = self.crowded_readings = 0
        self.other_cpu_total = 0.0
        self.blueprint, self.new_inputs = b"", 0
        self.rechecked, self.recheck_shortfall = 0, ""
        self.invalid: Counter[str] = Counter()
        self.by_shape: dict[int, Histogram] = defaultdict(Histogram)
        self.first_tokens, self.prompt_checks_s = Histogram(), 0.0
        self.trends_judged: set[str] = set()
        self.doubts: dict[str, str] = {}
        self.counts: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self.failures: list[tuple[float, Failure]] = []
        self.fatal: list[tuple[Failure, Origin | None]] = []  # with the last sample tried
        self.service, self.loads, self.unloads = Histogram(), Histogram(), Histogram()
        self.window, self.window_failures = Histogram(), 0
        self.series: Series[Point] = Series()
        self.recent: deque[Point] = deque(maxlen=RECENT_POINTS)

    @property
    def state(self) -> State:
        if self.fate:
            return self.fate
        states = {worker.state for worker in self.workers}
        state: State = next((state for state in WORKER_STATES if state in states), "waiting")
        if self.baselines_tried and (self.errors or self.failures) and not self.session:
            state = "gave up"
        elif self.was_only_audited:
            state = "done"
        if self.engine_gone:
            return state if state in ("done", "gave up") else "stopped"
        return STATE_DURING.get(self.action, state) if self.action else state

    def begin(self, action: Action) -> None:
        self.action = action
        # Triage and the audit open sessions of its own, which are not the model's memory.
        self.is_loaded = action in ("load", "start", "run")

    def end(self, memory: int) -> None:
        if self.action in ("start", "run"):
            self.running_memory = max(self.running_memory, memory)
        self.is_loaded &= self.action != "run"
        self.action = None

    def take_peak(self, peak: int) -> None:
        if self.is_loaded:
            self.peak_memory = max(self.peak_memory, peak)

    def take_usage(self, usage: Usage, crowded: bool) -> None:
        if self.action == "run" and self.state in ("running", "waiting"):
            self.running_memory = max(self.running_memory, int(usage.memory_bytes))
            self.readings += 1
            self.crowded_readings += crowded
            self.other_cpu_total += usage.other_cpu_percent

    def take_fatal(self, failure: Failure) -> None:
        self.fate = "hung" if failure.kind == "hang" else "crashed"
        self.fatal.append((failure, self.trying))
        if failure.phase == Phase.INFERENCE.label:
            worker = self.workers[failure.worker]
            worker.unreported = max(0, failure.inference - 1 - worker.latency.count)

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
                self.unused_names, self.blueprint = event.unused_names, event.blueprint
            case Started():
                self.session = event.info
            case Failed():
                self.take_failure(event.failure, t)
            case Explained():
                self.evidence = event.evidence
            case Audited():
                self.audit = event.info
            case Rechecked():
                self.rechecked, self.recheck_shortfall = event.answers, event.shortfall
            case Doubted():
                self.doubts[event.reason] = event.remedy

    def take_failure(self, failure: Failure, t: float) -> None:
        for position, (since, known) in enumerate(self.failures):
            if replace(known, differences=failure.differences, cure=failure.cure) == failure:
                self.failures[position] = since, failure
                return
        self.failures.append((t, failure))

    def add(self, interval: Interval) -> None:
        self.counts.update(interval.failures)
        self.errors.update(interval.errors)
        self.window_failures += sum(interval.failures.values()) + sum(interval.errors.values())
        if interval.state is None:
            self.baselines_tried = True
        if interval.state is None or interval.extra:
            return
        worker = self.workers[interval.worker]
        worker.state, worker.backlog = interval.state, interval.backlog
        worker.seconds += interval.seconds
        worker.window_seconds += interval.seconds
        worker.window_inferences += interval.inferences
        self.checked += interval.checked
        self.dropped += interval.dropped
        self.late += interval.late
        self.prompt_checks_s += interval.prompt_checks_ns / 1e9
        self.invalid.update(interval.invalid)
        self.new_inputs += interval.new_inputs
        for shape, times in interval.by_shape.items():
            self.by_shape[shape].add(times)
        latency = interval.queued or interval.service
        for total, part in (
            (worker.latency, latency),
            (self.window, latency),
            (self.service, interval.queued and interval.service),
            (worker.reloads, interval.reloads),
            (self.first_tokens, interval.first_tokens),
            (self.loads, interval.loads),
            (self.unloads, interval.unloads),
        ):
            if part:
                total.add(part)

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

    def bundled(self, index: int) -> Iterator[SavedFailure]:
        kept = [(failure, None) for _, failure in self.failures if failure.bundle]
        for failure, tried in (*kept, *self.fatal):
            is_guess = failure.phase == Phase.CHOOSING_SAMPLES.label
            yield SavedFailure(
                index, failure, tried if is_guess else None, self.origins, self.blueprint
            )

    def failed_calls(self) -> FailedCalls:
        return FailedCalls(
            self.failures, self.counts, self.errors, self.evidence, self.invalid, self.doubts
        )

    def distinct_inputs(self) -> int:
        if not (self.samples and self.checked):
            return 0
        count = self.new_inputs + self.samples.distinct
        # Baselines are repeated where they are taken, but for the steps of slow episodes.
        return min(count, self.checked) if self.info and self.info.wiring else count

    def report(self) -> ModelReport:
        workers = tuple(worker.report() for worker in self.workers)
        histogram = merged(worker.latency for worker in self.workers)
        seconds = round(max(worker.seconds for worker in workers), 9)
        kept = Counter(failure.kind for _, failure in self.failures if not failure.invalid)
        decoded = self.session.decoded if self.session else None
        pacing = reloads = None
        if self.plan.rate or self.plan.burst or self.plan.queue_size:
            backlog = sum(worker.backlog for worker in self.workers)
            pacing = Pacing(
                self.plan.rate, self.service.summary(), self.dropped, backlog, self.late
            )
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
            peak_memory_bytes=max(self.peak_memory, self.running_memory),
            running_memory_bytes=self.running_memory,
            other_cpu_percent=round(self.other_cpu_total / (self.readings or 1), 1),
            disturbed=self.crowded_readings > DISTURBED_SHARE * self.readings,
            trends_judged=tuple(sorted(self.trends_judged)),
            pacing=pacing,
            reloads=reloads,
            workers=workers,
            runtime_version=self.versions.get("onnxruntime"),
            versions=self.versions,
            audit=self.audit,
            rechecked=self.rechecked,
            recheck_shortfall=self.recheck_shortfall,
            info=self.info,
            samples=self.samples,
            session=self.session,
            histogram=histogram,
            series=tuple(self.series.rows),
            distinct_inputs=self.distinct_inputs(),
            invalid_inputs=self.invalid.total(),
            shapes=shape_reports(self.by_shape, self.samples, decoded),
            generation=generation(
                decoded,
                self.by_shape,
                self.first_tokens,
                seconds - self.prompt_checks_s / len(workers),
                len(workers),
            )
            if decoded
            else None,
        )
