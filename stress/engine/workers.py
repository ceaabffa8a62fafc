"""Start the workers together, and give each its lanes in turn until they are done."""

import threading
import time
from time import perf_counter_ns as now

from stress.engine.context import Context
from stress.engine.cpus import ALL_CPUS, Tour, move_to, wait_your_turn
from stress.engine.lane import NEVER, Lane
from stress.engine.model import Model
from stress.engine.suspensions import Suspensions
from stress.errors import InputError
from stress.machine import CAN_PIN
from stress.messages import Ready

TICK_S = 0.05


def run_load(models: list[Model], context: Context) -> None:
    for model in models:
        if model.state != "started":
            raise InputError(f"{model.plan.name}: cannot run a model that is {model.state}.")
    able = [model for model in models if model.checker]
    crews = [[Lane(model, worker) for worker in range(model.plan.workers)] for model in able]
    if context.plan.schedule == "interleave":
        assignments = list(map(list, zip(*crews, strict=True)))
    else:
        assignments = [[lane] for crew in crews for lane in crew]

    def await_other_engines() -> None:
        if context.plan.isolate:
            context.go.clear()
            context.send(Ready())
            if not context.halted:
                context.go.wait()

    gate, suspensions = threading.Barrier(len(assignments) or 1, await_other_engines), Suspensions()
    problems: list[BaseException] = []

    def work(lanes: list[Lane]) -> None:
        try:
            serve_lanes(lanes, gate, suspensions)
        except BaseException as problem:  # a fault of ours; it must not end as a pass
            problems.append(problem)
            context.halted = True
            gate.abort()

    threads = [threading.Thread(target=work, args=(lanes,), daemon=True) for lanes in assignments]
    for thread in threads:
        thread.start()
    for thread in threads:
        while thread.is_alive():
            thread.join(TICK_S)
            suspensions.tick()
    if problems:
        raise problems[0]


def serve_lanes(lanes: list[Lane], gate: threading.Barrier, suspensions: Suspensions) -> None:
    first = lanes[0]
    model, plan = first.model, first.context.plan
    seat = first.worker + (model.first_worker if plan.schedule == "concurrent" else 0)
    cpus = (model.cpus[seat % len(model.cpus)],) if model.plan.pin else model.cpus
    move_to(cpus)
    if plan.threads_at_once > len(ALL_CPUS) and not any(lane.model.plan.rate for lane in lanes):
        wait_your_turn()
    tour = Tour(cpus, seat, plan.duration_s, first.quota) if CAN_PIN and len(cpus) > 1 else None
    for lane in lanes:
        lane.warm_up()
    gate.wait()
    for lane in lanes:
        lane.begin()
    suspended_ns, visiting = suspensions.total_ns, False
    while lanes := [lane for lane in lanes if lane.state in ("running", "paused")]:
        moment, calls = now(), lanes[0].number
        if lost := suspensions.total(moment) - suspended_ns:
            suspended_ns += lost
            for lane in lanes:
                lane.skip(lost)
        most, until = NEVER // 2, NEVER
        if tour:
            visiting = visiting or tour.move_if_due(moment, calls)
            most, until = max(1, tour.leave_after - calls), tour.leave_at
        if visiting or len(lanes) > 1:
            most = 1
        if idle_ns := min([lane.turn(most, until) for lane in lanes]):
            time.sleep(max(0, idle_ns) / 1e9)
        elif tour and visiting and lanes[0].number > calls:
            tour.release()
            visiting = False
