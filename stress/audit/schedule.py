"""What a quick audit and a deep one spend their time on."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from stress.audit.auditor import Auditor
from stress.audit.findings import Case
from stress.audit.reference import evaluator_class
from stress.audit.shrinking import Shown
from stress.audit.subject import Subject
from stress.audit.survey import OutOfTime
from stress.audit.symptoms import Experiment
from stress.runtime.values import is_plain_tensor
from stress.system.limits import cpu_budget
from stress.tensors.differences import tensors_in

QUICK_NODE_S, DEEP_NODE_SHARE = 0.1, 0.05  # that the reference may spend on one node
HARD_ROUNDS, TRIAL_SHARE, LEAST_TRIAL_S = 3, 0.1, 2.0
REPEATS_SHARE, MOST_REPEATS_S = 0.05, 2.0
MANY_THREADS = 4
COSTLY_SHARE = 0.05  # of the budget, for one input


def quick_audit(
    auditor: Auditor, cases: Sequence[Case], budget_s: float, load_s: float
) -> Iterator[None]:
    """Yields after each case."""
    evaluator_class()
    surveyor, deadline = auditor.surveyor, time.monotonic() + budget_s
    surveyor.deadline, surveyor.node_limit_s = deadline, QUICK_NODE_S
    auditor.trace_until = deadline - budget_s / 2 - 2 * load_s
    last_s = 0.0
    for number, case in enumerate(cases):
        if number == 2:  # by now every node has had its turn, and the soak is waiting
            deadline -= budget_s * 0.8
        began, needs_session = time.monotonic(), case.answers is None and not auditor.run_model
        if case.is_required:
            surveyor.deadline = max(deadline, began + budget_s / 2)
        if case.is_required or began + last_s + load_s * needs_session < deadline:
            auditor.audit(case)
            surveyor.new_kinds_only, last_s = False, time.monotonic() - began
            yield


def deep_audit(
    auditor: Auditor,
    cases: Sequence[Case],
    hard_round: Callable[[int], list[Case]],
    budget_s: float,
    load_s: float,
) -> Iterator[None]:
    """The first case and its repeats run whatever the budget. Yields after each step."""
    surveyor, deadline = auditor.surveyor, time.monotonic() + budget_s
    surveyor.deadline, auditor.trace_until = deadline, math.inf
    surveyor.node_limit_s, surveyor.new_kinds_only = budget_s * DEEP_NODE_SHARE, False
    first, *others = cases
    auditor.audit(first)
    if deadline - time.monotonic() < budget_s * (1 - COSTLY_SHARE):  # more inputs are worth more
        surveyor.new_kinds_only, auditor.trace_until = True, 0.0
    yield
    repeats_s = min(MOST_REPEATS_S, budget_s * REPEATS_SHARE)
    yield from look_for_variation(auditor, first, others[-1:], repeats_s)
    surveyor.give_up_at = deadline + budget_s / 10
    trial_s = max(LEAST_TRIAL_S, budget_s * TRIAL_SHARE) + 2 * load_s
    hard = (
        c for n in range(HARD_ROUNDS) for c in survivors(auditor, hard_round(n), trial_s, deadline)
    )
    in_turns = itertools.chain.from_iterable(itertools.zip_longest(others, hard, hard, hard))
    with suppress(OutOfTime):
        for case in filter(None, in_turns):
            if time.monotonic() > deadline or auditor.findings.is_full:
                return
            if auditor.audit(case) and case.is_hard:
                pursue_in_model(auditor, auditor.subject, auditor.experiments.unset_memory, case)
            yield


def further_audit(
    auditor: Auditor, cases: Iterable[Case], budget_s: float, last_s: float
) -> Iterator[None]:
    """For a fault that only some inputs have. `last_s` is about how long one will take."""
    deadline = time.monotonic() + budget_s
    surveyor, auditor.trace_until = auditor.surveyor, 0.0
    surveyor.deadline, surveyor.give_up_at, surveyor.new_kinds_only = deadline, math.inf, True
    for case in cases:
        if (began := time.monotonic()) + last_s > deadline or auditor.findings.found:
            return
        auditor.audit(case)
        last_s = time.monotonic() - began
        yield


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
        observed := experiment(subject, auditor.model, case.inputs)
    ):
        values = auditor.plain.all_tensors(auditor.model, case.inputs)
        auditor.findings.report(subject, experiment, Shown(auditor.model, observed), values, case)


def survivors(
    auditor: Auditor, cases: list[Case], limit_s: float, deadline: float
) -> Iterator[Case]:
    """Those that a process of their own returns from in time. A crash is shrunk and reported."""
    waiting = [case for case in cases if all(map(is_plain_tensor, case.inputs.values()))]
    content = auditor.model.scope.content
    while waiting and time.monotonic() < deadline:
        returned, crash = auditor.subject.apart(content, [c.inputs for c in waiting], limit_s)
        if crash:
            auditor.explain_crash(waiting[returned], crash)
        for case in waiting[:returned]:
            # Our second opinion must not be what crashes, as it may on empty tensors.
            has_empty = not all(array.size for array in tensors_in(case.inputs))
            if not (
                has_empty and auditor.subject.plain().apart(content, [case.inputs], limit_s).crash
            ):
                yield case
        # The one that the time ran out on gets a whole turn, unless it has had one.
        waiting = waiting[returned + bool(crash or not returned) :]
