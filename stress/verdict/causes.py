"""From triage's evidence to the cause of a mismatch."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stress.schema.facts import Difference, Evidence, Repeats, largest, sample_name, settles_early
from stress.schema.report import Cause
from stress.schema.units import counted

DECISIVE = 5  # wrong results that the solo runs should have shown, for their absence to count

IGNORES_DETERMINISM = (
    "Some device kernels, such as CUDA's that add with atomics, ignore deterministic mode. "
)
# Another machine or runtime may also use other kernels and precisions, which round more.
ROUNDINGS_BETWEEN_MACHINES = 20


class Explanation(NamedTuple):
    cause: Cause
    evidence: str
    next_step: str
    cure: str | None = None


def explain(seen: Evidence | None) -> Explanation:
    """The first rule that the evidence fits decides."""
    seen = seen or Evidence()
    rules: list[Callable[[Evidence], Explanation | None]]
    rules = [unseen_inputs, overwrite, core, unset_memory, history, stale, random_operator, untried]
    rules += [first_calls, threads, nondeterministic, lasting_state, only_among_workers]
    return next(filter(None, (rule(seen) for rule in rules)))


def unseen_inputs(seen: Evidence) -> Explanation | None:
    if not seen.differs_from_fresh:
        return None
    return Explanation(
        "session-state",
        "At the end of the run, it answered new inputs otherwise than a fresh process did. "
        "Until then, each input had got the same answer twice.",
        "Look for a cache that fills up, or that takes one input, shape or address for another.",
    )


def overwrite(seen: Evidence) -> Explanation | None:
    if not seen.overwrote:
        return None
    return Explanation(
        "overwrite",
        "A call wrote outside its outputs: into an input, or the guard bytes around them.",
        "Look for an operator that works in place, or that writes past the end of a buffer.",
    )


def unset_memory(seen: Evidence) -> Explanation | None:
    if not seen.follows_unset_memory:
        return None
    return Explanation(
        "unset-memory",
        "Its result changes with what lay in memory before the call, so the baseline may hold "
        "leftovers too.",
        "The result is corrupt, and no tolerance mends it. Look for a kernel that reads memory "
        "before it writes it, or leaves part of its output unwritten.",
    )


def history(seen: Evidence) -> Explanation | None:
    if not seen.history:
        return None
    own, other = map(sample_name, seen.history)
    return Explanation(
        "history",
        f"Alone, {own} always gives one result after itself, and another after {other}.",
        "Look for a buffer, a size or a result that a kernel keeps from one call to the next.",
    )


def stale(seen: Evidence) -> Explanation | None:
    if not seen.unwritten and seen.holds_sample is None:
        return None
    held = "the poison put there before the call"
    if not seen.unwritten:
        held = f"the answer to {sample_name(seen.holds_sample)}"
    return Explanation(
        "stale",
        f"The wrong elements hold {held}, so this call never wrote them.",
        "Look for a skipped kernel, a missing synchronization or a reused buffer.",
    )


def random_operator(seen: Evidence) -> Explanation | None:
    if not seen.random_operator:
        return None
    return Explanation(
        "nondeterministic",
        "The output depends on a random operator that could not be replaced by fixed noise, and "
        "it never varied in the solo repeats, so it was not excused.",
        "Give inputs that turn the randomness off, or run the model as an .onnx file.",
    )


def untried(seen: Evidence) -> Explanation | None:
    if seen.alone.runs:
        return None
    retry = {True: "A retry was right. ", False: "A retry was wrong too. ", None: ""}
    return Explanation(
        "unknown",
        f"{retry[seen.retry_right]}Its cause is looked for when the run ends.",
        "If the run ended before that, replay the failure.",
    )


def first_calls(seen: Evidence) -> Explanation | None:
    alone, fresh = seen.alone, seen.fresh
    advice = "Look for lazy initialization or autotuning; until it is fixed, discard those calls."
    # One wrong call in the midst of right ones is a flaw of that call, and not of the start.
    if settles_early(seen) and fresh.first_wrong != bool(alone.wrong):
        calls = (
            "call differs" if fresh.settled_after == 1 else f"{fresh.settled_after} calls differ"
        )
        evidence = f"In a fresh session too, the first {calls} from all that follow."
        if alone.wrong:
            evidence += " The baselines came from those, so every later call counts as a mismatch."
        return Explanation("first-run", evidence, advice)
    if seen.in_throwaway and not alone.wrong:
        evidence = "Only the process's first calls were wrong, and no later session's."
        return Explanation("first-run", evidence, advice)
    if seen.on_first_call == seen.mismatches and not alone.wrong:
        evidence = "Only a session's very first call was wrong. A fresh one did not do it again."
        return Explanation("first-run", evidence, advice)
    return None


def threads(seen: Evidence) -> Explanation | None:
    alone, single = seen.alone, seen.one_thread
    # How often a run differs from the usual result, where the session has several threads.
    rate = max(
        min(each.wrong, each.runs - 1, each.settled_after) / max(1, each.runs)
        for each in (alone, seen.fresh)
    )
    varies_anew = seen.fresh.distinct > 1 or alone.distinct > 2 or alone.wrong < alone.runs / 2
    is_cured = single.distinct == 1 and rate * single.runs >= DECISIVE
    if not (is_cured and varies_anew and seen.mismatches > 2):
        return None
    return Explanation(
        "threads",
        f"With several threads in the session the result varies. With one, {single.runs:,} runs "
        "all gave the same.",
        f"Give --intra-threads 1, and report the race. {suggest_tolerance(seen)}",
        "--intra-threads 1",
    )


def nondeterministic(seen: Evidence) -> Explanation | None:
    alone = seen.alone
    if not (alone.wrong and alone.distinct > 1 and seen.fresh.wrong > seen.fresh.first_wrong):
        return None
    return Explanation(
        "nondeterministic",
        f"Alone, the same input gave {alone.distinct} results in {alone.runs} runs, and a fresh "
        "session varies too.",
        f"{IGNORES_DETERMINISM * seen.on_device}{suggest_tolerance(seen)}",
    )


def is_thread_state(seen: Evidence) -> bool:
    return 0 < seen.on_its_thread.wrong == seen.on_its_thread.runs and not seen.alone.wrong


def lasting_state(seen: Evidence) -> Explanation | None:
    alone, fresh = seen.alone, seen.fresh
    if is_thread_state(seen):
        return Explanation(
            "session-state",
            "It stayed wrong on its worker's thread, even alone, while the same session is "
            "right on another thread.",
            "Look for a call that changes the thread's state, such as its rounding mode.",
        )
    stayed_wrong = seen.reloaded and seen.retry_right is False and not seen.had_company
    if (alone.wrong > alone.runs / 2 or stayed_wrong) and fresh.runs and not fresh.first_wrong:
        how = f"{share_wrong(alone)} alone" if alone.wrong else "a retry"
        return Explanation(
            "session-state",
            f"The same session stayed wrong ({how}), while a fresh session is right.",
            "Look for corrupted weights or state that a kernel keeps between calls.",
        )
    if alone.wrong == alone.runs and fresh.wrong == fresh.runs > 0 and alone.distinct == 1:
        return Explanation(
            "session-state",
            "It stayed wrong alone, and so is every session opened since.",
            "Look for state that outlives a session: globals, shared weights, or the device.",
        )
    if alone.wrong:
        return unknown(
            f"It was wrong in {share_wrong(alone)} alone, "
            f"and {share_wrong(fresh)} in a new session."
        )
    return None


def only_among_workers(seen: Evidence) -> Explanation:
    alone, rate = seen.alone, seen.mismatches / max(1, seen.calls)
    is_decisive = seen.mismatches > 2 and rate * alone.runs >= DECISIVE
    if seen.had_company and is_decisive:
        return Explanation(
            "concurrency",
            f"{rate:.1%} of calls were wrong beside other calls, and none of {alone.runs} alone.",
            "Look for state shared between threads; --isolate shows whether processes share it.",
        )
    share = f"{counted(seen.mismatches, 'call')} of {seen.calls:,} went wrong"
    if seen.found_after_reload:
        return unknown(f"{share}, in a session that was reloaded before it could be tried again.")
    if seen.retry_right is not False and (
        seen.mismatches <= seen.sessions or not (seen.had_company or is_decisive)
    ):
        return Explanation(
            "transient",
            f"{share}. The same sample was then right in {alone.runs:,} runs alone.",
            "Suspect memory, power or heat. Soak for longer, and see if another machine does it.",
        )
    enough = "so something in the run itself brings it on" if is_decisive else "too few to tell"
    return unknown(f"{share}, and none of {alone.runs:,} runs alone afterwards: {enough}.")


def core(seen: Evidence) -> Explanation | None:
    answers = seen.cpu_answers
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


def share_wrong(repeats: Repeats) -> str:
    return f"{repeats.wrong} of {repeats.runs} runs"


def unknown(evidence: str) -> Explanation:
    return Explanation("unknown", evidence, "Replay it for longer, alone and then under load.")


def suggest_tolerance(seen: Evidence) -> str:
    if seen.roundings is not None and seen.roundings <= 1:
        flags = tolerance_flags(seen.atol_needed, seen.rtol_needed, "--")
        return f"The differences are the size of rounding. If that is acceptable, give {flags}."
    return "The differences are far beyond rounding, so the result is corrupt."


def passing_tolerance(found: Sequence[Difference], prefix: str) -> str:
    """The flags that would pass outputs from another machine. None is offered for a real error."""
    roundings = largest(each.roundings for each in found)
    if roundings is None or roundings > ROUNDINGS_BETWEEN_MACHINES:
        return ""
    atol, rtol = largest(d.atol_needed for d in found), largest(d.rtol_needed for d in found)
    return tolerance_flags(atol, rtol, prefix)


def tolerance_flags(atol: float | None, rtol: float | None, prefix: str) -> str:
    # An element near zero can need a relative tolerance that would pass anything.
    needs = {"atol": atol, "rtol": rtol if rtol is not None and rtol <= 0.1 else None}
    return " or ".join(f"{prefix}{k} {round_up(v):g}" for k, v in needs.items() if v is not None)


def round_up(value: float) -> float:
    """To two significant digits, and never down."""
    if value < 1e-300:
        return 1e-300 if value else 0.0
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / unit * (1 + 1e-9)) * unit:.2g}")
