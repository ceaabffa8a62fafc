"""One worker on one model: the measuring loop that every kind of run goes through."""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from time import perf_counter_ns as now
from typing import Any

import numpy as np

from stress.beacons import NUMBER, PHASE, SAMPLE, Phase
from stress.engine.calls import Call, make_calls, unchecked_call
from stress.engine.failures import Place
from stress.engine.model import Model
from stress.engine.pacing import RequestQueue
from stress.engine.stopwatch import Stopwatch
from stress.engine.tally import Tally, fold
from stress.engine.triage import first_look
from stress.messages import Interval, WorkerState
from stress.runtime.ort import error_text
from stress.samples.source import fresh_origin
from stress.tensors.types import Values

NEVER = sys.maxsize
TURN_NS = 20_000_000  # how soon a worker notices a pause or the end
EARLY_NS = 60_000  # what sleep overshoots by; a request this near is served without another one
GIVE_UP_AFTER = 1000  # errors in a row


class Lane:
    def __init__(self, model: Model, worker: int) -> None:
        assert model.checker
        self.model, self.worker, self.checker = model, worker, model.checker
        self.context, plan, workers = model.context, model.context.plan, model.plan.workers
        self.beacon = model.beacons[worker]
        # With samples of its own, a worker cannot be handed a right answer that another left.
        every = model.prepared.distinct
        self.samples = every[worker::workers] if len(every) >= 2 * workers else every
        self.rotation: Iterator[tuple[Any, ...]] = iter(())
        self.calls: dict[int, Call] = {}
        self.quota = NEVER if plan.count is None else plan.share(workers, worker)
        self.duration_ns = int(plan.duration_s * 1e9) if plan.duration_s else NEVER
        self.report_ns = int(max(0.25, plan.threads_at_once / 256) * 1e9)
        self.compares = plan.compare and bool(self.checker.compared(self.checker.baselines[0]))
        self.queue = request_queue(model, worker)
        self.tally = Tally()
        self.state: WorkerState = "running"
        self.phase, self.number = Phase.WARM_UP, 0
        self.opening: tuple[Phase, int] | None = None  # the call that is its session's first
        self.errors_in_a_row = self.last_error = 0
        self.clock = Stopwatch()
        self.ended = self.reported = 0
        self.bind(model.last_sample)

    def bind(self, last_sample: int) -> None:
        """Start after the sample whose answer may still lie in the runtime's own buffers."""
        model, session = self.model, self.model.session_of(self.worker)
        turn = self.samples.index(last_sample) + 1 if last_sample in self.samples else 0
        order = [*self.samples[turn:], *self.samples[:turn]]
        if self.context.plan.compare:
            calls = make_calls(session, model.prepared, self.checker, order)
        else:
            calls = [
                unchecked_call(session, model.prepared, s, partial(self.draw, s)) for s in order
            ]
        self.calls = {call.sample: call for call in calls}
        self.rotation = cycle([call[:4] for call in calls])
        if not model.opened[self.worker % len(model.opened)]:
            self.opening = (self.phase, self.number + 1)

    def repeat(self, most: int, until: int) -> None:
        """Run up to `most` inferences, stopping early at the time `until` or at a failure."""
        cells, record, clock = self.beacon.cells, self.tally.service.append, now
        number, end = self.number, self.ended
        numbers = range(number + 1, number + most + 1)
        cells[NUMBER], cells[PHASE] = number + 1, self.phase
        for number, (sample, before, run, is_exact) in zip(numbers, self.rotation):  # noqa: B905
            cells[NUMBER] = number
            cells[SAMPLE] = sample
            if before:
                before()
            start = clock()
            try:
                run()
            except Exception as error:
                record((end := clock()) - start)
                self.on_error(self.place(number, sample), error_text(error))
                break
            end = clock()
            record(end - start)
            if (not is_exact() and self.is_wrong(number, sample)) or end >= until:
                break
        cells[PHASE] = Phase.IDLE
        self.number, self.ended = number, end

    def warm_up(self) -> None:
        self.beacon.claim()
        rounds = self.context.plan.warmup
        while self.number < rounds and self.state == "running" and not self.context.halted:
            self.work(rounds - self.number, now() + TURN_NS)
            self.tally.restart_clocks()
        if self.opening == (Phase.WARM_UP, self.number + 1):
            self.opening = (Phase.INFERENCE, 1)
        self.model.count_calls(self.number)
        self.phase, self.number = Phase.INFERENCE, 0

    def begin(self) -> None:
        self.clock = Stopwatch()
        self.report()

    def turn(self, most: int, until: int) -> int:
        """Do what is due. Returns the nanoseconds for which there will be nothing to do."""
        paused = self.model.index in self.context.paused and not self.context.halted
        if paused or self.state == "paused":
            return self.rest(paused)
        elapsed = self.clock.elapsed()
        timed_out = elapsed >= self.duration_ns and (self.number or self.queue)
        if self.number >= self.quota or timed_out or self.context.halted:
            self.state = "done"
        if self.state != "running" or elapsed - self.reported >= self.report_ns:
            self.report()
            if self.state != "running":
                return 0
        if self.queue is None:
            left = min(TURN_NS, self.duration_ns - elapsed)
            self.work(
                min(most, self.quota - self.number), min(until, self.clock.origin + elapsed + left)
            )
        elif (due := self.queue.take(elapsed + EARLY_NS * bool(self.queue.gap))) is None:
            return min(TURN_NS, int(self.queue.next_due) - elapsed - EARLY_NS)
        else:
            due, before = self.clock.origin + due, self.number
            self.work(1, until)
            if self.number > before:
                self.tally.queued.append(max(self.ended - due, self.tally.service[-1]))
        if self.tally.urgent:
            self.report()
        return 0

    def work(self, most: int, until: int) -> None:
        if every := self.model.plan.reload_every:
            if (self.number + 1) % every == 0 and not self.reload():
                return
            most = min(most, every - (self.number + 1) % every)
        self.repeat(most, until)

    def rest(self, paused: bool) -> int:
        state: WorkerState = "paused" if paused else "running"
        if state != self.state:
            self.state = state
            (self.clock.stop if paused else self.clock.resume)()
            self.report()
        return TURN_NS if paused else 0

    def skip(self, nanoseconds: int) -> None:
        """Leave out a time for which the whole process was suspended."""
        if self.state == "running":
            self.clock.leave_out(nanoseconds)
            for times in (self.tally.service, self.tally.queued, self.tally.reloads):
                if times and times[-1] > nanoseconds // 2:
                    times[-1] = max(times[-1] - nanoseconds, times[-2] if len(times) > 1 else 1000)

    def reload(self) -> bool:
        self.rotation, self.calls = iter(()), {}  # these hold on to the session
        try:
            unload_ns, load_ns = self.model.reload(self.worker)
        except Exception as error:
            place = self.place(self.number + 1, self.samples[0])
            self.count_error(place, f"cannot reload: {error_text(error)}")
            self.state, self.tally.urgent = "gave up", True
            return False
        self.tally.unloads.append(unload_ns)
        self.tally.loads.append(load_ns)
        self.tally.reloads.append(unload_ns + load_ns)
        self.bind(self.beacon.cells[SAMPLE] if self.ended else self.model.last_sample)
        return True

    def place(self, number: int, sample: int) -> Place:
        return Place(self.phase, number, self.worker, sample, self.opening == (self.phase, number))

    def draw(self, sample: int) -> Values:
        prepared, number = self.model.prepared, self.beacon.cells[NUMBER]
        call = number if self.phase == Phase.INFERENCE else -number
        origin = fresh_origin(prepared.origins[sample], self.worker, self.model.plan.workers, call)
        return prepared.source.draw(origin)

    def is_wrong(self, number: int, sample: int) -> bool:
        actual = self.calls[sample].outputs()
        if not (faults := self.checker.judge(sample, actual)):
            return False
        started, place = now(), self.place(number, sample)
        self.tally.failures.update(fault.kind for fault in faults)
        self.context.halted |= self.context.plan.fail_fast
        if self.model.failures.wrong(place, faults, self.model.prepared.samples[sample], actual):
            self.tally.urgent = True
            first_look(self.model, place, actual)
            self.clock.leave_out(now() - started)
        return True

    def on_error(self, place: Place, text: str) -> None:
        self.tally.unchecked += 1
        in_a_row = place.number == self.last_error + 1
        self.errors_in_a_row = self.errors_in_a_row + 1 if in_a_row else 1
        self.last_error = place.number
        if self.errors_in_a_row >= GIVE_UP_AFTER:
            self.state, self.tally.urgent = "gave up", True
        self.count_error(place, text)

    def count_error(self, place: Place, text: str) -> None:
        inputs = self.model.prepared.samples[place.sample]
        if not self.context.plan.compare:
            inputs = inputs | self.draw(place.sample)
        self.tally.urgent |= not self.model.failures.messages
        self.tally.errors[self.model.failures.error(place, text, inputs)] += 1
        self.context.halted |= self.context.plan.fail_fast

    def report(self) -> None:
        tally, self.tally = self.tally, Tally()
        # A paced lane may only wake after its time is up.
        last = max(self.duration_ns, self.ended - self.clock.origin)
        elapsed = max(min(self.clock.elapsed(), last), self.reported)
        dropped = backlog = 0
        if self.queue and self.queue.gap:
            self.queue.admit(min(elapsed, self.duration_ns - 1))
            dropped, backlog, self.queue.dropped = self.queue.dropped, len(self.queue.waiting), 0
        inferences = len(tally.service)
        interval = Interval(
            self.model.index,
            self.worker,
            self.state,
            seconds=(elapsed - self.reported) / 1e9,
            inferences=inferences,
            checked=inferences - tally.unchecked if self.compares else 0,
            failures=dict(tally.failures),
            errors=dict(tally.errors),
            service=fold(tally.service),
            queued=fold(tally.queued),
            dropped=dropped,
            backlog=backlog,
            loads=fold(tally.loads),
            unloads=fold(tally.unloads),
            reloads=fold(tally.reloads),
        )
        self.reported = elapsed
        self.model.count_calls(inferences)
        self.context.send(interval)


def request_queue(model: Model, worker: int) -> RequestQueue | None:
    plan = model.plan
    if not (plan.rate or plan.burst or plan.queue_size):
        return None
    seed = [*model.prepared.source.key, worker, 1]
    poisson = np.random.default_rng(seed) if plan.arrivals == "poisson" else None
    rate, count = plan.rate, model.context.plan.count
    if rate:  # in step with its share of the count, so that the workers end together
        rate *= (
            model.context.plan.share(plan.workers, worker) / count if count else 1 / plan.workers
        )
    queue = RequestQueue(rate, plan.burst or 1, plan.queue_size, poisson)
    if queue.gap:  # spread over the gap, or the workers' requests would come as a burst
        queue.next_due = queue.gap * worker / plan.workers
    return queue
