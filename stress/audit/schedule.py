"""What a quick audit and a deep one spend their time on."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from stress.audit.auditor import Auditor
from stress.audit.findings import Case
from stress.audit.shrinking import Shown
from stress.audit.subject import Subject
from stress.audit.symptoms import Experiment
from stress.runtime.apart import first_crash
from stress.runtime.values import is_plain_tensor
from stress.system.limits import cpu_budget

QUICK_NODE_S, DEEP_NODE_SHARE = 0.1, 0.05  # that the reference may spend on one node
HARD_ROUNDS = 3
REPEATS_SHARE, MOST_REPEATS_S = 0.05, 2.0
MANY_THREADS = 4


def quick_audit(
    auditor: Auditor, cases: Sequence[Case], budget_s: float, load_s: float
) -> Iterator[None]:
    """The first case is always audited to its end. Yields after each."""
    surveyor, started = auditor.surveyor, time.monotonic()
    deadline, last_s = started + budget_s, 0.0
    surveyor.deadline, surveyor.node_limit_s = deadline, QUICK_NODE_S
    auditor.trace_until = deadline - 2 * load_s - budget_s / 2
    for number, case in enumerate(cases):
        if number and (began := time.monotonic()) + last_s > deadline and case.answers is not None:
            return
        if number and began + last_s + load_s > deadline and not case.is_hard:
            continue
        began = time.monotonic()
        auditor.audit(case)
        surveyor.new_kinds_only, last_s = False, time.monotonic() - began
        yield


def deep_audit(
    auditor: Auditor,
    cases: Sequence[Case],
    hard_round: Callable[[int], list[Case]],
    budget_s: float,
) -> Iterator[None]:
    """Yields after each step. The first case and the repeats run whatever the budget."""
    surveyor, deadline = auditor.surveyor, time.monotonic() + budget_s
    surveyor.deadline = auditor.trace_until = deadline
    surveyor.node_limit_s, surveyor.new_kinds_only = budget_s * DEEP_NODE_SHARE, False
    first, *others = cases
    auditor.audit(first)
    yield
    repeats_s = min(MOST_REPEATS_S, budget_s * REPEATS_SHARE)
    yield from look_for_variation(auditor, first, others[-1:], repeats_s)
    waiting = others
    for number in range(HARD_ROUNDS):
        hard = survivors(auditor, hard_round(number))
        for case in (*waiting[:1], *hard, *waiting[1:]):
            if time.monotonic() > deadline or auditor.findings.is_full:
                return
            if auditor.audit(case) and case.is_hard:
                pursue_in_model(auditor, auditor.subject, auditor.experiments.unset_memory, case)
            yield
        waiting = []


def look_for_variation(
    auditor: Auditor, case: Case, others: Sequence[Case], seconds: float
) -> Iterator[None]:
    subject, experiments = auditor.subject, auditor.experiments
    pursue_in_model(auditor, subject, experiments.unset_memory, case)
    between = [auditor.plain.all_tensors(auditor.model, other.inputs) for other in others]
    many = max(subject.settings.intra_threads, min(MANY_THREADS, 2 * cpu_budget()))
    for threads in dict.fromkeys((subject.settings.intra_threads, 1, many)):
        yield
        if not auditor.findings.found:
            on_these = subject.with_settings(intra_threads=threads)
            pursue_in_model(auditor, on_these, partial(experiments.varies, seconds, between), case)
            if threads != subject.settings.intra_threads and not auditor.findings.found:
                auditor.audit_with(on_these, case)


def pursue_in_model(auditor: Auditor, subject: Subject, experiment: Experiment, case: Case) -> None:
    if not auditor.has_random_outputs and (
        sighting := experiment(subject, auditor.model, case.inputs)
    ):
        values = auditor.plain.all_tensors(auditor.model, case.inputs)
        auditor.findings.report(subject, experiment, Shown(auditor.model, sighting), values, case)


def survivors(auditor: Auditor, cases: list[Case]) -> list[Case]:
    """Those that do not crash a process of their own. The first crash is shrunk and reported."""
    subject, model = auditor.subject, auditor.model
    waiting = [case for case in cases if all(map(is_plain_tensor, case.inputs.values()))]
    safe: list[Case] = []
    while waiting:
        with subject.loading():
            inputs = [case.inputs for case in waiting]
            crash = first_crash(subject.model, subject.settings, model.scope.content, inputs)
        if not crash:
            break
        auditor.explain_crash(waiting[crash.number], crash.ending)
        safe, waiting = safe + waiting[: crash.number], waiting[crash.number + 1 :]
    return safe + waiting
