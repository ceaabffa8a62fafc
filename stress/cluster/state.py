"""Merge the hosts' snapshots into one. It is told what happened, and knows nothing of Dask."""

from collections import deque
from collections.abc import Sequence

from msgspec.structs import replace

from stress.schema.histogram import merged
from stress.schema.incidents import HostLost, Incident
from stress.schema.plan import Plan
from stress.schema.report import (
    Environment,
    Finding,
    HostReport,
    ModelReport,
    Point,
    Report,
    Snapshot,
    Usage,
)
from stress.schema.series import CAPACITY, Series
from stress.schema.units import counted, timestamp
from stress.supervisor.totals import RECENT_POINTS
from stress.system.sensors import total_usage
from stress.verdict.hosts import Disagreement, compare_hosts
from stress.verdict.incidents import finding_for
from stress.verdict.outcome import Ending, Heading, make_report

POINTS_IN_ALL = 40_000


class HostState:
    def __init__(self, name: str, models: int, points: int) -> None:
        self.name = name
        self.latest: Snapshot | None = None
        self.finished = False
        self.loss: tuple[HostLost, float] | None = None
        self.recent: list[deque[Point]] = [
            deque(maxlen=min(points, RECENT_POINTS)) for _ in range(models)
        ]
        self.series: list[Series[Point]] = [Series(points) for _ in range(models)]

    @property
    def active(self) -> bool:
        return not self.finished and not self.loss

    @property
    def passed(self) -> bool:
        return self.finished and bool(self.latest and self.latest.report.verdict == "pass")

    def finish(self, last: Snapshot) -> None:
        self.update(last)
        self.finished = True

    def update(self, snapshot: Snapshot) -> None:
        self.latest = snapshot
        for points, recent, series in zip(snapshot.recent, self.recent, self.series, strict=True):
            for point in points:
                if not recent or point.t > recent[-1].t:
                    recent.append(point)
                    series.add(point)

    def lose(self, why: str, t: float) -> None:
        self.loss = HostLost(self.name, why), t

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
        return own + ([finding_for(*self.loss)] if self.loss else [])


class ClusterState:
    def __init__(
        self, plan: Plan, names: Sequence[str], environment: Environment, folder: str
    ) -> None:
        self.plan, self.heading = plan, Heading(plan, environment, folder, timestamp())
        self.points = max(8, min(CAPACITY, POINTS_IN_ALL // (len(names) * len(plan.models))))
        self.hosts = {name: HostState(name, len(plan.models), self.points) for name in names}
        self.described = tuple(ModelReport(model.name, "waiting") for model in plan.models)
        self.own_findings: list[Finding] = []
        self.ending, self.activity = Ending(), "choosing samples"
        self.usage: Series[Usage] = Series()

    @property
    def active(self) -> list[str]:
        return [name for name, host in self.hosts.items() if host.active]

    def add_incident(self, incident: Incident) -> None:
        self.own_findings.append(finding_for(incident, 0.0))

    def take_choice(self, chosen: Report) -> None:
        """Take the report of the run in which the controller chose the samples."""
        self.own_findings += chosen.findings
        if chosen.verdict == "error":
            self.refuse(chosen.reason)
        elif chosen.verdict == "pass":
            self.described, self.activity = chosen.models, "sending files and waiting for the hosts"

    def refuse(self, reason: str) -> None:
        self.ending = replace(self.ending, refusal=self.ending.refusal or reason)

    def end(self, signal_number: int | None) -> None:
        all_passed = all(host.passed for host in self.hosts.values())
        self.ending = replace(
            self.ending, over=True, signal=signal_number, cut_short=not all_passed
        )

    def snapshot(self, t: float, disagreement: Disagreement) -> Snapshot:
        hosts = self.hosts.values()
        usages = [host.latest.usage for host in hosts if host.latest and host.latest.usage]
        usage = replace(total_usage(usages), t=t) if usages else None
        if usage and not self.ending.over:
            self.usage.add(usage)
        report = self.report(t, disagreement)
        live = [host.latest for host in hosts if host.active and host.latest]
        shares = [snapshot.progress for snapshot in live if snapshot.progress is not None]
        done = min(shares, default=float(bool(report.hosts))) if self.plan.bounded else None
        left_s = max((s.left_s for s in live if s.left_s is not None), default=None)
        busy = sum(snapshot.activity != "running" for snapshot in live)
        activity = f"{counted(busy, 'host')} preparing or finishing" if busy else "running"
        recent = tuple(tuple(points) for host in hosts for points in host.recent)
        return Snapshot(report, recent, usage, done, left_s, activity if live else self.activity)

    def report(self, t: float, disagreement: Disagreement) -> Report:
        hosts, heading, models = self.hosts.values(), self.heading, len(self.described)
        heard = {host.name: host.latest.report for host in hosts if host.latest}
        rows = tuple(row for host in hosts for row in host.rows(self.described))
        findings = self.own_findings + [finding for host in hosts for finding in host.findings()]
        notes = [note for report in heard.values() for note in report.notes]
        # Until every host has its baselines, a majority could still turn.
        if self.ending.over or all(row.session or row.state == "lost" for row in rows):
            environments = {name: own.environment for name, own in heard.items()}
            outputs = disagreement if self.plan.checks_outputs else None
            between_hosts, more_notes = compare_hosts(rows, environments, outputs, t)
            findings, notes = findings + between_hosts, notes + more_notes
        if first := next(iter(heard.values()), None):
            environment = replace(heading.environment, versions=first.environment.versions)
            heading = heading._replace(environment=environment)
        failed = {finding.host for finding in findings if finding.severity == "fail"}
        return replace(
            make_report(heading, t, rows, findings, self.ending),
            requirements=tuple(
                replace(result, host=name) for name in heard for result in heard[name].requirements
            ),
            notes=tuple(dict.fromkeys(notes))[:20],
            usage=tuple(self.usage.rows),
            hosts=tuple(
                HostReport(
                    name, "fail" if name in failed else own.verdict, own.environment, own.memory
                )
                for name, own in heard.items()
            ),
            combined=tuple(combine(rows[model::models]) for model in range(models)),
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
        # Hosts draw the same new inputs, as far as each gets.
        distinct_inputs=max(row.distinct_inputs for row in rows),
        invalid_inputs=sum(row.invalid_inputs for row in rows),
        disturbed=any(row.disturbed for row in rows),
    )
