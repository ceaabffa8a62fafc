"""Word the calls that went wrong as findings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from stress.schema.facts import Evidence, Failure, largest
from stress.schema.report import Finding, ModelReport
from stress.schema.units import counted
from stress.verdict.causes import explain, tolerance_flags
from stress.verdict.standing import not_judged


class FailedCalls(NamedTuple):
    """What went wrong in one model's calls."""

    kept: Sequence[tuple[float, Failure]]  # the first few of each kind, with their times
    counts: Mapping[str, int]  # by kind, errors aside
    errors: Mapping[str, int]  # by message
    evidence: Evidence | None
    doubts: Mapping[str, str]  # why a check proved nothing, and the remedy


def call_findings(model: ModelReport, calls: FailedCalls) -> Iterator[Finding]:
    for kind in ("mismatch", "reference", "nonfinite"):
        if kept := [(t, failure) for t, failure in calls.kept if failure.kind == kind]:
            failures, count = [failure for _, failure in kept], calls.counts.get(kind, 0)
            yield wrong_output(model.name, failures, count, kept[0][0], calls.evidence)
    yield from (not_judged(model.name, *doubt) for doubt in calls.doubts.items())
    firsts = {failure.text: (t, failure) for t, failure in calls.kept if failure.kind == "error"}
    for text in dict.fromkeys([*firsts, *calls.errors]):
        t, first = firsts.get(text, (0.0, None))
        count = calls.errors.get(text, 1)
        yield runtime_error(model.name, text, count, t, first, model.state == "gave up")


def when(failure: Failure) -> str:
    if failure.phase in ("inference", "extra inference"):
        return f"{failure.phase} {failure.inference:,}"
    if failure.phase in ("warm-up", "baseline"):
        return f"{failure.phase} call {failure.inference:,}"
    return failure.phase


def what_differs(failure: Failure) -> str:
    first = failure.differences[0]
    extent = f" ({first.differing:,} of {first.size:,} elements)" if first.differing else ""
    return f"{when(failure)}, output {first.output!r}: {first.summary}{extent}"


def wrong_output(
    model: str, failures: list[Failure], count: int, time_s: float, seen: Evidence | None
) -> Finding:
    """One finding for all of a model's failures of one kind."""
    first = failures[0]
    count = max(count, len(failures))
    cause, evidence = None, ""
    if first.kind == "mismatch":
        message = (
            f"{counted(count, 'mismatch')}{', the first' * (count > 1)} at {what_differs(first)}"
        )
        cause, evidence, next_step = explain(seen)
    elif first.kind == "reference":
        message = f"sample {first.sample} misses its reference at {what_differs(first)}"
        next_step = "No tolerance would pass. Check that the reference belongs to this input."
        found = [difference for failure in failures for difference in failure.differences]
        atol = largest(difference.atol_needed for difference in found)
        rtol = largest(difference.rtol_needed for difference in found)
        if flags := tolerance_flags(atol, rtol, "--ref-"):
            message += f". The smallest tolerance that would pass is {flags}"
            next_step = "If that much is acceptable, give it. If not, the outputs are wrong."
    else:
        message = f"NaN or infinity at {what_differs(first)}"
        evidence = "No reference has it, and neither the input nor a CPU session explains it."
        next_step = (
            "Look for overflow or for memory that was never set. If the model is meant to give it, "
            "add a reference that has it, or --allow nonfinite."
        )
    return Finding(
        first.kind, "fail", model, message, cause, evidence, next_step, count, time_s, failure=first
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
