"""Gather evidence on why an output was wrong. None of it enters the measured figures."""

import time
from collections.abc import Callable
from contextlib import suppress

from stress.engine.model import Model
from stress.engine.retrier import RIGHT, Retrier
from stress.schema.facts import EARLY_CALLS, Evidence, Phase, Repeats, settles_early
from stress.schema.messages import Explained
from stress.schema.report import ALONE_PHASES
from stress.system.cpus import running_on
from stress.system.limits import CAN_PIN
from stress.system.memory import FILLS, new_memory_filled_with
from stress.tensors.differences import differences
from stress.tensors.poison import is_unwritten
from stress.tensors.types import Values
from stress.workload.episodes import Step
from stress.workload.failures import CallId

BUDGET_S = 1.0  # for each experiment
FEWEST_RUNS, USUAL_RUNS, MOST_RUNS = 2, 16, 5000


def first_look(model: Model, failed: CallId, actual: Values) -> None:
    """What can be learnt only at once: what the wrong values are, and whether they come again."""
    assert model.checker
    model.failures.note(
        unwritten=is_unwritten(failed.step.baseline, actual),
        holds_sample=model.checker.held_sample(failed.step, actual, failed.previous),
    )
    retry = Retrier(model, failed).on(model.sessions.of(failed.worker))
    model.failures.note(retry_right=retry() == RIGHT)
    model.context.send(Explained(model.index, model.failures.evidence))


def look_on_this_thread(model: Model, worker: int) -> None:
    """Once all workers have ended. A call can leave state in its thread, as a rounding mode."""
    failed = model.failures.first_mismatch
    if failed and failed.worker == worker and model.failures.evidence.retry_right is False:
        with suppress(Exception):  # its session may have failed to reload
            retry = Retrier(model, failed).on(model.sessions.of(worker))
            model.failures.note(on_its_thread=repeats(retry, USUAL_RUNS))


def gather_evidence(model: Model) -> Evidence:
    """The part of triage that needs a quiet machine."""
    failed, plan, log = model.failures.first_mismatch, model.context.plan, model.failures
    assert failed
    company = plan.threads_at_once > 1 or (plan.schedule == "interleave" and len(plan.models) > 1)
    log.note(
        sessions=len(model.sessions),
        on_device=model.plan.on_device,
        had_company=company and failed.phase.label not in ALONE_PHASES,
        random_operator=bool(log.mismatched_outputs & model.workload.random_outputs),
    )
    # Enough runs that a fault as frequent as it was among the workers would show ten times.
    runs = min(MOST_RUNS, max(2 * USUAL_RUNS, 10 * log.evidence.calls // log.evidence.mismatches))
    for experiment in (
        alone_and_fresh,
        against_a_sound_baseline,
        after_each_sample,
        in_filled_memory,
        with_one_thread,
    ):
        with suppress(Exception):  # a session that no longer loads leaves the cause unknown
            experiment(model, failed, runs)
    if settles_early(log.evidence):
        with suppress(Exception):
            correct_sides(model, failed)
    return log.evidence


def alone_and_fresh(model: Model, failed: CallId, runs: int) -> None:
    retrier, sessions = Retrier(model, failed), model.sessions
    session = sessions.of(failed.worker)
    # A session's own threads must be free to run beside the one that calls it.
    with running_on(model.cpus[:1] if sessions.settings.intra_threads == 1 else model.cpus):
        model.failures.note(alone=repeats(retrier.on(session), runs))
        fresh = retrier.on(sessions.fresh(failed.worker, sessions.settings))
        model.failures.note(fresh=repeats(fresh, EARLY_CALLS + USUAL_RUNS))


def against_a_sound_baseline(model: Model, failed: CallId, runs: int) -> None:
    """A new input's first and third calls, made among other workers, can be wrong alike."""
    log, anchor = model.failures, model.workload.steps[0]
    seen, session = log.evidence, model.sessions.of(failed.worker)
    is_always_wrong = all(0 < each.wrong == each.runs for each in (seen.alone, seen.fresh))
    if not (failed.step.is_new and seen.had_company and is_always_wrong):
        return
    if Retrier(model, failed._replace(step=anchor)).on(session)() != RIGHT:
        return
    doubted = failed.step.baseline
    correct_sides(model, failed)
    if failed.step.baseline is not doubted:  # what was seen so far was held to the wrong side
        log.note(retry_right=None)
        alone_and_fresh(model, failed, runs)


def after_each_sample(model: Model, failed: CallId, _: int) -> None:
    """Whether the result is decided by the call before."""
    retrier, session = Retrier(model, failed), model.sessions.of(failed.worker)
    anchors, deadline = model.workload.steps, time.monotonic() + BUDGET_S

    def steady_answer(previous: Step, runs: int) -> int | None:
        retry = retrier.on(session, after=previous)
        answers = {retry() for _ in range(runs)}
        return answers.pop() if len(answers) == 1 else None

    with running_on(model.cpus[:1]):
        own = steady_answer(failed.step, 3)
        for previous in filter(None, (failed.previous, *anchors[:: max(1, len(anchors) // 16)])):
            if own is None or time.monotonic() > deadline:
                return
            other = steady_answer(previous, 2)
            if other not in (None, own) and (
                steady_answer(failed.step, 4),
                steady_answer(previous, 4),
            ) == (own, other):
                model.failures.note(history=(failed.step.sample, previous.sample))
                return


def in_filled_memory(model: Model, failed: CallId, _: int) -> None:
    """Whether the result is decided by what lay in memory that the call was given."""
    settings = model.sessions.settings._replace(reuses_memory=False, shared_arena=False)
    retrier, session = Retrier(model, failed), model.sessions.fresh(failed.worker, settings)
    answers = []
    with running_on(model.cpus[:1]):
        retrier.on(session)()  # a session's first call is a question of its own
        for fill in FILLS * 3:
            with new_memory_filled_with(fill):
                answers.append(retrier.on(session, fill=fill)())
    model.failures.note(
        follows_unset_memory=answers[0] != answers[1] and answers == answers[:2] * 3
    )


def with_one_thread(model: Model, failed: CallId, runs: int) -> None:
    """A session's other threads would also stay on other CPUs, so this one visits each."""
    sessions = model.sessions
    session = sessions.fresh(failed.worker, sessions.settings._replace(intra_threads=1))
    retry = Retrier(model, failed).on(session)
    retry()
    if CAN_PIN and len(model.cpus) > 1:
        model.failures.note(cpu_answers=on_each_cpu(model, retry))
    if sessions.settings.intra_threads != 1:
        with running_on(model.cpus[:1]):
            model.failures.note(one_thread=repeats(retry, max(runs, 16 * USUAL_RUNS), 2 * BUDGET_S))


def repeats(retry: Callable[[], int], runs: int, budget_s: float = BUDGET_S) -> Repeats:
    deadline, results = time.monotonic() + budget_s, list[int]()
    while len(results) < FEWEST_RUNS or (len(results) < runs and time.monotonic() < deadline):
        results.append(retry())
    wrong, last = len(results) - results.count(RIGHT), results[-1]
    settled_after = max((run for run, result in enumerate(results, 1) if result != last), default=0)
    return Repeats(len(results), wrong, len(set(results)), results[0] != RIGHT, last, settled_after)


def on_each_cpu(model: Model, retry: Callable[[], int]) -> dict[int, tuple[int, ...]]:
    """Go round the CPUs several times, so that a change over time does not look like a CPU's."""
    deadline, likeliest = time.monotonic() + 2 * BUDGET_S, (model.cpus[0], model.failures.first_cpu)
    seen: dict[int, tuple[int, ...]] = {}
    for turn in range(USUAL_RUNS):
        for cpu in model.cpus:
            if time.monotonic() < deadline or (cpu in likeliest and turn < FEWEST_RUNS):
                with running_on([cpu]):
                    seen[cpu] = (*seen.get(cpu, ()), retry())
    return seen


def correct_sides(model: Model, failed: CallId) -> None:
    """Where the session has settled on what was taken for wrong, the baseline is the wrong side."""
    assert model.checker
    checker, session = model.checker, model.sessions.of(failed.worker)
    for failure, step, actual in model.failures.kept_mismatches:
        with model.statuses[failed.worker].showing(Phase.TRIAGE, failure.inference, step.sample):
            settled = session.part(step.part).run(step.whole_feed())
        if checker.agree(actual, settled) and not checker.agree(actual, step.baseline):
            found = differences(checker.checked_part(actual), step.baseline, checker.tolerance)
            model.failures.reverse(failure, actual, step.baseline, found)
            if step.is_new:  # an anchor's is shared with other mismatches
                step.baseline, step.bands = actual, {}
