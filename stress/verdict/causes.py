"""From triage's evidence to the cause of a mismatch."""

import math
from collections import Counter
from typing import NamedTuple

from stress.schema.facts import Evidence, Repeats
from stress.schema.report import Cause
from stress.schema.units import counted

DECISIVE = 5  # wrong results that the solo runs should have shown, for their absence to count


class Explanation(NamedTuple):
    cause: Cause
    evidence: str
    next_step: str


def explain(seen: Evidence | None) -> Explanation:
    seen = seen or Evidence()
    alone, fresh = seen.alone, seen.fresh
    if core := explain_core(seen.cpu_answers):
        return core
    if seen.unwritten or seen.holds_sample is not None:
        held = "the poison put there before the call"
        if not seen.unwritten:
            held = f"the answer to sample {seen.holds_sample}"
        return Explanation(
            "stale",
            f"The wrong elements hold {held}, so this call never wrote them.",
            "Look for a skipped kernel, a missing synchronization or a reused buffer.",
        )
    if seen.random_operator:
        return Explanation(
            "nondeterministic",
            "The output depends on a random operator, yet it never varied in the solo repeats, so "
            "it was not excused.",
            "Give inputs that turn the randomness off, or on in every call; or a tolerance.",
        )
    if not alone.runs:
        retry = {True: "A retry was right. ", False: "A retry was wrong too. ", None: ""}
        return Explanation(
            "unknown",
            f"{retry[seen.retry_right]}The rest of triage runs when the workers end.",
            "If the run ended before that, replay the failure.",
        )
    if alone.wrong and alone.distinct > 1 and later_wrong(fresh):
        return Explanation(
            "nondeterministic",
            f"Alone, the same input gave {alone.distinct} or more results in "
            f"{alone.runs} runs, and a fresh session varies too.",
            suggest_tolerance(seen),
        )
    if seen.on_first_call == seen.mismatches and not alone.wrong:
        again = "did it again" if fresh.first_wrong else "did not do it again"
        return Explanation(
            "first-run",
            f"Only a session's very first call was wrong. A fresh session {again}.",
            "Look for lazy initialization or autotuning; until it is fixed, discard one call.",
        )
    stayed_wrong = seen.reloaded and seen.retry_right is False and not seen.had_company
    if (alone.wrong > alone.runs / 2 or stayed_wrong) and fresh.runs and not fresh.first_wrong:
        repeats = f"{alone.wrong} of {alone.runs} runs alone" if alone.wrong else "a retry"
        return Explanation(
            "session-state",
            f"The same session stayed wrong ({repeats}), while a fresh session is right.",
            "Look for corrupted weights or state that a kernel keeps between calls.",
        )
    if alone.wrong:
        return unknown(
            f"It was wrong in {share_wrong(alone)} alone, "
            f"and {share_wrong(fresh)} in a new session."
        )
    rate = seen.mismatches / max(1, seen.calls)
    if seen.had_company and seen.mismatches > 2 and rate * alone.runs >= DECISIVE:
        return Explanation(
            "concurrency",
            f"{rate:.1%} of calls were wrong beside other calls, and none of {alone.runs} alone.",
            "Look for state shared between threads; --isolate shows whether processes share it.",
        )
    if seen.retry_right is not False and (seen.mismatches <= seen.sessions or not seen.had_company):
        return Explanation(
            "transient",
            f"{counted(seen.mismatches, 'call')} of {seen.calls:,} went wrong. The same sample "
            f"was then right in {alone.runs:,} runs alone.",
            "Suspect memory, power or heat. Soak for longer, and see if another machine does it.",
        )
    return unknown(
        f"It is too rare ({seen.mismatches:,} in {seen.calls:,}) for {alone.runs} right runs "
        "alone to clear the model."
    )


def explain_core(answers: dict[int, tuple[int, ...]]) -> Explanation | None:
    steady = {cpu: each[0] for cpu, each in answers.items() if each[1:] and len(set(each)) == 1}
    if not steady:
        return None
    votes = Counter(steady.values())
    usual = max(votes, key=lambda answer: (votes[answer], answer == 0))
    odd = [
        cpu
        for cpu, each in answers.items()
        if steady.get(cpu, usual) != usual
        or (len(each) >= 8 and each.count(usual) <= len(each) / 2)
    ]
    if not odd:
        return None
    sound = [cpu for cpu, answer in steady.items() if answer == usual]
    evidence = (
        f"Alone, {cpu_list(odd)} gave another result than {cpu_list(sound)}, time after time."
    )
    if len(sound) <= len(odd) and all(cpu in steady for cpu in odd):
        evidence += " With no majority, either side may be the faulty one."
    return Explanation(
        "core",
        evidence,
        "Check each CPU against a trusted --reference with --pin. Cores of different kinds can "
        "also round differently.",
    )


def cpu_list(cpus: list[int]) -> str:
    if len(cpus) > 8:
        return f"{len(cpus)} CPUs"
    return f"CPU{'s' * (len(cpus) > 1)} {', '.join(map(str, cpus))}"


def later_wrong(repeats: Repeats) -> int:
    return repeats.wrong - repeats.first_wrong


def share_wrong(repeats: Repeats) -> str:
    return f"{repeats.wrong} of {repeats.runs} runs"


def unknown(evidence: str) -> Explanation:
    return Explanation("unknown", evidence, "Replay it for longer, alone and then under load.")


def suggest_tolerance(seen: Evidence) -> str:
    if flags := tolerance_flags(seen.atol_needed, seen.rtol_needed, "--"):
        return f"If this much variation is acceptable, {flags} would have passed."
    return "No tolerance would have passed: the results differ in more than their values."


def tolerance_flags(atol: float | None, rtol: float | None, prefix: str) -> str:
    needs = {"atol": atol, "rtol": rtol}
    return " or ".join(f"{prefix}{k} {round_up(v):g}" for k, v in needs.items() if v is not None)


def round_up(value: float) -> float:
    """To two significant digits, and never down."""
    if value < 1e-300:
        return 1e-300 if value else 0.0
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / unit * (1 + 1e-9)) * unit:.2g}")
