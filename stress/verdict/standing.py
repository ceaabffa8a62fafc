"""How much a finding counts: so far, not at all, or as the user's --allow and --strict say."""

from msgspec.structs import replace

from stress.schema.plan import Plan
from stress.schema.report import Finding


def provisional(finding: Finding) -> Finding:
    """It would stand if the run ended now, and may yet recover."""
    message = f"so far, {finding.message}"
    return replace(finding, severity="warn", provisional=True, message=message)


def not_judged(model: str | None, reason: str, remedy: str) -> Finding:
    return Finding("weak-check", "warn", model, reason, next_step=remedy, unjudged=True)


def as_the_user_weighs(finding: Finding, plan: Plan) -> Finding:
    # What no one model is blamed for is allowed only if it is for all of them.
    concerned = [model for model in plan.models if finding.model in (None, model.name)]
    if all(finding.kind in model.allow for model in concerned):
        return replace(finding, severity="warn", allowed=True, unjudged=False, provisional=False)
    if plan.strict and not (finding.provisional or finding.unjudged):
        return replace(finding, severity="fail")
    return finding
