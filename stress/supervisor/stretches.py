"""Cut a run into stretches of constant load, and keep the worst trend of each kind."""

from collections import Counter, defaultdict

from stress.schema.messages import Interval
from stress.schema.plan import Plan
from stress.schema.report import Finding, Usage
from stress.schema.series import Series
from stress.verdict import trends
from stress.verdict.trends import Pace, Stretch

WARN_LIVE_AFTER_S = 30.0


class Trends:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.running: set[tuple[int, int]] = set()
        self.found: dict[tuple[int, str], Finding] = {}
        self.judged: dict[int, set[str]] = defaultdict(set)
        self.begin(0.0)

    def begin(self, t: float) -> None:
        self.since = t
        self.paces: dict[int, Series[Pace]] = defaultdict(Series)
        self.usage: dict[int, Series[Usage]] = defaultdict(Series)
        self.inferences: Counter[int] = Counter()
        self.reloads: Counter[int] = Counter()

    def add(self, interval: Interval, t: float) -> None:
        if service := interval.service:
            (p50,) = service.quantiles_ms(0.5)
            self.paces[interval.model].add(Pace(t, p50, service.total_ns / service.count / 1e6))
            self.inferences[interval.model] += service.count
        self.reloads[interval.model] += interval.reloads.count if interval.reloads else 0
        worker = interval.model, interval.worker
        if interval.state and (interval.state == "running") != (worker in self.running):
            self.change(self.running ^ {worker}, t)

    def observe(self, usage: dict[int, Usage]) -> None:
        if self.running:
            for engine, reading in usage.items():
                self.usage[engine].add(reading)

    def change(self, running: set[tuple[int, int]], t: float) -> None:
        for key, finding in self.judge(t).items():
            if key not in self.found or self.found[key].severity == "warn":
                self.found[key] = finding
        self.running = running
        self.begin(t)

    def judge(self, t: float) -> dict[tuple[int, str], Finding]:
        found: dict[tuple[int, str], Finding] = {}
        if t - self.since < trends.DRIFT_MIN_S / 2:
            return found
        running = sorted({model for model, _ in self.running})
        for engine, series in self.usage.items():
            models = [model for model in running if self.plan.engine_of(model) == engine]
            stretch = Stretch(
                tuple(self.plan.models[model].name for model in models),
                t - self.since,
                sum(self.inferences[model] for model in models),
                sum(self.reloads[model] for model in models),
                series.rows,
            )
            if trends.can_judge_leaks(stretch):
                for model in models:
                    self.judged[model].add("leak")
                owner = models[0] if len(models) == 1 else -1
                found |= {(owner, k): leak for k, leak in trends.leaks(stretch, self.plan).items()}
        for model, paces in self.paces.items():
            if trends.can_judge_drift(paces.rows):
                self.judged[model].add("slowdown")
                usage, name = (
                    self.usage[self.plan.engine_of(model)].rows,
                    self.plan.models[model].name,
                )
                if drift := trends.slowdown(name, paces.rows, usage, self.plan):
                    found[model, "slowdown"] = drift
        return found

    def so_far(self, t: float) -> dict[tuple[int, str], Finding]:
        live = self.judge(t) if t - self.since > WARN_LIVE_AFTER_S else {}
        return {key: trends.so_far(finding) for key, finding in live.items()}
