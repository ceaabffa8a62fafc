"""Word a model's slow spells as a finding."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec.structs import replace

from stress.schema.report import Finding
from stress.schema.units import figure, show_clock, show_ms
from stress.verdict.drift import Drift, Spell
from stress.verdict.leaks import LASTING_S
from stress.verdict.standing import provisional

MEASURES = {
    "median": "the median {}",
    "mean": "the mean {}, which sets the throughput,",
    "p99": "the p99 {}",
}


def slowdown(model: str, drifts: Sequence[Drift], ended: bool) -> Finding | None:
    """The worst that the drifts show. Until the model's calls have `ended`, it may recover."""
    if spell := first(drift.severe.confirmed for drift in drifts):
        finding = spell_finding(model, spell, "fail", "It has not recovered.")
        is_lasting = spell.last_slow_at - spell.began >= LASTING_S
        return finding if ended or is_lasting else provisional(finding)
    if spell := first(drift.mild.confirmed for drift in drifts):
        return spell_finding(model, spell, "warn", "It has not recovered.")
    for spells in (*(drift.severe for drift in drifts), *(drift.mild for drift in drifts)):
        if past := spells.worst_ended:
            evidence = f"It recovered at {show_clock(past.last_slow_at)}."
            if spells.ended > 1:
                evidence += f" This was the longest of {spells.ended} slow spells."
            return replace(spell_finding(model, past, "warn", evidence), count=spells.ended)
    if ended and (spell := first(drift.severe.open for drift in drifts)):
        return spell_finding(
            model, spell, "warn", "The run ended before it was clear that it lasts."
        )
    return None


def first(spells: Iterable[Spell | None]) -> Spell | None:
    return next(filter(None, spells), None)


def spell_finding(
    model: str, spell: Spell, severity: Literal["fail", "warn"], evidence: str
) -> Finding:
    seen = spell.typical
    ratio, measure = seen.now_ms / seen.best_ms, MEASURES[seen.measure].format(seen.calls)
    if seen.crowded and severity == "warn":
        evidence += " Other programs took much of the CPU meanwhile."
    return Finding(
        "slowdown",
        severity,
        model,
        f"from {show_clock(spell.began)} on, {measure} took {figure(ratio)} times "
        f"as long as at its best: {show_ms(seen.now_ms)}, against {show_ms(seen.best_ms)}",
        evidence=evidence,
        next_step="Check temperature, clocks and other programs; then try --reload-every.",
        time_s=spell.began,
        figures={"ratio": ratio, "began_s": spell.began},
    )
