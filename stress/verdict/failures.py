"""Word the calls that went wrong as findings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from stress.schema.facts import Evidence, Failure
from stress.schema.report import Finding, ModelReport
from stress.schema.units import counted
from stress.verdict.audits import audit_finding, cache_finding
from stress.verdict.causes import explain, passing_tolerance
from stress.verdict.standing import not_judged


class FailedCalls(NamedTuple):
    """What went wrong in one model's calls."""

    kept: Sequence[tuple[float, Failure]]  # the first few of each kind, with their times
    counts: Mapping[str, int]  # by kind, errors aside
    errors: Mapping[str, int]  # by message
    evidence: Evidence | None
    invalid: Mapping[str, int]  # new inputs, by kind
    doubts: Mapping[str, str]  # why a check proved nothing, and the remedy


def call_findings(model: ModelReport, calls: FailedCalls) -> Iterator[Finding]:
    invalid = {f.kind: (t, f) for t, f in reversed(calls.kept) if f.invalid}
    for t, failure in invalid.values():
        yield invalid_inputs(model.name, failure, calls.invalid.get(failure.kind) or 1, t)
    yield from (audit_finding(model.name, f, t) for t, f in calls.kept if f.diagnosis)
    failed = [(t, f) for t, f in calls.kept if not (f.invalid or f.diagnosis)]
    for kind in ("mismatch", "reference", "nonfinite"):
        if kept := [(t, failure) for t, failure in failed if failure.kind == kind]:
            failures, count = [failure for _, failure in kept], calls.counts.get(kind, 0)
            yield wrong_output(model.name, failures, count, kept[0][0], calls.evidence)
    yield from (cache_finding(model.name, f, t) for t, f in failed if f.kind == "incorrect")
    yield from (not_judged(model.name, *doubt) for doubt in calls.doubts.items())
    firsts = {failure.text: (t, failure) for t, failure in failed if failure.kind == "error"}
    for text in dict.fromkeys([*firsts, *calls.errors]):
        t, first = firsts.get(text, (0.0, None))
        count = calls.errors.get(text, 1)
        yield runtime_error(model.name, text, count, t, first, model.state == "gave up")


def when(failure: Failure) -> str:
    return ", ".join(filter(None, (which_call(failure), failure.step)))


def which_call(failure: Failure) -> str:
    if failure.phase in ("inference", "extra inference"):
        return f"{failure.phase} {failure.inference:,}"
    if failure.phase in ("warm-up", "baseline", "recheck"):
        return f"{failure.phase} call {failure.inference:,}"
    is_first_call = failure.phase == "choosing samples" and failure.inference
    return f"the process's call {failure.inference:,}" if is_first_call else failure.phase


def what_differs(failure: Failure) -> str:
    first = failure.differences[0]
    extent = f" ({first.differing:,} of {first.size:,} elements)" if first.differing else ""
    side = "input" if first.is_input else "output"
    return f"{when(failure)}, {side} {first.output!r}: {first.summary}{extent}"


def wrong_output(
    model: str, failures: list[Failure], count: int, time_s: float, seen: Evidence | None
) -> Finding:
    """One finding for all of a model's failures of one kind."""
    first = failures[0]
    count = max(count, len(failures))
    cause, evidence, cure = None, "", None
    if first.kind == "mismatch":
        message = (
            f"{counted(count, 'mismatch')}{', the first' * (count > 1)} at {what_differs(first)}"
        )
        cause, evidence, next_step, cure = explain(seen)
    elif first.kind == "reference":
        message = f"sample {first.sample} misses its reference at {what_differs(first)}"
        next_step = "That is far beyond rounding. Either the output or the reference is wrong."
        found = [difference for failure in failures for difference in failure.differences]
        if flags := passing_tolerance(found, "--ref-"):
            message += f". The smallest tolerance that would pass is {flags}"
            next_step = "If that much is acceptable, give it. If not, the outputs are wrong."
    else:
        message = f"NaN or infinity at {what_differs(first)}"
        evidence = "No reference has it, and neither the input nor a CPU session explains it."
        next_step = (
            "Look for overflow or for memory that was never set. If the model is meant to give it, "
            "add a reference that has it, or --allow nonfinite."
        )
        if seen and seen.follows_unset_memory:  # the NaN may be our own poison
            _, evidence, next_step, _ = explain(seen)
    return Finding(
        first.kind,
        "fail",
        model,
        message,
        cause,
        evidence,
        next_step,
        count,
        time_s,
        failure=first,
        cure=cure,
    )


def invalid_inputs(model: str, first: Failure, count: int, time_s: float) -> Finding:
    what = "rejected" if first.kind == "error" else "gave NaN for"
    where = f"{', the first' * (count > 1)} at {when(first)}"
    return Finding(
        first.kind,
        "warn",
        model,
        f"it {what} {counted(count, 'new input')}{where}: {first.text}",
        evidence="A plain CPU session does the same, so those inputs may just be invalid.",
        next_step="If the model should take the saved input, this is a bug. If not, narrow the "
        "inputs with --range or --dim.",
        count=count,
        time_s=time_s,
        failure=first,
    )


def runtime_error(
    model: str, text: str, count: int, time_s: float, first: Failure | None, gave_up: bool
) -> Finding:
    place = f"{', the first' * (count > 1)} at {when(first)}" if first else ""
    return Finding(
        "error",
        "fail",
        model,
        f"{counted(count, 'error')}{place}: {text}",
        evidence="It kept failing, so the model was given up." if gave_up else "",
        next_step="A separate session ran the same input. Run with -v for the runtime's log.",
        count=count,
        time_s=time_s,
        failure=first,
    )
