"""One worker on one model: it decides when to call, and reports what was measured."""

import sys
from time import perf_counter_ns as now

from msgspec.structs import replace

from stress.engine.caller import Caller
from stress.engine.meter import CALLS_AT_ONCE
from stress.engine.model import Model
from stress.engine.pacing import FullQueue, TimedQueue, request_queue
from stress.engine.stopwatch import Stopwatch
from stress.schema.facts import Phase
from stress.schema.messages import Interval, WorkerState
from stress.system.suspensions import Suspensions

NEVER = sys.maxsize
LOOK_UP_NS = 20_000_000  # how soon a worker notices a pause or the end
EARLY_NS = 60_000  # what sleep overshoots by; a request this near is served without another one


class ModelWorker:
    def __init__(self, model: Model, number: int, suspensions: Suspensions) -> None:
        assert model.checker
        self.model, self.number, self.context = model, number, model.context
        plan = model.context.plan
        is_counted = plan.count is not None and not (plan.replay and model.index > 0)
        self.quota = plan.share(model.plan.workers, number) if is_counted else NEVER
        self.caller = Caller(model, number, self.quota)
        self.duration_ns = int(plan.duration_s * 1e9) if plan.duration_s else NEVER
        self.report_ns = int(max(0.25, plan.threads_at_once / 256) * 1e9)
        has_values = model.checker.checked_part(model.workload.steps[0].baseline)
        self.checks_outputs = plan.checks_outputs and bool(has_values)
        self.queue = self.new_queue()
        self.early_ns = EARLY_NS if model.plan.rate else 0
        self.state: WorkerState = "running"
        self.clock, self.suspensions, self.suspended_ns = Stopwatch(now()), suspensions, 0
        self.reported_ns = self.next_sign_of_life = 0
        self.is_extra = False

    def new_queue(self) -> TimedQueue | FullQueue | None:
        model, seed = self.model, self.model.workload.source.key
        return request_queue(self.context.plan, model.plan, self.number, seed, model.solo_ms)

    def warm_up(self) -> None:
        caller, calls = self.caller, self.context.plan.warmup
        caller.status.claim()
        while caller.number < calls and not (caller.responder.gave_up or self.context.halted):
            caller.call(min(CALLS_AT_ONCE, calls - caller.number), now() + LOOK_UP_NS)
            caller.meter.forget_calls()
        self.model.failures.count_calls(caller.number)
        caller.end_warm_up()

    def prepare_to_run_on(self) -> bool:
        """Go on as before, unmeasured, until told to stop. Returns whether it can."""
        if self.state != "done":
            return False
        self.state, self.is_extra, self.caller.phase = "running", True, Phase.EXTRA_INFERENCE
        self.quota = self.caller.quota = self.duration_ns = NEVER
        self.caller.start_round()
        self.queue = self.new_queue()
        return True

    @property
    def is_told_to_stop(self) -> bool:
        """A signal ends the measured calls, and may be followed by extra ones."""
        return self.context.enough or (self.context.halted and not self.is_extra)

    def begin(self, start: int) -> None:
        self.clock, self.reported_ns = Stopwatch(start), 0
        self.suspended_ns = self.suspensions.total_ns
        self.caller.responder.triage_ns = self.caller.responder.opinions_ns = 0
        self.caller.meter.restart_thread_clocks()
        self.report()

    def advance(self, most: int, until: int, on_thread: "list[ModelWorker]") -> int:
        """Do what is due. Returns the nanoseconds for which there will be nothing to do."""
        elapsed = self.elapsed()
        paused = self.model.index in self.context.paused and not (
            self.is_extra or self.is_told_to_stop
        )
        if paused or self.state == "paused":
            return self.rest(paused)
        caller, clock, responder = self.caller, self.clock, self.caller.responder
        timed_out = elapsed >= self.duration_ns and (caller.number or self.queue)
        if responder.gave_up or caller.number >= self.quota or timed_out or self.is_told_to_stop:
            self.state = "gave up" if responder.gave_up else "done"
            if not responder.gave_up:
                clock.stop()
                caller.finish()
                self.leave_out_triage(on_thread)
            self.report()
            return 0
        if elapsed - self.reported_ns >= self.report_ns:
            self.report()
        most = min(most, self.quota - caller.number)
        until = min(until, clock.origin + min(elapsed + LOOK_UP_NS, self.duration_ns))
        if self.queue is None:
            caller.call(most, until)
        elif not self.serve(self.queue, most, until) and isinstance(self.queue, TimedQueue):
            return min(LOOK_UP_NS, int(self.queue.next_due) - self.elapsed() - EARLY_NS)
        caller.meter.fold_if_full()
        if responder.triage_ns:
            self.leave_out_triage(on_thread)
        if responder.has_news:
            responder.has_news = False
            self.report()
        return 0

    def leave_out_triage(self, on_thread: "list[ModelWorker]") -> None:
        """It has held up every worker of this thread."""
        responder = self.caller.responder
        for worker in (worker for worker in on_thread if worker.state == "running"):
            worker.clock.leave_out(responder.triage_ns)
            worker.duration_ns -= responder.opinions_ns  # or they could prolong a run without limit
        responder.triage_ns = responder.opinions_ns = 0

    def serve(self, queue: TimedQueue | FullQueue, most: int, until: int) -> bool:
        """Serve requests for as long as some are due. Returns whether there was one."""
        caller, meter, responder = self.caller, self.caller.meter, self.caller.responder
        elapsed, origin, early_ns = self.elapsed(), self.clock.origin, self.early_ns
        moment = origin + elapsed
        for count in range(most):
            if (due := queue.take(moment - origin + early_ns)) is None:
                return count > 0
            served = caller.number
            caller.call(1, NEVER)
            if caller.number > served:
                meter.queued.append(max(caller.ended - origin - due, meter.service[-1]))
            moment = now()
            if moment >= until or responder.has_news or responder.triage_ns or responder.gave_up:
                break
        return True

    def rest(self, paused: bool) -> int:
        state: WorkerState = "paused" if paused else "running"
        if state != self.state:
            self.state = state
            (self.clock.stop if paused else self.clock.resume)()
            self.report()
        elif now() >= self.next_sign_of_life:
            self.report()
        return LOOK_UP_NS if paused else 0

    def elapsed(self) -> int:
        """Every reading looks for a suspension, since one can begin between any two lines."""
        moment = now()
        if lost_ns := self.suspensions.total(moment) - self.suspended_ns:
            self.suspended_ns += lost_ns
            if self.state == "running":
                self.clock.leave_out(lost_ns)
                self.caller.meter.leave_out(lost_ns)
        return self.clock.elapsed_at(moment)

    def report(self) -> None:
        # A paced worker may only wake after its time is up.
        elapsed = min(self.elapsed(), max(self.duration_ns, self.caller.ended - self.clock.origin))
        elapsed = max(elapsed, self.reported_ns)
        seconds, self.reported_ns = (elapsed - self.reported_ns) / 1e9, elapsed
        interval = Interval(self.model.index, self.number, self.state, seconds, extra=self.is_extra)
        if isinstance(queue := self.queue, TimedQueue):
            queue.admit(min(elapsed, self.duration_ns - 1))
            late = queue.late + (queue.count_overdue(elapsed) if self.state == "done" else 0)
            interval = replace(
                interval, dropped=queue.dropped, late=late, backlog=len(queue.waiting)
            )
            queue.dropped = queue.late = 0
        interval = self.caller.meter.take(interval, self.checks_outputs, self.caller.pending)
        self.model.failures.count_calls(interval.inferences)
        self.context.send(interval)
        self.next_sign_of_life = now() + 2 * self.report_ns
