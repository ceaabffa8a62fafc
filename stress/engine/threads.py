"""Start the workers' threads together, and give each worker its turns until all are done."""

import threading
import time
from time import perf_counter_ns as now

from stress.engine.context import Context
from stress.engine.model import Model
from stress.engine.worker import NEVER, ModelWorker
from stress.schema.errors import InputError
from stress.schema.messages import Ready
from stress.system.cpus import ALL_CPUS, CpuRotation, move_to, stop_preempting
from stress.system.limits import CAN_PIN
from stress.system.suspensions import Suspensions

WAKE_S = 0.05


class Start:
    """Where threads wait until all have warmed up, in every engine. Their clocks start as one."""

    def __init__(self, threads: int, context: Context) -> None:
        self.context, self.time = context, 0
        self.barrier = threading.Barrier(threads, self.await_other_engines)

    def await_other_engines(self) -> None:
        context = self.context
        if context.plan.isolate:
            context.go.clear()
            context.send(Ready())
            if not context.halted:
                context.go.wait()
        self.time = now()

    def wait(self) -> int:
        self.barrier.wait()
        return self.time


def run_workers(models: list[Model], context: Context) -> None:
    if idle := next((model for model in models if model.state != "started"), None):
        raise InputError(f"{idle.plan.name}: cannot run a model that is {idle.state}.")
    with_baselines = [model for model in models if model.checker]
    by_model = [[ModelWorker(m, n) for n in range(m.plan.workers)] for m in with_baselines]
    if context.plan.schedule == "interleave":
        by_thread = list(map(list, zip(*by_model, strict=True)))
    else:
        by_thread = [[worker] for workers in by_model for worker in workers]
    start, suspensions = Start(len(by_thread) or 1, context), Suspensions()
    problems: list[BaseException] = []

    def work(workers: list[ModelWorker]) -> None:
        try:
            take_turns(workers, start, suspensions)
        except BaseException as problem:  # a fault of ours; it must not end as a pass
            problems.append(problem)
            context.halted = True
            start.barrier.abort()

    threads = [threading.Thread(target=work, args=(each,), daemon=True) for each in by_thread]
    for thread in threads:
        thread.start()
    for thread in threads:
        while thread.is_alive():
            thread.join(WAKE_S)
            suspensions.tick()
    if problems:
        raise problems[0]


def take_turns(workers: list[ModelWorker], start: Start, suspensions: Suspensions) -> None:
    """One thread's work: one model's worker or, when interleaved, one of each model's."""
    rotation = place_thread(workers)
    for worker in workers:
        worker.warm_up()
    start_time = start.wait()
    for worker in workers:
        worker.begin(start_time)
    suspended_ns, visiting = suspensions.total_ns, False
    while workers := [worker for worker in workers if worker.state in ("running", "paused")]:
        moment, calls = now(), workers[0].caller.number
        if lost_ns := suspensions.total(moment) - suspended_ns:
            suspended_ns += lost_ns
            for worker in workers:
                worker.leave_out(lost_ns)
        most, until = NEVER // 2, NEVER
        if rotation:
            visiting = visiting or rotation.move_if_due(moment, calls)
            most, until = max(1, rotation.leave_at_call - calls), rotation.leave_at_ns
        if visiting or len(workers) > 1:
            most = 1
        if idle_ns := min([worker.turn(most, until) for worker in workers]):
            time.sleep(max(0, idle_ns) / 1e9)
        elif rotation and visiting and workers[0].caller.number > calls:
            rotation.release()
            visiting = False


def place_thread(workers: list[ModelWorker]) -> CpuRotation | None:
    """Put this thread on its CPUs. Returns how it goes round them, if there are several."""
    first = workers[0]
    model, plan = first.model, first.context.plan
    thread = first.number + (model.first_worker if plan.schedule == "concurrent" else 0)
    cpus = (model.cpus[thread % len(model.cpus)],) if model.plan.pin else model.cpus
    move_to(cpus)
    is_paced = any(worker.model.plan.rate for worker in workers)
    if plan.threads_at_once > len(ALL_CPUS) and not is_paced:
        stop_preempting()
    can_rotate = CAN_PIN and len(cpus) > 1
    return CpuRotation(cpus, thread, plan.duration_s, first.quota) if can_rotate else None
