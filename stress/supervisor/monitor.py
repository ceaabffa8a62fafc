"""The event loop: pass on to the run's state what the engines say and what becomes of them."""

import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from queue import Empty

from stress.schema.incidents import LateReturn, RejectedAgain
from stress.schema.messages import (
    Done,
    Enough,
    Event,
    Failed,
    Halt,
    Hello,
    Interval,
    Ready,
    Refused,
    Started,
)
from stress.schema.report import ENDED_STATES
from stress.supervisor.clock import Clock
from stress.supervisor.engines import Engines
from stress.supervisor.events import EngineGone, Greeted, Measured, RunningOn, Signalled
from stress.supervisor.process import EngineProcess
from stress.supervisor.recorder import Recorder
from stress.supervisor.state import RunEvent, RunState
from stress.supervisor.watchdog import InFlight, Watchdog
from stress.system.memory import oom_kills
from stress.system.sensors import Sensors

LAST_EVENTS_S = 3.0
DRAIN_S = 1.0  # for a hung model's neighbours to hand in their last figures


class Monitor:
    def __init__(
        self, engines: Engines, state: RunState, clock: Clock, recorder: Recorder | None
    ) -> None:
        self.engines, self.plan, self.state, self.clock = engines, engines.plan, state, clock
        self.recorder = recorder
        self.sensors = Sensors(any(model.on_device for model in self.plan.models))
        self.watchdog = Watchdog(self.plan, engines.statuses, keeps_bundles=bool(recorder))
        self.oom_kills = oom_kills()
        self.exiting = self.running_on = False
        self.next_verdict = 0.0

    def tell(self, event: RunEvent) -> None:
        self.state.apply(event, self.clock.t)

    def memory(self) -> dict[int, int]:
        return {e.number: self.sensors.memory(e.process.pid) for e in self.engines.alive}

    def peaks(self, engines: Iterable[EngineProcess]) -> dict[int, int]:
        return {e.number: self.sensors.peak_memory(e.process.pid) for e in engines if e.alive}

    def refuse(self, reason: str) -> None:
        self.tell(Refused(reason))
        self.engines.halt()

    def wait(self) -> None:
        """Wait for the next event or tick, and deal with it."""
        try:
            item = self.engines.inbox.get(timeout=self.clock.until_tick())
        except Empty:
            item = None
        if not self.clock.until_tick():
            self.tick()
        self.take(item)
        if self.engines.busy and all(engine.ready for engine in self.engines.busy):
            self.release_workers()

    def take(self, item: tuple[EngineProcess, Event | None] | None) -> None:
        if item:
            engine, event = item
            if event:
                self.on_event(engine, event)
            elif engine.alive:
                self.on_end(engine)

    def release_workers(self) -> None:
        finished = all(engine.ready and engine.ready.finished for engine in self.engines.busy)
        self.measure(all_waiting=True)
        # A script's stages are timed, and a run that has failed has its answer.
        may_run_on = finished and not self.plan.script
        wanted = may_run_on and self.state.wants_more_calls(self.clock.t)
        self.running_on = wanted and not self.has_failed()
        if self.running_on:
            self.tell(RunningOn())
        self.engines.go(self.running_on)

    def on_event(self, engine: EngineProcess, event: Event) -> None:
        engine.silent_s = 0.0
        match event:
            case Done():
                engine.busy = self.running_on = False
            case Ready():
                engine.ready = event
            case Refused(reason, input_rejected, is_in_log):
                engine.kill()
                if is_in_log and (logged := engine.loader_error()):
                    reason += f" The runtime said: {logged}"
                if input_rejected and self.plan.replay:
                    self.tell(RejectedAgain(self.plan.models[0].name, reason))
                self.refuse(reason)
            case Hello():
                self.tell(Greeted(engine.number, event))
                engine.greeted = True
                if all(engine.greeted for engine in self.engines.processes.values()):
                    self.engines.remove_status_file()
            case Started(_, info):
                self.tell(event)
                if self.sensors.gpus and info.device:
                    self.sensors.gpus.use(info.device)
            case Failed():
                self.fail(event)
            case Interval():
                self.tell(event)
                self.notice_late_return(event)
                if event.model == 0 and event.state in ("done", "gave up"):
                    self.dismiss_company()
            case _:
                self.tell(event)

    def dismiss_company(self) -> None:
        """In a replay, the other models run for as long as the one that failed."""
        is_over = self.state.model(0).state in ENDED_STATES
        if self.plan.replay and len(self.plan.models) > 1 and is_over:
            self.engines.tell_all(Enough())

    def notice_late_return(self, interval: Interval) -> None:
        """A call can outlast the timeout and return between two looks at its status."""
        seconds = interval.service.max_ns / 1e9 if interval.service else 0
        may_have_compiled = self.plan.models[interval.model].on_device
        limit_s = max(self.plan.timeout_s, self.plan.load_timeout_s * may_have_compiled)
        if seconds - self.clock.suspension_within(seconds) >= limit_s:
            model = self.state.model(interval.model)
            if model.state != "hung":
                self.fail(LateReturn(model.name, seconds))

    def on_end(self, engine: EngineProcess) -> None:
        status, log = engine.process.returncode, list(engine.log)
        expected = engine.dismissed or (self.exiting and status == 0)
        if not expected and engine.greeted:
            out_of_memory = status == -9 and oom_kills() > self.oom_kills
            self.fail(self.watchdog.crash(engine.number, engine.ending(), out_of_memory, log))
        elif -status in (signal.SIGINT, signal.SIGTERM):  # it had not begun to ignore them yet
            self.tell(Signalled(-status))
            self.engines.halt()
        elif not expected and not self.state.ending.signal:
            runtime = self.plan.models[engine.number].runtime
            where = f"--runtime {runtime}: " if runtime else ""
            last = engine.fatal_signal or next(filter(None, reversed(log)), engine.ending())
            advice = "Check that its Python can import onnxruntime; -v shows the log."
            self.refuse(f"{where}the engine could not start: {last.rstrip('.')}. {advice}")
        self.lose(engine)

    def tick(self) -> None:
        passed = self.clock.tick()
        self.measure(all_waiting=False)
        self.watch(passed)
        t = self.clock.t
        if self.running_on and not self.state.wants_more_calls(t):
            self.running_on = False
            self.engines.tell_all(Enough())
        if t >= self.next_verdict:
            self.next_verdict = t + 1
            if self.must_fail_fast():
                self.engines.halt()

    def measure(self, all_waiting: bool) -> None:
        pids = {engine.number: engine.process.pid for engine in self.engines.alive}
        usage = self.sensors.read(self.clock.t, pids)
        self.tell(Measured(usage, self.peaks(self.engines.alive), all_waiting))
        self.read_gpu_errors()

    def read_gpu_errors(self) -> None:
        for incident in self.sensors.gpus.incidents() if self.sensors.gpus else ():
            self.tell(incident)

    def watch(self, passed: float) -> None:
        alive = self.engines.alive
        frozen = {e.number for e in alive if self.sensors.is_in_debugger(e.process.pid)}
        moved = self.watchdog.look(passed, frozen)
        for engine in alive:
            excused = engine.ready or not engine.busy or engine.number in moved | frozen
            engine.silent_s = 0.0 if excused else engine.silent_s + passed
            self.report_hangs(engine, self.watchdog.overdue(engine.number))
            silence = self.watchdog.silence(engine.number, engine.silent_s, engine.workers_started)
            if silence:
                self.fail(silence)
            if silence or (engine.kill_at and self.clock.t >= engine.kill_at):
                self.kill(engine)

    def abandon(self) -> None:
        """End the engines now. A call that should have returned long ago is a hang all the same."""
        for engine in self.engines.alive:
            calls = self.watchdog.in_flight(engine.number)
            stuck = [c for c in calls if self.watchdog.is_stuck(c, self.state.model(c.model))]
            self.report_hangs(engine, stuck)
            self.kill(engine)

    def report_hangs(self, engine: EngineProcess, calls: list[InFlight]) -> None:
        for call in calls:
            if self.state.model(call.model).state != "hung":
                engine.dump_stacks(call.status.system_thread)
                self.fail(self.watchdog.hang(call, list(engine.log)))
                engine.send(Halt())
                engine.kill_at = engine.kill_at or self.clock.t + DRAIN_S

    def fail(self, event: RunEvent) -> None:
        self.tell(event)
        if self.recorder:
            self.recorder.wake()
        if self.must_fail_fast():
            self.engines.halt()

    def must_fail_fast(self) -> bool:
        return self.plan.fail_fast and self.has_failed()

    def has_failed(self) -> bool:
        return self.state.snapshot(self.clock.t).report.verdict == "fail"

    def kill(self, engine: EngineProcess) -> None:
        """What it sent before it died still counts."""
        engine.kill()
        deadline = time.monotonic() + LAST_EVENTS_S
        with suppress(Empty):
            while engine.alive:
                self.take(self.engines.inbox.get(timeout=max(0, deadline - time.monotonic())))
        if engine.alive:
            self.lose(engine)

    def lose(self, engine: EngineProcess) -> None:
        engine.alive = False
        self.tell(EngineGone(engine.number))
        self.dismiss_company()
