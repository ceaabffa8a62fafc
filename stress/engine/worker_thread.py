"""One thread's work: one model's worker or, when interleaved, one of each model's."""

import time
from time import perf_counter_ns as now

from stress.engine.meter import CALLS_AT_ONCE
from stress.engine.turns import Turns
from stress.engine.worker import NEVER, ModelWorker
from stress.system.cpus import ALL_CPUS, CpuRotation, move_to, stop_preempting
from stress.system.limits import CAN_PIN

SHORT_STAY_S, LONG_STAY_S = 0.25, 1.0  # on one CPU, before a visit to the next


class WorkerThread:
    def __init__(self, workers: list[ModelWorker], turns: Turns | None) -> None:
        """Call this on the thread itself, which it puts on its CPUs."""
        self.turns = turns
        first = workers[0]
        model, plan = first.model, first.context.plan
        cpus = cpus_of(first)
        move_to(cpus)
        is_paced = any(worker.model.plan.rate for worker in workers)
        if plan.threads_at_once > len(ALL_CPUS) and not is_paced:
            stop_preempting()
        self.rotation = None
        if CAN_PIN and len(cpus) > 1 and not turns:  # turns fall on every CPU by themselves
            # A move can delay a request, or meet a thread of the session's own pool.
            is_cheap = not is_paced and model.sessions.settings.intra_threads == 1
            stay_s = SHORT_STAY_S if is_cheap else LONG_STAY_S
            self.rotation = CpuRotation(
                cpus, thread_number(first), stay_s, plan.duration_s, first.quota
            )

    def run(self, workers: list[ModelWorker], start: int) -> None:
        rotation, turns = self.rotation, self.turns
        for worker in workers:
            worker.begin(start)
        if turns:
            turns.join()
        visiting, turn_end = False, 0 if turns else NEVER
        while workers := [worker for worker in workers if worker.state in ("running", "paused")]:
            if turns and (asked := now()) >= turn_end:
                turns.wait_for_next()
                turn_end = now() + turns.turn_ns
                workers[0].caller.meter.charge_wait(now() - asked)
            moment, calls = now(), workers[0].caller.number
            most, until = CALLS_AT_ONCE, turn_end
            if rotation:
                visiting = visiting or rotation.move_if_due(moment, calls)
                most = max(1, min(most, rotation.leave_at_call - calls))
                until = min(until, rotation.leave_at_ns)
            if visiting or len(workers) > 1:
                most = 1
            if idle_ns := min([worker.advance(most, until, workers) for worker in workers]):
                self.sleep(idle_ns)
                turn_end = (
                    now() + turns.turn_ns if turns else NEVER
                )  # it has had less than its share
            elif rotation and visiting and workers[0].caller.number > calls:
                rotation.release()
                visiting = False
        if turns:
            turns.leave()

    def sleep(self, nanoseconds: int) -> None:
        if self.turns:
            self.turns.leave()
        time.sleep(max(0, nanoseconds) / 1e9)
        if self.turns:
            self.turns.join()


def thread_number(worker: ModelWorker) -> int:
    is_concurrent = worker.context.plan.schedule == "concurrent"
    return worker.number + (worker.model.first_worker if is_concurrent else 0)


def cpus_of(worker: ModelWorker) -> tuple[int, ...]:
    cpus = worker.model.cpus
    return (cpus[thread_number(worker) % len(cpus)],) if worker.model.plan.pin else cpus
