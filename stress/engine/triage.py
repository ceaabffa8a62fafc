"""Gather evidence on why an output was wrong. None of it enters the measured figures."""

import time
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from stress.beacons import Phase
from stress.engine.baseline import held_sample
from stress.engine.calls import make_calls
from stress.engine.cpus import running_on
from stress.engine.failures import Place
from stress.engine.model import Model
from stress.facts import Evidence, Trial
from stress.machine import CAN_PIN
from stress.messages import Explained
from stress.runtime.session import Session
from stress.tensors.compare import differences
from stress.tensors.poison import is_unwritten
from stress.tensors.types import Values, copied

STEP_BUDGET_S = 1.0
FEWEST_RUNS, USUAL_RUNS, MOST_RUNS = 2, 16, 5000
ANSWERS_KEPT = 8
RIGHT, FAILED = 0, -1


def first_look(model: Model, place: Place, actual: Values) -> None:
    """What can be learnt only at once: what the wrong values are, and whether they come again."""
    assert model.checker
    model.failures.note(
        unwritten=is_unwritten(model.checker.baselines[place.sample], actual),
        holds_sample=held_sample(model.checker, place.sample, actual),
    )
    retry = next(answers(model, model.session_of(place.worker), place))
    model.failures.note(retry_right=retry == RIGHT)
    model.context.send(Explained(model.index, model.failures.evidence))


def gather_evidence(model: Model) -> Evidence:
    """The steps that need a quiet machine."""
    place, plan, seen = model.failures.first_mismatch, model.context.plan, model.failures.evidence
    assert place
    in_load = place.phase != Phase.BASELINE
    company = plan.threads_at_once > 1 or (plan.schedule == "interleave" and len(plan.models) > 1)
    seen = replace(seen, calls=model.calls, sessions=len(model.sessions))
    random = bool(model.failures.mismatched_outputs & model.prepared.random_outputs)
    seen = replace(seen, had_company=company and in_load, random_operator=random)
    # Enough runs that a fault as frequent as it was under load would show ten times.
    runs = min(MOST_RUNS, max(2 * USUAL_RUNS, 10 * model.calls // seen.mismatches))
    beacon = model.beacons[place.worker]
    with suppress(Exception):  # a session that no longer loads leaves the cause unknown
        with running_on(model.cpus[:1]):
            seen = replace(seen, alone=trial(model, model.session_of(place.worker), place, runs))
            fresh = model.open_session(beacon, model.settings)
            seen = replace(seen, fresh=trial(model, fresh, place, min(runs, 4 * USUAL_RUNS)))
        if CAN_PIN and len(model.cpus) > 1:
            if model.settings.intra_threads != 1:  # its other threads would stay on other CPUs
                del fresh
                fresh = model.open_session(beacon, model.settings._replace(intra_threads=1))
            seen = replace(seen, cpu_answers=on_each_cpu(model, fresh, place))
    return seen


def answers(model: Model, session: Session, place: Place) -> Iterator[int]:
    """Run the sample again and again, numbering its results so that equal ones match."""
    checker = model.checker
    assert checker
    (call,) = make_calls(session, model.prepared, checker, [place.sample])
    wrong: list[Values] = []
    while True:
        try:
            with model.beacons[place.worker].showing(Phase.TRIAGE, place.number, place.sample):
                if call.before:
                    call.before()
                call.run()
        except Exception:
            yield FAILED
            continue
        outputs = call.outputs()
        if not checker.mismatches(place.sample, outputs):
            yield RIGHT
            continue
        same = (not differences(known, outputs, checker.tolerance) for known in wrong)
        number = next((n for n, equal in enumerate(same) if equal), len(wrong))
        if number == len(wrong) < ANSWERS_KEPT:
            wrong.append({name: copied(v) for name, v in checker.compared(outputs).items()})
        yield number + 1


def trial(model: Model, session: Session, place: Place, runs: int) -> Trial:
    deadline, results = time.monotonic() + STEP_BUDGET_S, []
    for answer in answers(model, session, place):
        results.append(answer)
        if len(results) >= runs or (len(results) >= FEWEST_RUNS and time.monotonic() > deadline):
            break
    wrong = len(results) - results.count(RIGHT)
    return Trial(len(results), wrong, len(set(results)), results[0] != RIGHT)


def on_each_cpu(model: Model, session: Session, place: Place) -> dict[int, tuple[int, ...]]:
    """Go round the CPUs several times, so that a change over time does not look like a CPU's."""
    deadline, results = time.monotonic() + 2 * STEP_BUDGET_S, answers(model, session, place)
    next(results)  # a session's first call is a question of its own
    likeliest = (model.cpus[0], model.failures.first_cpu)
    seen: dict[int, tuple[int, ...]] = {}
    for turn in range(USUAL_RUNS):
        for cpu in model.cpus:
            if time.monotonic() < deadline or (cpu in likeliest and turn < FEWEST_RUNS):
                with running_on([cpu]):
                    seen[cpu] = (*seen.get(cpu, ()), next(results))
    return seen
