"""Run two models on the same inputs, in turns, and measure how far they agree."""

import tempfile
from pathlib import Path

from msgspec.structs import replace

from stress.planning.comparisons import (
    ROUNDS,
    choosing_plan,
    fitted_to_second,
    plan_in_turns,
    require_same_inputs,
)
from stress.schema.plan import Plan
from stress.schema.report import Report, Snapshot
from stress.supervisor.in_steps import RunInSteps
from stress.verdict.agreement import with_agreement


class Comparison(RunInSteps):
    def snapshot(self) -> Snapshot:
        seen = super().snapshot()
        return replace(seen, progress=len(seen.report.legs) / ROUNDS / len(self.plan.models))

    def choose(self, plan: Plan, samples: Path) -> Report:
        chosen = self.step(choosing_plan(plan, samples), None)
        if chosen.verdict == "pass":
            require_same_inputs(chosen)
        return chosen

    def run(self) -> Report:
        from stress.storage.agreement import measure_agreement  # it needs numpy

        with tempfile.TemporaryDirectory(prefix="modelstress-") as scratch:
            chosen = self.choose(self.plan, samples := Path(scratch, "own"))
            if chosen.verdict == "pass" and (fitted := fitted_to_second(self.plan, chosen)):
                chosen = self.choose(fitted, samples := Path(scratch, "fitted"))
            if chosen.verdict != "pass":
                return replace(chosen, folder=str(self.folder.path))
            report = self.step(plan_in_turns(self.plan, chosen, samples), self.folder)
        # Both read their samples from files, and only the first step knows how those were made.
        first, second = report.models
        report = replace(report, models=(replace(first, samples=chosen.models[0].samples), second))
        if report.verdict not in ("pass", "fail") or not (first.session and second.session):
            return report
        required = (r for model in self.plan.models for r in model.requirements)
        wanted = list(dict.fromkeys(r for r in required if r.is_about_agreement))
        agreement, lacking = measure_agreement(self.folder.path, first, second)
        are_generated = not (self.plan.models[0].inputs or self.plan.models[0].prompts)
        return with_agreement(report, agreement, lacking, wanted, are_generated)
