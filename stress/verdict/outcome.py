"""The verdict. A pass has to be earned: every other path ends as something else."""

import signal
from collections.abc import Sequence

from msgspec import Struct

from stress.plan import Plan
from stress.results import Finding, ModelReport, Outcome
from stress.units import counted


class Ending(Struct):
    """How a run ended, as far as that is known."""

    over: bool = False
    cut_short: bool = False  # some of what was asked for was not done, or not seen to end
    signal: int | None = None
    refusal: str | None = None


def decide(
    plan: Plan, models: Sequence[ModelReport], findings: Sequence[Finding], ending: Ending
) -> Outcome:
    if failing := [finding for finding in findings if finding.severity == "fail"]:
        kinds = dict.fromkeys(f"{f.kind}{f' in {f.model}' if f.model else ''}" for f in failing)
        listed = ", ".join(list(kinds)[:4]) + (", ..." if len(kinds) > 4 else "")
        return Outcome("fail", 1, listed)
    if ending.refusal:
        return Outcome("error", 2, ending.refusal)
    if not ending.over:
        return Outcome("interrupted", 137, "the run had not ended when this was written")
    # A plan that only chooses samples has no folder, and its verdict is only an exit code.
    measures = plan.measures
    idle = [m.label for m in models if not (m.inferences if measures else m.samples)]
    if ending.signal and (idle or ending.cut_short):
        name = signal.Signals(ending.signal).name
        return Outcome(
            "interrupted", 128 + ending.signal, f"stopped early by {name}; nothing failed"
        )
    if idle or ending.cut_short:
        return Outcome(
            "error", 2, f"nothing was measured for {', '.join(idle) or 'part of the plan'}"
        )
    return Outcome("pass", 0, what_was_checked(plan, models, len(findings)))


def what_was_checked(plan: Plan, models: Sequence[ModelReport], warnings: int) -> str:
    text = counted(sum(model.inferences for model in models), "inference")
    excused = dict.fromkeys(
        f"{model.name}:{name}"
        for model in models
        if model.session
        for name in model.session.excused
    )
    if not plan.compare:
        text += " without error; outputs were not checked (--compare 0)"
    elif excused:
        text += (
            f", {sum(model.checked for model in models):,} checked; random outputs excused from "
        )
        text += f"value checks: {', '.join(excused)}"
    elif any(model.run_tolerance for model in plan.models):
        text += ", every output checked, within the tolerance given"
    else:
        text += ", every output checked bit for bit"
    return text + (f"; {counted(warnings, 'warning')}" if warnings else "")
