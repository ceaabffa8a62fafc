"""Where the second of two runs was checked less, so that its clean verdict says less."""

from collections.abc import Iterable, Iterator

from stress.schema.plan import Requirement, Tolerance
from stress.schema.report import Report
from stress.verdict.changes import Change, pairs


def weaker_checks(a: Report, b: Report) -> Iterator[Change]:
    if flags := ", ".join(dict.fromkeys(loosened(a, b))):
        remedy = f"Run both with the same {flags}"
        yield Change("(run)", "checks", "", "weaker", f"by {flags}", "not judged", remedy)


def loosened(a: Report, b: Report) -> Iterator[str]:
    """It goes by what the first run did, since a plan of an older release lacks some checks."""
    before, after = ({model.name: model for model in run.plan.models} for run in (a, b))
    for old, new in pairs(a, b):
        was, now = before[old.name], after[new.name]
        if not (old.samples and new.samples):
            continue
        by_flag = {
            "--allow": set(now.allow) - set(was.allow),
            "--strict": a.plan.strict and not b.plan.strict,
            "--atol and --rtol": is_wider(was.run_tolerance, now.run_tolerance),
            "--reference or --cpu-reference": old.samples.references > new.samples.references,
            "--ref-atol and --ref-rtol": old.samples.references
            and is_wider(was.reference_tolerance(), now.reference_tolerance()),
            "--no-new-inputs": old.samples.has_new_inputs and not now.new_inputs,
            "--no-audit": old.audit and old.audit.against_plain and not now.audit,
            "--require": not all(is_implied(each, now.requirements) for each in was.requirements),
            "--leak-limit": b.plan.leak_limit > a.plan.leak_limit,
            "--slowdown-fail": b.plan.slowdown_fail > a.plan.slowdown_fail,
            "--slowdown-warn": a.plan.strict and b.plan.slowdown_warn > a.plan.slowdown_warn,
            "--load-timeout": b.plan.load_timeout_s > a.plan.load_timeout_s,
            "--timeout": b.plan.timeout_s > a.plan.timeout_s,
        }
        yield from (flag for flag, is_weaker in by_flag.items() if is_weaker)


def is_implied(wanted: Requirement, required: Iterable[Requirement]) -> bool:
    limits = [each.limit for each in required if each.metric == wanted.metric]
    is_upper = wanted.relation.startswith("<")
    return any(limit <= wanted.limit if is_upper else limit >= wanted.limit for limit in limits)


def is_wider(was: Tolerance | None, now: Tolerance | None) -> bool:
    return bool(now and (not was or now.atol > was.atol or now.rtol > was.rtol))
