"""Start the workers' threads together, and wait until all are done."""

import threading
import time
from collections import Counter
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import perf_counter_ns as now

from stress.engine.context import Context
from stress.engine.last_calls import LastCalls
from stress.engine.model import Model
from stress.engine.triage import look_on_this_thread
from stress.engine.turns import SHORT_CALL_MS, THREADS_PER_CPU, Turns
from stress.engine.worker import ModelWorker
from stress.engine.worker_thread import WorkerThread, cpus_of
from stress.schema.errors import InputError
from stress.schema.messages import Ready
from stress.system.limits import cpu_budget
from stress.system.suspensions import Suspensions

WAKE_S = 0.05
WAKING_NS = 200_000  # allowed for each thread to get from its gate to the common start


class Meeting:
    """Where threads wait for each other, in every engine, and for the supervisor's word."""

    def __init__(self, threads: int, context: Context, finished: bool) -> None:
        self.context, self.finished, self.time = context, finished, 0
        self.absent, self.lock = threads, threading.Lock()
        # threading.Barrier wakes its threads one by one, each after a wait among those that run.
        self.gates = [threading.Lock() for _ in range(threads)]
        for gate in self.gates:
            gate.acquire()

    def attend(self) -> int:
        """Returns the time at which all the threads' clocks start."""
        with self.lock:
            self.absent -= 1
            gate, is_last = self.gates[self.absent], not self.absent
        if is_last:
            self.context.go.clear()
            self.context.send(Ready(self.finished))
            self.context.go.wait()
            self.time = now() + WAKING_NS * (len(self.gates) - 1)
            for each in self.gates:
                each.release()
        gate.acquire()
        time.sleep(max(0, self.time - now()) / 1e9)
        return self.time


def run_workers(models: list[Model], context: Context) -> None:
    if idle := next((model for model in models if model.state != "started"), None):
        raise InputError(f"{idle.plan.name}: cannot run a model that is {idle.state}.")
    with_baselines = [model for model in models if model.checker]
    suspensions = Suspensions()
    by_model = [
        [ModelWorker(m, n, suspensions) for n in range(m.plan.workers)] for m in with_baselines
    ]
    if context.plan.schedule == "interleave":
        by_thread = list(map(list, zip(*by_model, strict=True)))
    else:
        by_thread = [[worker] for workers in by_model for worker in workers]
    start, finish = (Meeting(len(by_thread), context, finished) for finished in (False, True))
    one_at_a_time = threading.Lock()
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    turns = turns_by_cpus(by_thread)

    def work(workers: list[ModelWorker]) -> None:
        try:
            own_turns = turns.get(cpus_of(workers[0])) if has_short_calls(workers) else None
            thread = WorkerThread(workers, own_turns)
            for worker in workers:
                worker.warm_up()
            thread.run(workers, start.attend())
            run_s = workers[0].elapsed() / 1e9
            finished_at = finish.attend()
            if context.run_on:
                thread.run(
                    [worker for worker in workers if worker.prepare_to_run_on()], finished_at
                )
            for worker in (worker for worker in workers if worker.state == "done"):
                LastCalls(worker.model, worker.number, run_s).make()
            with one_at_a_time:
                for worker in workers:
                    look_on_this_thread(worker.model, worker.number)
                    worker.caller.sequence.release()  # or its session would outlive the clean-up
        except BaseException as problem:  # it must not end as a pass
            outcomes.put(problem)
        else:
            outcomes.put(None)

    for workers in by_thread:
        threading.Thread(target=work, args=(workers,), daemon=True).start()
    left = len(by_thread)
    while left:
        suspensions.tick()
        with suppress(Empty):
            if problem := outcomes.get(timeout=WAKE_S):
                raise problem
            left -= 1


def turns_by_cpus(by_thread: list[list[ModelWorker]]) -> dict[tuple[int, ...], Turns]:
    """For each set of CPUs that too many threads with short calls compete for."""
    threads = Counter(cpus_of(workers[0]) for workers in by_thread if has_short_calls(workers))
    return {
        cpus: Turns(count, cpus, at_once)
        for cpus, count in threads.items()
        if count > THREADS_PER_CPU * (at_once := min(len(cpus), cpu_budget()))
    }


def has_short_calls(workers: list[ModelWorker]) -> bool:
    """A call that waits for a device or a lock needs no CPU meanwhile, and so no turn."""
    models = [worker.model for worker in workers]
    on_cpu = all(model.is_cpu_bound and not model.sessions.settings.on_device for model in models)
    return on_cpu and all(model.solo_ms < SHORT_CALL_MS for model in models)
