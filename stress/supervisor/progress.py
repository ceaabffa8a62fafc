"""How far a run has come."""

from stress.schema.plan import Plan
from stress.schema.report import ENDED_STATES, ModelReport


def progress(plan: Plan, models: tuple[ModelReport, ...]) -> tuple[float | None, float | None]:
    """The share of the run that is done, and the seconds left."""
    if plan.audit_s:
        each_s = plan.audit_s / len(models)
        spent = (each_s if m.state == "done" else m.audit.seconds if m.audit else 0 for m in models)
        done = min(1.0, sum(min(each_s, seconds) for seconds in spent) / plan.audit_s)
        return done, plan.audit_s * (1 - done)
    if not plan.bounded:
        return None, None
    shares, lefts = [], []
    for model in models:
        share = model.inferences / plan.count if plan.count else 0.0
        share = min(1.0, max(share, model.seconds / plan.duration_s if plan.duration_s else 0.0))
        ended = model.state in ENDED_STATES
        shares.append(1.0 if ended else share)
        lefts.append(
            0.0 if ended else model.seconds * (1 / share - 1) if share else plan.duration_s
        )
    known = [left for left in lefts if left is not None]
    if plan.schedule == "ordered":
        return sum(shares) / len(shares), sum(known) if known == lefts else None
    return min(shares), max(known) if known == lefts else None
