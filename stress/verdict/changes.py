"""What changed between two runs, and whether they can be compared at all."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from statistics import fmean, median, stdev
from typing import Literal, NamedTuple

from stress.schema.facts import Difference, furthest, platform_name
from stress.schema.report import ModelReport, Report
from stress.schema.units import MB, figure, show_bytes, show_ms
from stress.verdict.causes import passing_tolerance

BLOCKS = 5
UNKNOWN_NOISE = 0.5  # for a run too short to show its own
TAIL_FACTOR = 10  # p99 varies this much more between equal runs than throughput does
TAIL_SLACK_MS = 0.05
LONGER = "Run both for longer on a quiet machine, or raise --max-slowdown"
MEMORY_SLACK = 16 * MB
WORKER_SETTINGS = (
    "workers",
    "sessions",
    "pin",
    "rate",
    "arrivals",
    "burst",
    "queue_size",
    "reload_every",
)


class Change(NamedTuple):
    model: str
    what: str
    before: str
    after: str
    judgement: str
    outcome: Literal["fine", "worse", "changed", "not judged"] = "fine"
    remedy: str = ""  # what it would take to judge it


def obstacles(a: Report, b: Report) -> Iterator[str]:
    """Why a difference between these runs would say nothing about an upgrade."""
    for side, report in (("A", a), ("B", b)):
        if report.verdict in ("error", "interrupted") or not report.complete:
            yield f"run {side} has no verdict ({report.reason.rstrip('.')})"
    if {model.label for model in a.models} != {model.label for model in b.models}:
        yield "they ran different models or hosts"
    if (a.environment.cpu, a.environment.cpus) != (b.environment.cpu, b.environment.cpus):
        yield "they ran on different CPUs"
    for setting in ("schedule", "isolate", "compare"):
        if getattr(a.plan, setting) != getattr(b.plan, setting):
            yield f"--{setting} differs"
    wanted = {model.name: model for model in b.plan.models}
    for model in a.plan.models:
        for setting in WORKER_SETTINGS if model.name in wanted else ():
            if getattr(model, setting) != getattr(wanted[model.name], setting):
                yield f"--{setting.replace('_', '-')} differs for {model.name}"
    for old, new in pairs(a, b):
        if old.info and new.info and old.info.sha256 != new.info.sha256:
            sampled = old.info.external_data and old.running_memory_bytes is None
            why = ", or the first run is from release 0.1.0, which hashed only part of its weights"
            yield f"{old.label} is another file{why if sampled else ''}"
        elif old.samples and new.samples and old.samples.sha256 != new.samples.sha256:
            yield f"{old.label} had other inputs (give both the same seed, samples and sizes)"
        elif episode_length(old) != episode_length(new):
            yield f"{old.label} had other episodes (give both the same --steps or --new-tokens)"


def episode_length(model: ModelReport) -> int:
    return model.info.wiring.steps if model.info and model.info.wiring else 1


def pairs(a: Report, b: Report) -> list[tuple[ModelReport, ModelReport]]:
    later = {model.label: model for model in b.models}
    return [(model, later[model.label]) for model in a.models if model.label in later]


def platforms(old: ModelReport, new: ModelReport) -> Iterator[Change]:
    was, now = (platform_name(m.versions, m.device) for m in (old, new))
    if old.versions and new.versions and was != now:
        yield Change(old.label, "ran on", was, now, "another")


def noise(values: list[float], steady: bool) -> float | None:
    """Three standard errors of the mean, as a share of it, taken over blocks of the run.

    A run under suspicion may not be steady, and its own decline must not count as its noise.
    """
    blocks = min(BLOCKS, len(values))
    if blocks < 3:
        return None
    edges = [k * len(values) // blocks for k in range(blocks + 1)]
    means = [fmean(values[start:end]) for start, end in pairwise(edges)]
    deviation = stdev(means) if steady else median(abs(b - a) for a, b in pairwise(means))
    return float(3 * deviation / blocks**0.5 / fmean(means))


def noise_of(old: ModelReport, new: ModelReport, field: str, unknown: float) -> float:
    each = (noise([getattr(p, field) for p in m.series], steady=m is old) for m in (old, new))
    return max(unknown if spread is None else spread for spread in each)


def speeds(old: ModelReport, new: ModelReport, allowed: float) -> Iterator[Change]:
    if not old.throughput_per_s or not new.throughput_per_s:
        return
    if old.pacing and old.pacing.rate_per_s:  # the rate fixes the throughput
        was, now = old.service_ms.p50, new.service_ms.p50
        row = Change(old.label, "service p50", show_ms(was), show_ms(now), f"{now / was - 1:+.1%}")
        loss, spread = now / was - 1, noise_of(old, new, "p50_ms", UNKNOWN_NOISE)
    else:
        was, now = old.throughput_per_s, new.throughput_per_s
        row = Change(old.label, "per second", figure(was), figure(now), f"{now / was - 1:+.1%}")
        loss, spread = 1 - now / was, noise_of(old, new, "throughput_per_s", UNKNOWN_NOISE)
    yield weighed(row, loss, spread, allowed, old, new)
    if old.generation and new.generation and (was := old.generation.ttft_ms.p50):
        now = new.generation.ttft_ms.p50  # too few of the calls to show in the throughput
        row = Change(old.label, "first token", show_ms(was), show_ms(now), f"{now / was - 1:+.1%}")
        yield weighed(row, now / was - 1, spread, allowed, old, new)
    was, now = old.latency_ms.p99, new.latency_ms.p99
    row = Change(old.label, "p99", show_ms(was), show_ms(now), f"{now / was - 1:+.1%}")
    spread = noise_of(old, new, "p99_ms", TAIL_FACTOR * UNKNOWN_NOISE)
    tail_allowed = max(TAIL_FACTOR * allowed, TAIL_SLACK_MS / was)
    yield weighed(row, now / was - 1, spread, tail_allowed, old, new)


def weighed(
    row: Change, loss: float, spread: float, allowed: float, old: ModelReport, new: ModelReport
) -> Change:
    """`loss` is how much worse the figure got, as a share of the first run's."""
    shown = f"{row.judgement} (noise {spread:.1%})"
    if loss > allowed and new.disturbed:
        word, remedy = "other programs took much of the CPU in B", LONGER
    elif loss > max(allowed, spread):
        return row._replace(judgement=f"{shown}: SLOWER", outcome="worse")
    elif loss > allowed or (spread > allowed and loss + spread > allowed):
        word, remedy = "too noisy to judge", LONGER
    elif old.disturbed and not new.disturbed and allowed < 1:
        word, remedy = "other programs took much of the CPU in A", LONGER
    else:
        word = (
            "within the noise"
            if abs(loss) <= spread
            else "faster"
            if loss < 0
            else "slower, but within --max-slowdown"
        )
        return row._replace(judgement=f"{shown}: {word}")
    return row._replace(judgement=f"{shown}: {word}", outcome="not judged", remedy=remedy)


def memory(old: ModelReport, new: ModelReport, allowed: float) -> Iterator[Change]:
    sizes = {"peak memory": (old.peak_memory_bytes, new.peak_memory_bytes)}
    if None in (old.running_memory_bytes, new.running_memory_bytes):
        sizes = {}  # in a report of release 0.1.0, the peak leaves loading out
    was, now = (model.running_memory_bytes or model.peak_memory_bytes for model in (old, new))
    for what, (before, after) in ({"running memory": (was, now)} | sizes).items():
        if before and after:
            worse = after > before * (1 + allowed) + MEMORY_SLACK
            judgement = f"{after / before - 1:+.1%}" + ": LARGER" * worse
            shown = show_bytes(before), show_bytes(after)
            yield Change(old.label, what, *shown, judgement, "worse" if worse else "fine")


def outputs(
    old: ModelReport,
    new: ModelReport,
    by_value: Callable[[], list[Difference] | None],
    unproven: Callable[[], list[str]],
    has_tolerance: bool,
) -> Iterator[Change]:
    """`by_value` compares the saved baselines, and gives None if some are missing.

    `unproven` names those that passed only by a tolerance that would accept zeros.
    """
    if not (old.session and new.session and old.samples and new.samples):
        return
    digests = old.session.baseline_sha256, new.session.baseline_sha256
    row = Change(old.label, "outputs", digests[0][:8], digests[1][:8], "not compared", "not judged")
    if not (old.checked and new.checked) or old.samples.sha256 != new.samples.sha256:
        yield row._replace(remedy="Run both on the same inputs, with output checks on")
    elif old.session.excused != new.session.excused:
        yield row._replace(remedy="Run the first again, since only one checked its random outputs")
    elif digests[0] == digests[1]:
        if excused := ", ".join(new.session.excused):
            yield row._replace(remedy=f"Turn the randomness of {excused} off")
        else:
            yield row._replace(judgement="the same, bit for bit", outcome="fine")
    elif found := by_value():
        yield row._replace(judgement=f"CHANGED: {worst_of(found)}", outcome="changed")
    elif not has_tolerance:
        yield row._replace(judgement="CHANGED in their bits", outcome="changed")
    elif found is None:
        yield row._replace(remedy="Keep each run's whole baselines folder beside its report")
    elif names := ", ".join(unproven()[:8]):
        yield row._replace(
            judgement=f"{names} changed, within a tolerance that would accept zeros too",
            remedy="Lower --atol and --rtol to well under the size of the outputs",
        )
    else:
        yield row._replace(judgement="within the tolerance", outcome="fine")


def worst_of(found: list[Difference]) -> str:
    one = furthest(found)
    what = one.summary
    if worst := one.worst:
        what = f"at {list(worst.index)} was {worst.expected}, is {worst.actual}"
    flags = passing_tolerance(found, "--")
    return f"the worst element, {one.output} {what}; " + (
        f"{flags} would pass" if flags else "far beyond rounding"
    )


def conclusion(rows: list[Change], reasons: list[str]) -> tuple[int, str, str]:
    """The exit code, its word and the sentence that follows it."""

    def named(outcome: str) -> str:
        return ", ".join(f"{row.model} {row.what}" for row in rows if row.outcome == outcome)

    if reasons:
        return 2, "NOT COMPARABLE", f"{'; '.join(reasons)}."
    worse, changed = named("worse"), named("changed")
    if worse:
        known = all(row.judgement == "still there" for row in rows if row.outcome == "worse")
        also = f" Changed: {changed}." if changed else ""
        return 1, "STILL FAILING" if known else "WORSE", f"{worse}.{also}"
    if changed:
        return 1, "CHANGED", f"{changed}."
    if unjudged := named("not judged"):
        remedies = dict.fromkeys(row.remedy for row in rows if row.remedy)
        return 2, "NOT JUDGED", f"{unjudged}. {'. '.join(remedies)}."
    return 0, "NO WORSE", "nothing got worse by more than is allowed."


def findings(a: Report, b: Report) -> Iterator[Change]:
    before, after = (
        {(f.model or "(run)", f.kind): f.severity for f in reversed(report.findings)}
        for report in (a, b)
    )
    for key in before | after:
        was, now = before.get(key, "none"), after.get(key, "none")
        word = "still there" if was == now else "gone" if now == "none" else "NEW"
        word = "milder" if (was, now) == ("fail", "warn") else word
        yield Change(*key, was, now, word, "worse" if now == "fail" else "fine")
