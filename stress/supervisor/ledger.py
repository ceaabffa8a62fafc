"""Everything known about a run so far. It is told the time, and touches no process or file."""

from datetime import UTC, datetime

from msgspec.structs import replace

from stress.messages import Hello, Interval, ModelEvent
from stress.plan import Plan
from stress.results import (
    SCHEMA,
    Environment,
    Finding,
    Memory,
    ModelReport,
    Report,
    RequirementResult,
    Snapshot,
    Usage,
)
from stress.supervisor.account import Account
from stress.supervisor.series import Series, average
from stress.supervisor.stretch import Trends
from stress.verdict import limits
from stress.verdict.outcome import Ending, decide
from stress.verdict.trends import coarse, too_short

POINT_S = 1.0
LIVE_TRENDS_S = 10.0


class Ledger:
    def __init__(self, plan: Plan, environment: Environment, folder: str | None) -> None:
        self.plan, self.environment, self.folder = plan, environment, folder
        self.started = datetime.now(UTC).isoformat(timespec="seconds")
        self.accounts = [Account(model) for model in plan.models]
        self.trends = Trends(plan)
        self.incidents: list[Finding] = []  # crashes and hangs
        self.device_findings: list[Finding] = []
        self.live_trends: dict[tuple[int, str], Finding] = {}
        self.ending, self.memory, self.gil = Ending(), Memory(), True
        self.activity = "starting"
        self.legs: list[dict[str, float]] = []
        self.leg_starts: dict[str, tuple[int, float]] = {}
        self.usage: Series[Usage] = Series()
        self.readings: list[Usage] = []
        self.latest: Usage | None = None
        self.next_point = self.next_live_trends = 0.0

    def take(self, event: Hello | ModelEvent, t: float) -> None:
        if isinstance(event, Hello):
            versions = self.environment.versions | event.versions
            self.environment, self.gil = replace(self.environment, versions=versions), event.gil
            return
        self.accounts[event.model].take(event, t)
        if isinstance(event, Interval):
            self.trends.add(event, t)

    def observe(self, t: float, usage: dict[int, Usage]) -> None:
        """Take each engine's readings, and close a point on the charts when one is due."""
        self.trends.observe(usage)
        for index, account in enumerate(self.accounts):
            if account.state == "running" and (reading := usage.get(self.plan.engine_of(index))):
                account.peak_memory = max(account.peak_memory, int(reading.memory_bytes))
        if usage:
            self.readings.append(total(list(usage.values())))
        if t >= self.next_point:
            self.close_point(t)
        if t >= self.next_live_trends:
            self.live_trends, self.next_live_trends = self.trends.so_far(t), t + LIVE_TRENDS_S

    def close_point(self, t: float) -> None:
        self.next_point = t + POINT_S - 0.05
        for account in self.accounts:
            account.close_window(t)
        if self.readings:
            self.latest, self.readings = average(self.readings), []
            self.usage.add(self.latest)

    def close_leg(self, models: list[int]) -> None:
        """Note what these models did in the step that has just ended."""
        leg = {}
        for account in map(self.accounts.__getitem__, models):
            now = account.report(())
            count, seconds = self.leg_starts.get(now.name, (0, 0.0))
            self.leg_starts[now.name] = now.inferences, now.seconds
            leg[now.name] = (now.inferences - count) / (now.seconds - seconds or 1)
        self.legs.append(leg)

    def lose(self, models: list[int], t: float) -> None:
        """These models' engine is gone."""
        self.trends.change({lane for lane in self.trends.running if lane[0] not in models}, t)
        for account in map(self.accounts.__getitem__, models):
            if account.state not in ("done", "gave up", "hung", "crashed"):
                account.state = "stopped"

    def close(self, t: float) -> None:
        self.lose(list(range(len(self.accounts))), t)
        self.close_point(t)
        self.live_trends, self.ending.over, self.activity = {}, True, "finished"

    def report(self, t: float) -> Report:
        plan, judged = self.plan, self.trends.judged
        models = tuple(a.report(tuple(sorted(judged[i]))) for i, a in enumerate(self.accounts))
        findings = [finding for account in self.accounts for finding in account.findings()]
        findings += (
            *self.incidents,
            *self.device_findings,
            *(self.live_trends | self.trends.found).values(),
        )
        findings += filter(None, map(limits.weak_baseline, models))
        requirements: list[RequirementResult] = []
        notes: list[str] = []
        if self.ending.over and not self.ending.refusal:
            for wanted, model in zip(plan.models, models, strict=True):
                requirements += (limits.judge_requirement(r, model) for r in wanted.requirements)
                findings += filter(None, [limits.rate_not_held(wanted, model, t)])
            findings += (
                limits.unmet(r, t) for r in requirements if r.observed is not None and not r.met
            )
            findings += filter(None, [limits.little_overlap(plan, models, t)])
            findings += limits.weak_replay(plan, models[0])
            notes += filter(None, [limits.harness_note(plan, models, self.gil)])
        findings.sort(key=lambda finding: (finding.severity, finding.time_s))
        outcome = decide(plan, models, findings, self.ending)
        if outcome.verdict == "pass" and not plan.replay:
            notes += filter(None, [too_short(models), coarse(models, plan)])
        if self.ending.refusal and outcome.verdict == "fail":
            notes.append(f"The run could not go on: {self.ending.refusal}")
        return Report(
            SCHEMA,
            outcome.verdict,
            outcome.exit_code,
            outcome.reason,
            complete=self.ending.over,
            seed=plan.seed,
            started=self.started,
            seconds=round(t, 3),
            models=models,
            findings=tuple(findings),
            environment=self.environment,
            plan=plan,
            folder=self.folder,
            stopped_by=self.ending.signal,
            requirements=tuple(requirements),
            notes=tuple(notes),
            memory=self.memory,
            usage=tuple(self.usage.rows),
            legs=tuple(self.legs),
        )

    def snapshot(self, t: float) -> Snapshot:
        report = self.report(t)
        recent = tuple(tuple(account.recent) for account in self.accounts)
        done, left_s = progress(self.plan, report.models)
        return Snapshot(report, recent, self.latest, done, left_s, self.activity)


def total(readings: list[Usage]) -> Usage:
    """All engines together. The machine's own sensors read the same for each."""
    summed = (
        "memory_bytes",
        "allocated_bytes",
        "cpu_percent",
        "threads",
        "open_files",
        "gpu_memory_bytes",
    )
    known = {name: [v for r in readings if (v := getattr(r, name)) is not None] for name in summed}
    return replace(readings[0], **{name: sum(values) for name, values in known.items() if values})


def progress(plan: Plan, models: tuple[ModelReport, ...]) -> tuple[float | None, float | None]:
    """The share of the run that is done, and the seconds left."""
    if not plan.bounded:
        return None, None
    shares, lefts = [], []
    for model in models:
        share = model.inferences / plan.count if plan.count else 0.0
        share = min(1.0, max(share, model.seconds / plan.duration_s if plan.duration_s else 0.0))
        ended = model.state in ("done", "stopped", "gave up", "hung", "crashed", "lost")
        shares.append(1.0 if ended else share)
        lefts.append(
            0.0 if ended else model.seconds * (1 / share - 1) if share else plan.duration_s
        )
    known = [left for left in lefts if left is not None]
    if plan.schedule == "ordered":
        return sum(shares) / len(shares), sum(known) if known == lefts else None
    return min(shares), max(known) if known == lefts else None
