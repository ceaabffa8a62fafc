"""The plan of a deep audit."""

from msgspec.structs import replace

from stress.planning.options import GROUPS, INPUT_KEYS
from stress.schema.errors import InputError
from stress.schema.plan import Plan

BUDGET_S = 60.0
AUDIT_OPTIONS = INPUT_KEYS + [o.key for group in ("runtime", "output") for o in GROUPS[group]]
AUDIT_OPTIONS += ["atol", "rtol", "reference", "ref_atol", "ref_rtol", "allow", "strict"]
AUDIT_OPTIONS += ["timeout", "load_timeout", "fail_fast", "isolate", "pin"]


def audit_plan(plan: Plan, budget_s: float) -> Plan:
    """A plan file's load and limits describe a soak, and are left out."""
    if not plan.checks_outputs:
        raise InputError("an audit checks outputs, and the plan has compare = false. Drop it.")
    once = {"workers": 1, "reload_every": None, "reload_from": "file"}
    models = (replace(model.flat_out(), audit=True, **once) for model in plan.models)
    return replace(
        plan,
        models=tuple(models),
        audit_s=budget_s,
        schedule="ordered",
        count=None,
        duration_s=budget_s,
    )
