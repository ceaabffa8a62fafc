"""Gather evidence on why an output was wrong. None of it enters the measured figures."""

import time
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from stress.engine.model import Model
from stress.runtime.session import Session
from stress.schema.facts import Evidence, Phase, Repeats
from stress.schema.messages import Explained
from stress.system.cpus import running_on
from stress.system.limits import CAN_PIN
from stress.tensors.differences import differences
from stress.tensors.poison import is_unwritten
from stress.tensors.types import Values, copied
from stress.workload.calls import make_calls
from stress.workload.failures import CallId

BUDGET_S = 1.0
FEWEST_RUNS, USUAL_RUNS, MOST_RUNS = 2, 16, 5000
ANSWERS_KEPT = 8
RIGHT, FAILED = 0, -1


def first_look(model: Model, failed: CallId, actual: Values) -> None:
    """What can be learnt only at once: what the wrong values are, and whether they come again."""
    assert model.checker
    model.failures.note(
        unwritten=is_unwritten(failed.step.baseline, actual),
        holds_sample=model.checker.held_sample(failed.step, actual),
    )
    retry = next(answers(model, model.sessions.of(failed.worker), failed))
    model.failures.note(retry_right=retry == RIGHT)
    model.context.send(Explained(model.index, model.failures.evidence))


def gather_evidence(model: Model) -> Evidence:
    """The part of triage that needs a quiet machine."""
    failed, plan, sessions = model.failures.first_mismatch, model.context.plan, model.sessions
    assert failed
    company = plan.threads_at_once > 1 or (plan.schedule == "interleave" and len(plan.models) > 1)
    seen = replace(
        model.failures.evidence,
        sessions=len(sessions),
        had_company=company and failed.phase != Phase.BASELINE,
        random_operator=bool(model.failures.mismatched_outputs & model.workload.random_outputs),
    )
    # Enough runs that a fault as frequent as it was among the workers would show ten times.
    runs = min(MOST_RUNS, max(2 * USUAL_RUNS, 10 * seen.calls // seen.mismatches))
    with suppress(Exception):  # a session that no longer loads leaves the cause unknown
        with running_on(model.cpus[:1]):
            seen = replace(seen, alone=repeats(model, sessions.of(failed.worker), failed, runs))
            fresh = sessions.fresh(failed.worker, sessions.settings)
            seen = replace(seen, fresh=repeats(model, fresh, failed, min(runs, 4 * USUAL_RUNS)))
        if CAN_PIN and len(model.cpus) > 1:
            if sessions.settings.intra_threads != 1:  # its other threads would stay on other CPUs
                del fresh
                fresh = sessions.fresh(failed.worker, sessions.settings._replace(intra_threads=1))
            seen = replace(seen, cpu_answers=on_each_cpu(model, fresh, failed))
    return seen


def answers(model: Model, session: Session, failed: CallId) -> Iterator[int]:
    """Run the episode up to the step that failed, again and again. Equal results get one number."""
    checker = model.checker
    assert checker
    episode = model.workload.episodes[failed.step.sample].up_to(failed.step)
    calls = make_calls(session, checker, episode.steps)
    status = model.statuses[failed.worker]
    wrong: list[Values] = []
    while True:
        try:
            for call in calls:
                with status.showing(Phase.TRIAGE, failed.number, failed.step.sample):
                    if call.before:
                        call.before()
                    call.run()
        except Exception:
            yield FAILED
            continue
        outputs = calls[-1].outputs()
        if not checker.mismatches(failed.step, outputs):
            yield RIGHT
            continue
        same = (not differences(known, outputs, checker.tolerance) for known in wrong)
        number = next((n for n, equal in enumerate(same) if equal), len(wrong))
        if number == len(wrong) < ANSWERS_KEPT:
            wrong.append({name: copied(v) for name, v in checker.checked_part(outputs).items()})
        yield number + 1


def repeats(model: Model, session: Session, failed: CallId, runs: int) -> Repeats:
    deadline, results = time.monotonic() + BUDGET_S, []
    for answer in answers(model, session, failed):
        results.append(answer)
        if len(results) >= runs or (len(results) >= FEWEST_RUNS and time.monotonic() > deadline):
            break
    wrong = len(results) - results.count(RIGHT)
    return Repeats(len(results), wrong, len(set(results)), results[0] != RIGHT)


def on_each_cpu(model: Model, session: Session, failed: CallId) -> dict[int, tuple[int, ...]]:
    """Go round the CPUs several times, so that a change over time does not look like a CPU's."""
    deadline, results = time.monotonic() + 2 * BUDGET_S, answers(model, session, failed)
    next(results)  # a session's first call is a question of its own
    likeliest = (model.cpus[0], model.failures.first_cpu)
    seen: dict[int, tuple[int, ...]] = {}
    for turn in range(USUAL_RUNS):
        for cpu in model.cpus:
            if time.monotonic() < deadline or (cpu in likeliest and turn < FEWEST_RUNS):
                with running_on([cpu]):
                    seen[cpu] = (*seen.get(cpu, ()), next(results))
    return seen
