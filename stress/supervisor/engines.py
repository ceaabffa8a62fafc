"""The engines of one run: start them, pass on what they say, and notice when one hangs or dies."""

import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue

from msgspec.structs import replace

from stress.beacons import ROW_BYTES, Phase, open_beacons
from stress.errors import accessing
from stress.machine import oom_kills
from stress.messages import (
    Command,
    Done,
    Event,
    Failed,
    Go,
    Halt,
    Hello,
    Interval,
    Ready,
    Refused,
    Setup,
)
from stress.results import Finding, Snapshot, State
from stress.supervisor.bundles import with_inputs, write_bundle
from stress.supervisor.folder import RunFolder
from stress.supervisor.gpu import Gpus
from stress.supervisor.ledger import Ledger
from stress.supervisor.process import EngineProcess, Inbox
from stress.supervisor.sensors import Sensors
from stress.supervisor.watch import InFlight, Watch, is_stuck, too_late

TICK_S = 0.25
LONGEST_TICK_S = 1.0  # a longer one means that we were suspended, and the engines with us
DRAIN_S = 1.0  # for a hung model's neighbours to hand in their last figures


class Engines:
    def __init__(
        self, ledger: Ledger, folder: RunFolder | None, on_log: Callable[[str], None] | None
    ) -> None:
        self.ledger, self.plan, self.folder, self.on_log = ledger, ledger.plan, folder, on_log
        self.lock = threading.RLock()  # guards the ledger
        self.inbox: Inbox = SimpleQueue()
        self.processes: list[EngineProcess] = []
        self.sensors, self.oom_kills = Sensors(), oom_kills()
        on_device = any(model.provider.lower() != "cpu" for model in self.plan.models)
        self.gpus = Gpus.find() if on_device else None
        self.halted = self.exiting = self.was_suspended = False
        self.ticked, self.awake_s = time.monotonic(), 0.0
        with accessing(tempfile.gettempdir()), tempfile.NamedTemporaryFile(delete=False) as file:
            file.write(bytes(ROW_BYTES * self.plan.first_worker(len(self.plan.models))))
        self.beacon_file, self.watch = file.name, Watch(self.plan, open_beacons(file.name))

    @property
    def t(self) -> float:
        """Seconds since the start, less any for which this process was suspended."""
        return self.awake_s + min(time.monotonic() - self.ticked, LONGEST_TICK_S)

    @property
    def alive(self) -> list[EngineProcess]:
        return [engine for engine in self.processes if engine.alive]

    def of(self, model: int) -> EngineProcess:
        return self.processes[self.plan.engine_of(model)]

    def memory(self, engines: Iterable[EngineProcess]) -> int:
        return sum(self.sensors.memory(engine.process.pid) for engine in engines)

    def snapshot(self) -> Snapshot:
        with self.lock:
            return self.ledger.snapshot(self.t)

    def launch(self) -> None:
        for number in range(len(self.plan.models) if self.plan.isolate else 1):
            self.processes.append(EngineProcess(number, self.inbox, self.log))
        path = os.path.abspath(self.folder.path) if self.folder else None
        self.tell_all(Setup(self.plan, path, self.beacon_file))

    def tell_all(self, command: Command) -> None:
        for engine in self.alive:
            engine.send(command)

    def halt(self) -> None:
        if not self.halted:
            self.halted = True
            self.tell_all(Halt())

    def refuse(self, reason: str) -> None:
        self.ledger.ending.refusal = self.ledger.ending.refusal or reason
        self.halt()

    def abandon(self) -> None:
        """End them now. A call that should have returned long ago is a hang all the same."""
        with self.lock:
            for engine in self.alive:
                calls, accounts = self.watch.in_flight(engine.number), self.ledger.accounts
                self.report_hangs(
                    engine, [c for c in calls if is_stuck(c, accounts[c.model], self.plan)]
                )
                self.kill(engine)

    def close(self) -> None:
        for engine in self.processes:
            engine.kill()
        self.remove_beacon_file()

    def pump(self) -> None:
        """Wait for the next event or tick, and deal with it."""
        try:
            item = self.inbox.get(timeout=max(0, self.ticked + TICK_S - time.monotonic()))
        except Empty:
            item = None
        with self.lock:
            if time.monotonic() >= self.ticked + TICK_S:
                self.tick()
            if item and item[1]:
                self.on_event(item[0], item[1])
            elif item and item[0].alive:
                self.on_end(item[0])
            busy = [engine for engine in self.alive if engine.busy]
            if busy and all(engine.at_gate for engine in busy):
                for engine in busy:
                    engine.at_gate = False
                    engine.send(Go())
        if self.folder and self.folder.is_due(self.t):
            self.folder.record(self.snapshot())

    def on_event(self, engine: EngineProcess, event: Event) -> None:
        match event:
            case Done():
                engine.busy = engine.at_gate = False
            case Ready():
                engine.at_gate = True
            case Refused(reason, input_rejected):
                engine.kill()
                if input_rejected and self.plan.replay:
                    self.ledger.incidents.append(
                        Finding("error", "fail", self.plan.models[0].name, reason)
                    )
                self.refuse(reason)
            case Hello():
                self.ledger.take(event, self.t)
                engine.greeted = True
                if all(engine.greeted for engine in self.processes):
                    self.remove_beacon_file()
            case Failed(model, failure):
                self.ledger.take(event, self.t)
                if self.folder:
                    write_bundle(self.folder, self.ledger, self.ledger.accounts[model], failure)
                    self.folder.record(self.snapshot())
                if self.plan.fail_fast:
                    self.halt()
            case _:
                self.ledger.take(event, self.t)
        # A call can outlast the timeout and return between two looks at its beacon.
        late = (
            isinstance(event, Interval)
            and not self.was_suspended
            and too_late(event, self.plan, self.t)
        )
        if late and not any(
            (f.kind, f.model) == ("hang", late.model) for f in self.ledger.incidents
        ):
            self.ledger.incidents.append(late)

    def on_end(self, engine: EngineProcess) -> None:
        status, log = engine.process.returncode, list(engine.log)
        expected = engine.dismissed or (self.exiting and status == 0)
        if not expected and engine.greeted:
            self.watch.look(0, set())
            out_of_memory = status == -9 and oom_kills() > self.oom_kills
            finding, call = self.watch.crash(
                engine.number, engine.ending(), out_of_memory, log, self.t
            )
            self.add_incident(finding, call, "crashed")
        elif -status in (signal.SIGINT, signal.SIGTERM):  # it was too young to ignore the signal
            self.ledger.ending.signal = self.ledger.ending.signal or -status
            self.halt()
        elif not expected and not self.ledger.ending.signal:
            self.refuse(f"the engine could not start: {log[-1] if log else engine.ending()}")
        self.lose(engine)

    def tick(self) -> None:
        t = self.t
        passed, self.awake_s, self.ticked = t - self.awake_s, t, time.monotonic()
        pids = {engine.number: engine.process.pid for engine in self.alive}
        frozen = {number for number, pid in pids.items() if self.sensors.is_stopped(pid)}
        self.was_suspended |= bool(frozen) or passed > LONGEST_TICK_S - TICK_S
        usage = self.sensors.read(t, pids)
        if self.gpus:
            usage = {n: self.gpus.extend(reading, pids[n]) for n, reading in usage.items()}
            self.ledger.device_findings = list(self.gpus.findings.values())
        self.ledger.observe(t, usage)
        self.watch.look(passed, frozen)
        for engine in self.alive:
            self.report_hangs(engine, self.watch.overdue(engine.number))
            if engine.kill_at and t >= engine.kill_at:
                self.kill(engine)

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

    def kill(self, engine: EngineProcess) -> None:
        engine.kill()
        self.lose(engine)

    def lose(self, engine: EngineProcess) -> None:
        engine.alive = False
        models = range(len(self.plan.models))
        self.ledger.lose([model for model in models if self.of(model) is engine], self.t)

    def log(self, line: str) -> None:
        if self.folder:
            self.folder.log(line)
        if self.on_log:
            self.on_log(line)

    def remove_beacon_file(self) -> None:
        with suppress(OSError):  # Windows keeps a mapped file
            os.unlink(self.beacon_file)
