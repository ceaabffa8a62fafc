"""Which number of streams to try next, and what the tries add up to."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from stress.schema.answers import Capacity, Load
from stress.schema.report import Report
from stress.schema.units import counted
from stress.verdict import limits

MOST_STREAMS = 1_000_000


def load_of(report: Report, streams: int) -> Load:
    models = report.models
    failing = [f"{f.model}: {f.message}" for f in report.findings if f.severity == "fail"]
    return Load(
        streams,
        report.plan.duration_s or 0.0,
        report.verdict == "pass",
        {model.name: model.latency_ms.p50 for model in models},
        {model.name: model.latency_ms.p99 for model in models},
        "; ".join(failing[:3]),
        any(model.disturbed for model in models),
    )


def is_overloaded(report: Report) -> bool:
    """Any other failure is a fault, and ends the search."""
    return {f.kind for f in report.findings if f.severity == "fail"} == {"threshold"}


def first_guess(one_stream: Report) -> int:
    """As many as the CPUs have time for. A call's threads seldom keep all of theirs busy."""
    busy = sum(
        model.throughput_per_s
        * model.service_ms.p50
        / 1000
        * math.sqrt(model.session.intra_threads or 1)
        for model in one_stream.models
        if model.session
    )
    return max(2, min(MOST_STREAMS, int(one_stream.environment.cpus / max(busy, 1e-9))))


def bounds(loads: Sequence[Load]) -> tuple[int, int | None]:
    """The most streams that held below the fewest that did not, and those. A later try counts."""
    loads = list({load.streams: load for load in loads}.values())
    too_many = min((load.streams for load in loads if not load.held), default=None)
    held = (load.streams for load in loads if load.held and load.streams < (too_many or math.inf))
    return max(held, default=0), too_many


def next_streams(loads: Sequence[Load]) -> int | None:
    """None once the answer and one stream more have both been tried."""
    held, too_many = bounds(loads)
    if too_many is None:
        return min(MOST_STREAMS, math.ceil(held * 1.5)) if held < MOST_STREAMS else None
    return (held + too_many) // 2 if too_many - held > 1 else None


def fewer(streams: int, setbacks: int) -> int:
    """After a longer run did not hold. Each setback doubles the step."""
    return max(min(1, streams - 1), streams - math.ceil(streams * 0.04) * 2**setbacks)


def with_capacity(report: Report, streams: int, loads: Sequence[Load], command: str) -> Report:
    """`report` is of the run that confirmed the answer or, for none, of the one that failed."""
    reason = f"it holds {counted(streams, 'stream')}" if streams else "one stream is too many"
    # Here -d is the budget, and a longer run is what the answer's command is for.
    advice = limits.length_advice(report.plan, report.models)
    notes = tuple(note for note in report.notes if note not in advice)
    if disturbed := sorted({load.streams for load in loads if load.disturbed}):
        notes += (
            f"Other programs took much of the CPU at {', '.join(map(str, disturbed))} streams, so "
            "the machine may hold more. Stop them and run it again.",
        )
        reason += ", while other programs disturbed it"
    capacity = Capacity(streams, tuple(loads), command if streams else "")
    return replace(report, capacity=capacity, notes=notes, reason=f"{reason}: {report.reason}")


def cut_short(report: Report, signal_number: int) -> Report:
    """The last try's verdict is not the search's."""
    return replace(
        report,
        verdict="interrupted",
        exit_code=128 + signal_number,
        reason="the search was stopped before it had an answer",
        findings=(),
    )
