"""What changed between two runs, and whether they can be compared at all."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean, median, stdev
from typing import NamedTuple

from stress.schema.report import ModelReport, Report
from stress.schema.units import MB, figure, show_bytes, show_ms

BLOCKS = 5
UNKNOWN_NOISE = 0.5  # for a run too short to show its own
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
    worse: bool
    unjudged: bool = False


def obstacles(a: Report, b: Report) -> Iterator[str]:
    """Why a difference between these runs would say nothing about an upgrade."""
    for side, report in (("first", a), ("second", b)):
        if report.verdict in ("error", "interrupted") or not report.complete:
            yield f"the {side} run did not finish"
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
            yield f"{old.label} is another file"
        elif old.samples and new.samples and old.samples.sha256 != new.samples.sha256:
            yield f"{old.label} had other inputs (give both the same --seed, --samples and shapes)"


def pairs(a: Report, b: Report) -> list[tuple[ModelReport, ModelReport]]:
    later = {model.label: model for model in b.models}
    return [(model, later[model.label]) for model in a.models if model.label in later]


def noise(values: list[float], steady: bool) -> float:
    """Three standard errors of the mean, as a share of it, taken over blocks of the run.

    A run under suspicion may not be steady, and its own decline must not count as its noise.
    """
    blocks = min(BLOCKS, len(values))
    if blocks < 3:
        return UNKNOWN_NOISE
    edges = [k * len(values) // blocks for k in range(blocks + 1)]
    means = [fmean(values[start:end]) for start, end in pairwise(edges)]
    deviation = stdev(means) if steady else median(abs(b - a) for a, b in pairwise(means))
    return float(3 * deviation / blocks**0.5 / fmean(means))


def speed(old: ModelReport, new: ModelReport, allowed: float) -> Change | None:
    if not old.throughput_per_s or not new.throughput_per_s:
        return None
    if old.pacing and old.pacing.rate_per_s and new.pacing:  # the rate fixes the throughput
        was, now = old.pacing.service_ms.p50, new.pacing.service_ms.p50
        what, field, slower = "service p50", "p50_ms", now / was
        shown = show_ms(was), show_ms(now)
    else:
        was, now = old.throughput_per_s, new.throughput_per_s
        what, field, slower = "per second", "throughput_per_s", was / now
        shown = figure(was), figure(now)
    spread = max(noise([getattr(p, field) for p in m.series], steady=m is old) for m in (old, new))
    too_slow, clear = slower - 1 > allowed, max(slower, 1 / slower) - 1 > spread
    if not clear:
        word = "too noisy to judge" if too_slow else "within the noise"
    elif slower < 1:
        word = "faster"
    else:
        word = "SLOWER" if too_slow else "slower, but allowed"
    judgement = f"{now / was - 1:+.1%} (noise {spread:.1%}): {word}"
    return Change(old.label, what, *shown, judgement, too_slow and clear, too_slow and not clear)


def memory(old: ModelReport, new: ModelReport, allowed: float) -> Change | None:
    was, now = old.peak_memory_bytes, new.peak_memory_bytes
    if not was or not now:
        return None
    worse = now > was * (1 + allowed) + MEMORY_SLACK
    judgement = f"{now / was - 1:+.1%}" + ": LARGER" * worse
    return Change(old.label, "process memory", show_bytes(was), show_bytes(now), judgement, worse)


def findings(a: Report, b: Report) -> Iterator[Change]:
    before, after = (
        {(f.model or "(run)", f.kind): f.severity for f in reversed(report.findings)}
        for report in (a, b)
    )
    for key in before | after:
        was, now = before.get(key, "none"), after.get(key, "none")
        word = "still there" if was == now else "gone" if now == "none" else "NEW"
        word = "milder" if (was, now) == ("fail", "warn") else word
        yield Change(*key, was, now, word, now == "fail")
