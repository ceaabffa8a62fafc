"""Search for the most streams that a machine holds, by running them."""

import time

from msgspec.structs import replace

from stress.planning.loads import SEARCH_S, load_flags, loaded
from stress.schema.answers import Load
from stress.schema.plan import Plan
from stress.schema.report import Finding, Report, Snapshot
from stress.schema.units import command_line, counted
from stress.storage.folder import RunFolder
from stress.storage.formats import to_json
from stress.supervisor.in_steps import RunInSteps, first_snapshot
from stress.system.processes import SIGKILL
from stress.verdict import capacity

TRY_SHARE, SEARCH_SHARE, CONFIRMING_SHARE, LAST_SHARE = 0.04, 0.6, 0.2, 1.1  # of the budget


class CapacitySearch(RunInSteps):
    def __init__(self, plan: Plan, folder: RunFolder, words: list[str]) -> None:
        """The plan's duration is the budget, and `words` are one stream's command line."""
        super().__init__(plan, folder)
        self.words, self.budget_s = words, plan.duration_s or SEARCH_S
        self.loads: list[Load] = []
        self.began, self.activity = time.monotonic(), "starting"

    def snapshot(self) -> Snapshot:
        done = min(0.99, (time.monotonic() - self.began) / self.budget_s)
        return replace(super().snapshot(), progress=done, activity=self.activity)

    def run(self) -> Report:
        self.checkpoint(first_snapshot(self.plan).report)
        streams, report = self.confirm(self.search())
        if report.verdict != "pass" and not capacity.is_overloaded(report):
            return report
        if self.signals:
            return capacity.cut_short(report, self.signals[0])
        command = command_line([*self.words, *load_flags(report.plan), "-d", "1h"])
        return capacity.with_capacity(report, streams, self.loads, command)

    def search(self) -> Report:
        """With short tries. Returns the last."""
        report = self.try_load(1, TRY_SHARE, "trying")
        streams = capacity.first_guess(report) if report.verdict == "pass" else None
        while streams and self.may_go_on(report):
            report = self.try_load(streams, TRY_SHARE, "trying")
            is_bounded = capacity.bounds(self.loads)[1]
            is_late = is_bounded and self.has_used(SEARCH_SHARE)
            streams = None if is_late else capacity.next_streams(self.loads)
        return report

    def confirm(self, report: Report) -> tuple[int, Report]:
        """A queue takes time to build up, so a longer run may hold less than a short one.

        It may also hold more, where one stall failed the short one.
        """
        streams, step = capacity.bounds(self.loads)[0], 0
        best: tuple[int, Report] | None = None
        confirmed = set()
        while streams and self.may_go_on(report):
            report = self.try_load(streams, CONFIRMING_SHARE, "confirming")
            confirmed.add(streams)
            best = (streams, report) if report.verdict == "pass" else best
            if not best:
                streams, step = capacity.fewer(streams, step), step + 1
                continue
            gap = (capacity.bounds(self.loads)[1] or 0) - best[0]
            streams = best[0] + max(1, gap // 2)
            if gap < 1 or streams in confirmed or self.has_used(LAST_SHARE):
                break
        return best if best and self.may_go_on(report) else (0, report)

    def has_used(self, share: float) -> bool:
        return time.monotonic() - self.began > self.budget_s * share

    def may_go_on(self, report: Report) -> bool:
        return not self.signals and (report.verdict == "pass" or capacity.is_overloaded(report))

    def try_load(self, streams: int, share: float, doing: str) -> Report:
        """Its report is as if it had run in the search's own folder."""
        self.activity = f"{doing} {counted(streams, 'stream')}"
        audits = not self.loads or share == CONFIRMING_SHARE
        name = f"loads/{len(self.loads) + 1:02}-{streams}-streams"
        folder = RunFolder(str(self.folder.path / name))
        report = self.step(loaded(self.plan, streams, self.budget_s * share, audits), folder)
        report = folder.finish(report, {"report.json": to_json})
        self.loads.append(capacity.load_of(report, streams))
        findings = tuple(with_bundle_in(name, finding) for finding in report.findings)
        report = replace(report, folder=str(self.folder.path), findings=findings)
        self.checkpoint(report)
        return report

    def checkpoint(self, last: Report) -> None:
        """So that a search which is killed never reads as the pass of one of its tries."""
        unfinished = capacity.cut_short(last, SIGKILL)
        seconds = time.monotonic() - self.began
        self.folder.write(
            "report.json", to_json(replace(unfinished, complete=False, seconds=seconds))
        )


def with_bundle_in(folder: str, finding: Finding) -> Finding:
    if not ((failure := finding.failure) and failure.bundle):
        return finding
    return replace(finding, failure=replace(failure, bundle=f"{folder}/{failure.bundle}"))
