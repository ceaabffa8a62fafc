"""Merge the hosts' snapshots into one. It is told what happened, and knows nothing of Dask."""

from collections import deque
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from stress.histogram import merged
from stress.plan import Plan
from stress.results import (
    SCHEMA,
    Environment,
    Finding,
    HostReport,
    ModelReport,
    Point,
    Report,
    Snapshot,
    Usage,
)
from stress.supervisor.account import RECENT_POINTS
from stress.supervisor.ledger import total
from stress.supervisor.series import CAPACITY, Series
from stress.units import counted
from stress.verdict import hosts
from stress.verdict.outcome import Ending, decide

POINTS_IN_ALL = 40_000


class Member:
    def __init__(self, name: str, models: int, points: int) -> None:
        self.name = name
        self.latest: Snapshot | None = None
        self.finished = False
        self.loss: Finding | None = None
        self.recent: list[deque[Point]] = [
            deque(maxlen=min(points, RECENT_POINTS)) for _ in range(models)
        ]
        self.series: list[Series[Point]] = [Series(points) for _ in range(models)]

    @property
    def active(self) -> bool:
        return not self.finished and not self.loss

    def update(self, snapshot: Snapshot) -> None:
        self.latest = snapshot
        for points, recent, series in zip(snapshot.recent, self.recent, self.series, strict=True):
            for point in points:
                if not recent or point.t > recent[-1].t:
                    recent.append(point)
                    series.add(point)

    def lose(self, why: str, t: float) -> None:
        advice = "Its figures end here, and its work was not run elsewhere. Check the host's logs."
        message = f"host {self.name} dropped out: {why}"
        self.loss = Finding(
            "crash", "fail", None, message, next_step=advice, time_s=t, host=self.name
        )

    def rows(self, described: Sequence[ModelReport]) -> list[ModelReport]:
        rows = []
        own = self.latest.report.models if self.latest else described
        for model, seen, series in zip(own, described, self.series, strict=True):
            state = "lost" if self.loss else model.state if self.latest else "waiting"
            # Hosts read every sample from a file; the controller knows how they were made.
            samples = (
                seen.samples
                and model.samples
                and replace(seen.samples, sha256=model.samples.sha256)
            )
            points = model.series or tuple(series.rows)
            rows.append(
                replace(
                    model,
                    host=self.name,
                    state=state,
                    info=seen.info,
                    samples=samples,
                    series=points,
                )
            )
        return rows

    def findings(self) -> list[Finding]:
        own = (
            [replace(f, host=self.name) for f in self.latest.report.findings] if self.latest else []
        )
        if not self.finished:  # its bundles come back when it ends
            own = [
                replace(f, failure=replace(f.failure, bundle=None)) if f.failure else f for f in own
            ]
        return own + ([self.loss] if self.loss else [])


class Fleet:
    def __init__(
        self, plan: Plan, names: Sequence[str], environment: Environment, folder: str
    ) -> None:
        self.plan, self.environment, self.folder = plan, environment, folder
        self.points = max(8, min(CAPACITY, POINTS_IN_ALL // (len(names) * len(plan.models))))
        self.members = {name: Member(name, len(plan.models), self.points) for name in names}
        self.started = datetime.now(UTC).isoformat(timespec="seconds")
        self.described = tuple(ModelReport(model.name, "waiting") for model in plan.models)
        self.own_findings: list[Finding] = []
        self.ending, self.activity = Ending(), "choosing samples"
        self.usage: Series[Usage] = Series()

    def snapshot(self, t: float, disagreement: hosts.Disagreement) -> Snapshot:
        members = list(self.members.values())
        heard = [(member.name, member.latest) for member in members if member.latest]
        rows = tuple(row for member in members for row in member.rows(self.described))
        findings = self.own_findings + [f for member in members for f in member.findings()]
        notes: dict[str, Any] = dict.fromkeys(n for _, latest in heard for n in latest.report.notes)
        # Until every host has its baselines, a majority could still turn.
        if self.ending.over or all(row.session or row.state == "lost" for row in rows):
            groups = hosts.peer_groups(
                rows, {name: latest.report.environment for name, latest in heard}
            )
            for peers in groups:
                findings += hosts.odd_outputs(peers, disagreement, 0.0) if self.plan.compare else ()
                findings += hosts.slow_hosts(peers, t)
            if alone := sorted({str(peers[0].host) for peers in groups if len(peers) == 1}):
                notes[f"No peer with the same CPU, runtime and threads for {', '.join(alone)}."] = (
                    None
                )
        findings.sort(key=lambda finding: (finding.severity, finding.time_s))
        outcome = decide(self.plan, rows, findings, self.ending)
        usages = [latest.usage for _, latest in heard if latest.usage]
        usage = replace(total(usages), t=t) if usages else None
        if usage and not self.ending.over:
            self.usage.add(usage)
        versions = heard[0][1].report.environment.versions if heard else self.environment.versions
        report = Report(
            SCHEMA,
            outcome.verdict,
            outcome.exit_code,
            outcome.reason,
            complete=self.ending.over,
            seed=self.plan.seed,
            started=self.started,
            seconds=round(t, 3),
            models=rows,
            findings=tuple(findings),
            environment=replace(self.environment, versions=versions),
            plan=self.plan,
            folder=self.folder,
            stopped_by=self.ending.signal,
            requirements=tuple(
                replace(r, host=name) for name, latest in heard for r in latest.report.requirements
            ),
            notes=tuple(notes)[:20],
            usage=tuple(self.usage.rows),
            hosts=tuple(self.host_report(name, latest.report, findings) for name, latest in heard),
            combined=tuple(
                combine(rows[m :: len(self.described)]) for m in range(len(self.described))
            ),
        )
        live = [member.latest for member in members if member.active and member.latest]
        shares = [s.progress for s in live if s.progress is not None]
        lefts = [s.left_s for s in live if s.left_s is not None]
        busy = sum(snapshot.activity != "running" for snapshot in live)
        activity = f"{counted(busy, 'host')} preparing or finishing" if busy else "running"
        recent = tuple(tuple(points) for member in members for points in member.recent)
        progress = min(shares, default=float(bool(heard))) if self.plan.bounded else None
        return Snapshot(
            report,
            recent,
            usage,
            progress,
            max(lefts, default=None),
            activity if live else self.activity,
        )

    @staticmethod
    def host_report(name: str, report: Report, findings: list[Finding]) -> HostReport:
        failed = any(finding.host == name and finding.severity == "fail" for finding in findings)
        return HostReport(
            name, "fail" if failed else report.verdict, report.environment, report.memory
        )


def combine(rows: Sequence[ModelReport]) -> ModelReport:
    """One model over all hosts, with percentiles from the merged histograms."""
    histogram = merged(row.histogram for row in rows if row.histogram)
    return ModelReport(
        rows[0].name,
        next((row.state for row in rows if row.state != "done"), "done"),
        inferences=sum(row.inferences for row in rows),
        checked=sum(row.checked for row in rows),
        mismatches=sum(row.mismatches for row in rows),
        errors=sum(row.errors for row in rows),
        seconds=max(row.seconds for row in rows),
        throughput_per_s=sum(row.throughput_per_s for row in rows),
        latency_ms=histogram.summary(),
        histogram=histogram,
    )
