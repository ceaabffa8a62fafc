"""Take the engines through a plan's steps, and stay alive to report whatever happens to them."""

import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

from msgspec.structs import replace

from stress.beacons import ROW_BYTES, Phase, open_beacons
from stress.errors import accessing
from stress.machine import oom_kills
from stress.messages import Do, Done, Event, Exit, Failed, Halt, Hello, Pause, Refused, Setup
from stress.plan import Action, Plan, Step
from stress.results import Finding, Report, Snapshot, State
from stress.supervisor.bundles import with_inputs, write_bundle
from stress.supervisor.folder import RunFolder
from stress.supervisor.gpu import Gpus
from stress.supervisor.ledger import Ledger
from stress.supervisor.process import EngineProcess, Inbox
from stress.supervisor.sensors import Sensors, describe_machine
from stress.supervisor.watch import InFlight, Watch

TICK_S = 0.25
LONGEST_TICK_S = 1.0  # a longer one means that we were suspended, and the engines with us
DRAIN_S = 1.0  # for a hung model's neighbours to hand in their last figures
LOAD_GRACE_S, STOP_GRACE_S = 3.0, 7.0  # after a signal: for calls to return, and for everything
ACTIVITIES: dict[Action, tuple[State | None, str]] = {
    "choose": ("loading", "choosing samples for"),
    "load": ("loading", "loading"),
    "start": ("baseline", "taking baselines of"),
    "run": (None, "running"),
    "explain": ("triage", "explaining the mismatch in"),
    "stop": (None, "stopping"),
    "unload": (None, "unloading"),
}
WINDING_DOWN = ("explain", "stop", "unload")
MEMORY_AFTER = {"choose": "before_loading", "start": "after_loading", "run": "after_running"}


class Supervisor:
    """`run` blocks one thread. Any other may call `snapshot`, `pause` and `stop`."""

    def __init__(
        self, plan: Plan, folder: RunFolder | None, on_log: Callable[[str], None] | None = None
    ) -> None:
        self.plan, self.folder, self.on_log = plan, folder, on_log
        self.ledger = Ledger(plan, describe_machine(), str(folder.path) if folder else None)
        self.lock = threading.RLock()
        self.inbox: Inbox = SimpleQueue()
        self.pauses: SimpleQueue[Pause] = SimpleQueue()
        self.engines: list[EngineProcess] = []
        self.sensors = Sensors()
        self.gpus = Gpus.find() if any(m.provider.lower() != "cpu" for m in plan.models) else None
        self.signals: list[int] = []
        self.halted_at: float | None = None
        self.started: set[int] = set()
        self.action: Action = "choose"
        self.oom_kills = oom_kills()
        self.ticked, self.awake_s = time.monotonic(), 0.0

    @property
    def t(self) -> float:
        """Seconds since the start, less any for which this process was suspended."""
        return self.awake_s + min(time.monotonic() - self.ticked, LONGEST_TICK_S)

    def snapshot(self) -> Snapshot:
        with self.lock:
            return self.ledger.snapshot(self.t)

    def pause(self, model: int, paused: bool) -> None:
        self.pauses.put(Pause(model, paused))
        self.inbox.put(None)

    def stop(self, signal_number: int) -> None:
        """The first call lets the engines drain; the second ends them at once."""
        self.signals.append(int(signal_number))
        self.inbox.put(None)

    def run(self) -> Report:
        with accessing(tempfile.gettempdir()), tempfile.NamedTemporaryFile(delete=False) as file:
            file.write(bytes(ROW_BYTES * self.plan.first_worker(len(self.plan.models))))
        self.beacon_file = Path(file.name)
        self.watch = Watch(self.plan, open_beacons(file.name))
        try:
            self.launch()
            self.follow_plan()
        finally:
            for engine in self.engines:
                engine.kill()
            self.remove_beacon_file()
        with self.lock:
            self.ledger.close(self.t)
            snapshot = self.ledger.snapshot(self.t)
        if self.folder:
            self.folder.record(snapshot)
            for account in self.ledger.accounts:  # now with their causes
                for _, failure in account.failures:
                    write_bundle(self.folder, self.ledger, account, failure)
        return snapshot.report

    def launch(self) -> None:
        path = os.path.abspath(self.folder.path) if self.folder else None
        for number in range(len(self.plan.models) if self.plan.isolate else 1):
            self.engines.append(EngineProcess(number, self.inbox, self.log))
        for engine in self.engines:
            engine.send(Setup(self.plan, path, str(self.beacon_file)))
        if self.folder:
            self.folder.record(self.snapshot())

    def follow_plan(self) -> None:
        steps, ending = self.plan.steps(), self.ledger.ending
        runs_left = sum(step.action == "run" for step in steps)
        for step in steps:
            if step.action != "choose" and self.action == "choose":
                self.refuse_unused_names()
            self.react()
            if self.halted_at is None or step.action in WINDING_DOWN:
                self.perform(step)
                runs_left -= step.action == "run" and not (self.signals and self.plan.bounded)
        ending.as_asked = not runs_left
        self.refuse_unused_names()
        self.note_memory("after_cleanup")
        self.action, self.ledger.activity = "unload", "cleaning up"
        for engine in self.engines:
            engine.send(Exit())
        deadline = self.t + max(self.plan.timeout_s, 5.0)
        while any(engine.alive for engine in self.engines) and self.t < deadline:
            self.pump(exiting=True)
        if any(engine.alive for engine in self.engines):
            message = "the engine did not exit after its models were unloaded"
            self.ledger.incidents.append(Finding("hang", "fail", None, message, time_s=self.t))
        if self.was_cut_short:
            ending.as_asked = False

    was_cut_short = False

    def perform(self, step: Step) -> None:
        accounts = self.ledger.accounts
        models = [m for m in step.models if self.engines[self.plan.engine_of(m)].alive]
        if step.action in WINDING_DOWN and self.halted_at is not None:
            models = [model for model in models if model in self.started]
        if step.action == "explain":
            models = [model for model in models if accounts[model].counts["mismatch"]]
        if not models:
            return
        self.action, (state, doing) = step.action, ACTIVITIES[step.action]
        names = accounts[models[0]].plan.name if step.action != "run" else ""
        self.ledger.activity = f"{doing} {names}".strip()
        before = {model: accounts[model].state for model in models}
        for model in models:
            accounts[model].state = state or before[model]
        for engine in self.engines:
            if own := tuple(m for m in models if self.plan.engine_of(m) == engine.number):
                engine.busy = True
                engine.send(Do(Step(step.action, own)))
        while any(engine.busy and engine.alive for engine in self.engines):
            self.pump()
        for model in models:
            if accounts[model].state == state:
                accounts[model].state = before[model]
            if step.action == "start" and accounts[model].errors and not accounts[model].session:
                accounts[model].state = "gave up"
            if step.action in ("start", "run"):
                pid = self.engines[self.plan.engine_of(model)].process.pid
                peak = max(accounts[model].peak_memory, self.sensors.memory(pid))
                accounts[model].peak_memory = peak
        if step.action == "run" and self.plan.script:
            self.ledger.close_leg(models)
        if step.action == "start":
            self.started.update(models)
        if step.action in MEMORY_AFTER:
            self.note_memory(MEMORY_AFTER[step.action])

    def pump(self, exiting: bool = False) -> None:
        try:
            item = self.inbox.get(timeout=max(0, self.ticked + TICK_S - time.monotonic()))
        except Empty:
            item = None
        with self.lock:
            if item and item[1]:
                self.on_event(item[0], item[1])
            elif item:
                self.on_end(item[0], exiting)
            if time.monotonic() >= self.ticked + TICK_S:
                self.tick()
            self.react()
        if self.folder and self.folder.is_due(self.t):
            self.folder.record(self.snapshot())

    def on_event(self, engine: EngineProcess, event: Event) -> None:
        if isinstance(event, Done):
            engine.busy = False
        elif isinstance(event, Refused):
            engine.kill()
            if event.input_rejected and self.plan.replay:
                name = self.plan.models[0].name
                self.ledger.incidents.append(Finding("error", "fail", name, event.reason))
            self.refuse(event.reason)
        else:
            self.ledger.take(event, self.t)
        if isinstance(event, Hello):
            engine.greeted = True
            if all(engine.greeted for engine in self.engines):
                self.remove_beacon_file()
        if isinstance(event, Failed):
            if self.folder:
                write_bundle(
                    self.folder, self.ledger, self.ledger.accounts[event.model], event.failure
                )
                self.folder.record(self.snapshot())
            if self.plan.fail_fast:
                self.halt()

    def on_end(self, engine: EngineProcess, exiting: bool) -> None:
        if not engine.alive:
            return
        status, log = engine.process.returncode, list(engine.log)
        if engine.dismissed or (exiting and status == 0):
            pass
        elif not engine.greeted:
            if -status in (signal.SIGINT, signal.SIGTERM):  # too young to ignore the signal
                self.signals += [] if self.signals else [-status]
            elif not self.signals:
                self.refuse(f"the engine could not start: {log[-1] if log else status}")
        else:
            self.watch.look(0, set())
            out_of_memory = status == -9 and oom_kills() > self.oom_kills
            finding, call = self.watch.crash(
                engine.number, engine.ending(), out_of_memory, log, self.t
            )
            self.add_incident(finding, call, "crashed")
        self.lose(engine)

    def tick(self) -> None:
        t = self.t
        passed, self.awake_s, self.ticked = t - self.awake_s, t, time.monotonic()
        pids = {engine.number: engine.process.pid for engine in self.engines if engine.alive}
        usage = self.sensors.read(t, pids)
        if self.gpus:
            usage = {n: self.gpus.extend(reading, pids[n]) for n, reading in usage.items()}
            self.ledger.device_findings = list(self.gpus.findings.values())
        self.ledger.observe(t, usage)
        self.watch.look(passed, {n for n, pid in pids.items() if self.sensors.is_stopped(pid)})
        for engine in self.engines:
            if engine.alive:
                self.report_hangs(engine, self.watch.overdue(engine.number))
            if engine.alive and engine.kill_at and t >= engine.kill_at:
                self.kill(engine)

    def react(self) -> None:
        """Act on what other threads have asked for."""
        while not self.pauses.empty():
            pause = self.pauses.get()
            self.engines[self.plan.engine_of(pause.model)].send(pause)
        if not self.signals:
            return
        if self.ledger.ending.signal is None:
            self.ledger.ending.signal, self.signalled_at = self.signals[0], self.t
            self.halt()
        grace = (
            STOP_GRACE_S if self.action in WINDING_DOWN else LOAD_GRACE_S * (self.action == "run")
        )
        if len(self.signals) > 1 or self.t >= self.signalled_at + grace:
            self.was_cut_short |= len(self.signals) > 1 or self.action == "unload"
            for engine in filter(lambda engine: engine.alive, self.engines):
                self.report_hangs(
                    engine, list(filter(self.is_stuck, self.watch.in_flight(engine.number)))
                )
                self.kill(engine)

    def is_stuck(self, call: InFlight) -> bool:
        """Whether a call that we will not wait for has taken far longer than any before it."""
        account = self.ledger.accounts[call.model]
        if call.sighting.phase not in (Phase.WARM_UP, Phase.INFERENCE) or not account.session:
            return False
        slowest_s = max(worker.latency.max_ns for worker in account.workers) / 1e9
        solo_s = account.session.solo_ms / 1000 * self.plan.threads_at_once
        return call.seconds > max(LOAD_GRACE_S - 2 * TICK_S, 3 * slowest_s, 3 * solo_s)

    def report_hangs(self, engine: EngineProcess, calls: list[InFlight]) -> None:
        for call in calls:
            if self.ledger.accounts[call.model].state != "hung":
                engine.dump_stacks(call.sighting.system_thread)
                self.add_incident(self.watch.hang(call, list(engine.log), self.t), call, "hung")
                engine.send(Halt())
                engine.kill_at = engine.kill_at or self.t + DRAIN_S

    def add_incident(self, finding: Finding, call: InFlight | None, state: State) -> None:
        for account in self.ledger.accounts:
            if account.plan.name == finding.model:
                account.state = state
                if call and call.sighting.phase == Phase.INFERENCE:
                    worker = account.workers[call.worker]
                    worker.unreported = max(0, call.sighting.number - 1 - worker.latency.count)
                if self.folder and finding.failure:
                    failure = with_inputs(self.folder, self.ledger, account, finding.failure)
                    finding = replace(finding, failure=failure)
        self.ledger.incidents.append(finding)
        if self.plan.fail_fast:
            self.halt()

    def halt(self) -> None:
        if self.halted_at is None:
            self.halted_at = self.t
            for engine in self.engines:
                engine.send(Halt())

    def refuse(self, reason: str) -> None:
        self.ledger.ending.refusal = self.ledger.ending.refusal or reason
        self.halt()

    def refuse_unused_names(self) -> None:
        """A name given for all models must fit at least one of them."""
        first, *others = (account.unused_names for account in self.ledger.accounts)
        for name, message in first.items():
            if all(name in unused for unused in others):
                self.refuse(f"{self.plan.models[0].name}: {message}")

    def kill(self, engine: EngineProcess) -> None:
        engine.kill()
        self.lose(engine)

    def lose(self, engine: EngineProcess) -> None:
        engine.alive = False
        models = range(len(self.plan.models))
        self.ledger.lose([m for m in models if self.plan.engine_of(m) == engine.number], self.t)

    def note_memory(self, moment: str) -> None:
        used = sum(self.sensors.memory(e.process.pid) for e in self.engines if e.alive)
        if used := max(used, getattr(self.ledger.memory, moment) or 0) * bool(used):
            self.ledger.memory = replace(self.ledger.memory, **{moment: used})

    def log(self, line: str) -> None:
        if self.folder:
            self.folder.log(line)
        if self.on_log:
            self.on_log(line)

    def remove_beacon_file(self) -> None:
        with suppress(OSError):  # Windows keeps a mapped file
            self.beacon_file.unlink()
