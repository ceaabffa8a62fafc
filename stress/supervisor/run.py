"""Take the engines through a plan's stages, and decide what a request to stop means."""

from collections.abc import Callable
from contextlib import ExitStack
from queue import SimpleQueue

from stress.schema.errors import InputError
from stress.schema.incidents import HangAtExit
from stress.schema.messages import Exit, Pause
from stress.schema.plan import Action, Plan, Stage
from stress.schema.report import Report, Snapshot
from stress.storage.folder import RunFolder
from stress.supervisor.clock import Clock
from stress.supervisor.engines import Engines
from stress.supervisor.events import CutShort, Exiting, RunEnded, Signalled, StageBegan, StageEnded
from stress.supervisor.monitor import Monitor
from stress.supervisor.recorder import Recorder
from stress.supervisor.state import RunState
from stress.system.memory import forget_peak
from stress.system.sensors import describe_machine

WINDING_DOWN: tuple[Action, ...] = ("explain", "stop", "unload", "recheck")
# The stages that still run after a signal, and until how many seconds after it.
GRACE_S: dict[Action, float] = {"audit": 3, "run": 3, **dict.fromkeys(WINDING_DOWN, 7)}
# A recheck loads the model again, which may take this long, or this share of a long run.
RECHECK_LOAD_S, RECHECK_LOAD_SHARE = 30.0, 0.1
EXIT_S = 5.0
# Between these stages: what we used to choose samples or to audit is not a model's memory.
OWN_PEAK_ENDS = (("choose", "load"), ("unload", "load"), ("recheck", "load"), ("audit", "run"))


class Supervisor:
    """`run` blocks one thread. Any other may call `snapshot`, `pause` and `stop`."""

    def __init__(
        self, plan: Plan, folder: RunFolder | None, on_log: Callable[[str], None] | None = None
    ) -> None:
        self.plan, self.folder, self.on_log = plan, folder, on_log
        self.state = RunState(plan, describe_machine(), str(folder.path) if folder else None)
        self.clock, self.engines = Clock(), Engines(plan)
        self.recorder = Recorder(folder, self.state, self.clock) if folder else None
        self.monitor = Monitor(self.engines, self.state, self.clock, self.recorder)
        self.pauses: SimpleQueue[Pause] = SimpleQueue()
        self.signals: list[int] = []
        self.signalled_at: float | None = None
        self.slow_call_s = 0.0  # added to each grace, so that a slow model can finish its call
        self.started: set[int] = set()

    def snapshot(self) -> Snapshot:
        return self.state.snapshot(self.clock.t)

    def pause(self, model: int, paused: bool) -> None:
        self.pauses.put(Pause(model, paused))
        self.engines.inbox.put(None)

    def stop(self, signal_number: int) -> None:
        """The first call lets the engines finish their calls; the second ends them at once."""
        self.signals.append(int(signal_number))
        self.engines.inbox.put(None)

    def run(self) -> Report:
        with ExitStack() as cleanup:
            cleanup.callback(self.engines.close)
            if self.recorder:
                self.recorder.thread.start()
                cleanup.callback(self.recorder.stop)
            try:
                self.engines.launch(self.folder.path if self.folder else None, self.log)
            except InputError as error:  # a cluster's host may lack the runtime
                self.monitor.refuse(str(error))
            else:
                self.follow_plan()
                self.dismiss()
        self.monitor.tell(RunEnded())
        last = self.snapshot()
        if self.recorder:
            self.recorder.finish(last)
        return last.report

    def follow_plan(self) -> None:
        stages = self.plan.stages()
        last_choice = max(n for n, stage in enumerate(stages) if stage.action == "choose")
        for number, stage in enumerate(stages):
            self.react(stage.action)
            skipped = self.engines.halted and stage.action not in WINDING_DOWN
            if (stages[number - 1].action, stage.action) in OWN_PEAK_ENDS:
                for engine in self.engines.alive:
                    forget_peak(engine.process.pid)
            if not skipped and (models := self.models_for(stage)):
                self.perform(Stage(stage.action, models))
            if stage.action == "audit" and self.signals:
                self.monitor.tell(CutShort())
            if stage.action == "run" and (skipped or (self.signals and self.plan.bounded)):
                self.monitor.tell(CutShort())
            if number == last_choice:
                self.refuse_unused_names()

    def models_for(self, stage: Stage) -> tuple[int, ...]:
        models = [model for model in stage.models if self.engines.of(model).alive]
        if stage.action in WINDING_DOWN and self.engines.halted:
            models = [model for model in models if model in self.started]
        if stage.action == "explain":
            models = [model for model in models if self.state.model(model).mismatches]
        if stage.action == "recheck":
            models = list(filter(self.wants_recheck, models))
        return tuple(models)

    def wants_recheck(self, index: int) -> bool:
        """An open-ended run is halted as its normal end."""
        model, is_cut_short = self.state.model(index), self.engines.halted and self.plan.bounded
        longest_s = max(RECHECK_LOAD_S, RECHECK_LOAD_SHARE * model.seconds)
        return bool(
            model.session and model.session.load_ms / 1000 <= longest_s and not is_cut_short
        )

    def perform(self, stage: Stage) -> None:
        self.monitor.tell(StageBegan(stage))
        self.engines.begin(stage)
        while self.engines.busy:
            self.monitor.wait()
            self.react(stage.action)
        peaks = self.monitor.peaks(set(map(self.engines.of, stage.models)))
        self.monitor.tell(StageEnded(stage, self.monitor.memory(), peaks))
        if stage.action == "start":
            self.started.update(stage.models)

    def dismiss(self) -> None:
        """The runtime's own shutdown can crash or hang too."""
        self.monitor.read_gpu_errors()
        self.monitor.tell(Exiting(self.monitor.memory()))
        self.monitor.exiting = True
        self.engines.tell_all(Exit())
        deadline = self.clock.t + max(self.plan.timeout_s, EXIT_S)
        while self.engines.alive and self.clock.t < deadline:
            self.monitor.wait()
            self.react("unload")
        if self.engines.alive:
            self.monitor.tell(HangAtExit())

    def react(self, action: Action) -> None:
        """Act on what other threads have asked for."""
        engines, monitor = self.engines, self.monitor
        while not self.pauses.empty():
            pause = self.pauses.get()
            engines.of(pause.model).send(pause)
        if not self.signals:
            return
        if self.signalled_at is None:
            self.signalled_at = self.clock.t
            monitor.tell(Signalled(self.signals[0]))
            engines.halt()
            self.slow_call_s = min(self.plan.timeout_s, 3 * self.usual_call_s())
        if monitor.running_on or action == "recheck":  # these have limits of their own
            self.signalled_at = self.clock.t
        grace_s = GRACE_S[action] + self.slow_call_s if action in GRACE_S else 0
        insisted, waiting = len(self.signals) > 1, engines.busy or monitor.exiting
        if engines.alive and (
            insisted or (waiting and self.clock.t >= self.signalled_at + grace_s)
        ):
            monitor.tell(CutShort())
            monitor.abandon()

    def usual_call_s(self) -> float:
        """How long the slowest model's calls take, with any reload before them."""
        times_ms = [0.0]
        for model in map(self.state.model, self.started):
            if session := model.session:
                call_ms = model.service_ms.p50 or session.solo_ms * self.plan.threads_at_once
                # A new episode is repeated before the run ends.
                call_ms += session.episode_ms * self.plan.threads_at_once
                times_ms.append(call_ms + (session.load_ms if model.reloads else 0))
        return max(times_ms) / 1000

    def refuse_unused_names(self) -> None:
        """A name given for all models must fit at least one of them."""
        first, *others = self.state.unused_names()
        for name, message in first.items():
            if all(name in unused for unused in others):
                self.monitor.refuse(f"{self.plan.models[0].name}: {message}")

    def log(self, line: str) -> None:
        if self.folder:
            self.folder.log(line)
        if self.on_log:
            self.on_log(line)
