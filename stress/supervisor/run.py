"""Take the engines through a plan's steps, and decide what a request to stop means."""

from collections.abc import Callable
from queue import SimpleQueue

from msgspec.structs import replace

from stress.messages import Do, Exit, Pause
from stress.plan import Action, Plan, Step
from stress.results import Finding, Report, Snapshot, State
from stress.supervisor.bundles import write_bundle
from stress.supervisor.engines import Engines
from stress.supervisor.folder import RunFolder
from stress.supervisor.ledger import Ledger
from stress.supervisor.sensors import describe_machine

# For each action: the state that it shows, its words, and how long after a signal it may go on.
ACTIONS: dict[Action, tuple[State | None, str, float]] = {
    "choose": ("loading", "choosing samples for", 0),
    "load": ("loading", "loading", 0),
    "start": ("baseline", "taking baselines of", 0),
    "run": (None, "running", 3),
    "explain": ("triage", "explaining the mismatch in", 7),
    "stop": (None, "stopping", 7),
    "unload": (None, "unloading", 7),
}
WINDING_DOWN = ("explain", "stop", "unload")
MEMORY_AFTER = {"choose": "before_loading", "start": "after_loading", "run": "after_running"}
EXIT_S = 5.0


class Supervisor:
    """`run` blocks one thread. Any other may call `snapshot`, `pause` and `stop`."""

    def __init__(
        self, plan: Plan, folder: RunFolder | None, on_log: Callable[[str], None] | None = None
    ) -> None:
        self.plan, self.folder = plan, folder
        self.ledger = Ledger(plan, describe_machine(), str(folder.path) if folder else None)
        self.engines = Engines(self.ledger, folder, on_log)
        self.pauses: SimpleQueue[Pause] = SimpleQueue()
        self.signals: list[int] = []
        self.signalled_at: float | None = None
        self.started: set[int] = set()

    def snapshot(self) -> Snapshot:
        return self.engines.snapshot()

    def pause(self, model: int, paused: bool) -> None:
        self.pauses.put(Pause(model, paused))
        self.engines.inbox.put(None)

    def stop(self, signal_number: int) -> None:
        """The first call lets the engines drain; the second ends them at once."""
        self.signals.append(int(signal_number))
        self.engines.inbox.put(None)

    def run(self) -> Report:
        try:
            self.engines.launch()
            if self.folder:
                self.folder.record(self.snapshot())
            self.follow_plan()
            self.dismiss()
        finally:
            self.engines.close()
        with self.engines.lock:
            self.ledger.close(self.engines.t)
            snapshot = self.snapshot()
        if self.folder:
            self.folder.record(snapshot)
            for account in self.ledger.accounts:  # now with their causes
                for _, failure in account.failures:
                    write_bundle(self.folder, self.ledger, account, failure)
        return snapshot.report

    def follow_plan(self) -> None:
        steps = self.plan.steps()
        last_choice = max(n for n, step in enumerate(steps) if step.action == "choose")
        for number, step in enumerate(steps):
            self.react(step.action)
            skipped = self.engines.halted and step.action not in WINDING_DOWN
            if not skipped:
                self.perform(step)
            if step.action == "run" and (skipped or (self.signals and self.plan.bounded)):
                self.ledger.ending.cut_short = True
            if number == last_choice:
                self.refuse_unused_names()
        self.note_memory("after_cleanup")

    def perform(self, step: Step) -> None:
        accounts, engines = self.ledger.accounts, self.engines
        models = [model for model in step.models if engines.of(model).alive]
        if step.action in WINDING_DOWN:
            models = [model for model in models if model in self.started or not engines.halted]
        if step.action == "explain":
            models = [model for model in models if accounts[model].counts["mismatch"]]
        if not models:
            return
        state, doing, _ = ACTIONS[step.action]
        self.ledger.activity = (
            doing if step.action == "run" else f"{doing} {accounts[models[0]].plan.name}"
        )
        before = {model: accounts[model].state for model in models}
        for model in models:
            accounts[model].state = state or before[model]
        for engine in engines.alive:
            if own := tuple(model for model in models if engines.of(model) is engine):
                engine.busy = True
                engine.send(Do(Step(step.action, own)))
        while any(engine.busy for engine in engines.alive):
            engines.pump()
            self.react(step.action)
        for model in models:
            if accounts[model].state == state:
                accounts[model].state = before[model]
        self.take_stock(step.action, models)

    def take_stock(self, action: Action, models: list[int]) -> None:
        for model in models if action in ("start", "run") else ():
            account = self.ledger.accounts[model]
            account.peak_memory = max(
                account.peak_memory, self.engines.memory([self.engines.of(model)])
            )
            self.started.add(model)
            if account.errors and not account.session:
                account.state = "gave up"
        if action == "run" and self.plan.script:
            self.ledger.close_leg(models)
        if action in MEMORY_AFTER:
            self.note_memory(MEMORY_AFTER[action])

    def dismiss(self) -> None:
        """The runtime's own shutdown can crash or hang too."""
        engines, self.ledger.activity = self.engines, "cleaning up"
        engines.exiting = True
        engines.tell_all(Exit())
        deadline = engines.t + max(self.plan.timeout_s, EXIT_S)
        while engines.alive and engines.t < deadline:
            engines.pump()
            self.react("unload")
        if engines.alive:
            message = "the engine did not exit after its models were unloaded"
            self.ledger.incidents.append(Finding("hang", "fail", None, message, time_s=engines.t))

    def react(self, action: Action) -> None:
        """Act on what other threads have asked for."""
        engines, ending = self.engines, self.ledger.ending
        while not self.pauses.empty():
            pause = self.pauses.get()
            engines.of(pause.model).send(pause)
        if not self.signals:
            return
        if self.signalled_at is None:
            ending.signal, self.signalled_at = self.signals[0], engines.t
            engines.halt()
        insisted, busy = len(self.signals) > 1, any(engine.busy for engine in engines.alive)
        overdue = engines.t >= self.signalled_at + ACTIONS[action][2] and (busy or engines.exiting)
        if engines.alive and (insisted or overdue):
            # Only an inference that is known to be slow may be left unfinished in a pass.
            ending.cut_short |= insisted or action != "run"
            engines.abandon()

    def refuse_unused_names(self) -> None:
        """A name given for all models must fit at least one of them."""
        first, *others = (account.unused_names for account in self.ledger.accounts)
        for name, message in first.items():
            if all(name in unused for unused in others):
                self.engines.refuse(f"{self.plan.models[0].name}: {message}")

    def note_memory(self, moment: str) -> None:
        """Where models take turns, the largest reading stands."""
        if used := self.engines.memory(self.engines.alive):
            used = max(used, getattr(self.ledger.memory, moment) or 0)
            self.ledger.memory = replace(self.ledger.memory, **{moment: used})
