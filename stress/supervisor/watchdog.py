"""Tell from the workers' statuses which call is stuck, or was in flight when an engine died."""

from typing import NamedTuple

from msgspec.structs import replace

from stress.schema.facts import Failure, FailureKind, Phase
from stress.schema.incidents import Crash, Hang, Silence, Trace
from stress.schema.plan import Plan
from stress.schema.report import ModelReport
from stress.schema.units import timestamp
from stress.supervisor.stacks import last_words, signalled_thread, stack_of
from stress.system.status import NO_SAMPLE, StatusReading, WorkerStatus

STUCK_S = 2.5
OWN_WORK_S = 10.0
SAME_MOMENT_S = 0.3
ONE_MODEL_AT_A_TIME = (Phase.CHOOSING_SAMPLES, Phase.BASELINE, Phase.AUDIT)


class InFlight(NamedTuple):
    model: int
    worker: int
    status: StatusReading
    seconds: float


class Watchdog:
    def __init__(self, plan: Plan, statuses: list[WorkerStatus], keeps_bundles: bool) -> None:
        self.plan, self.statuses, self.keeps_bundles = plan, statuses, keeps_bundles
        self.workers = [(m, w) for m, model in enumerate(plan.models) for w in range(model.workers)]
        self.seen = [status.read() for status in statuses]
        self.unchanged_s = [0.0] * len(statuses)
        self.compiling: set[int] = set()  # models, at the last look
        self.excused: set[int] = set()  # and the look before, for calls that waited meanwhile

    def look(self, awake_s: float, frozen: set[int]) -> set[int]:
        """`awake_s` have passed for all engines but the `frozen` ones. Returns those that moved."""
        moved = set()
        rows = zip(self.workers, self.statuses, strict=True)
        compiling = {model for (model, _), status in rows if status.is_compiling}
        self.excused, self.compiling = compiling | self.compiling, compiling
        for row, (model, _) in enumerate(self.workers):
            reading = self.statuses[row].read()
            if reading != self.seen[row]:
                self.seen[row], self.unchanged_s[row] = reading, 0.0
                moved.add(self.plan.engine_of(model))
            elif self.plan.engine_of(model) not in frozen:
                self.unchanged_s[row] += awake_s
        return moved

    def in_flight(self, engine: int) -> list[InFlight]:
        return [
            InFlight(model, worker, self.seen[row], self.unchanged_s[row])
            for row, (model, worker) in enumerate(self.workers)
            if self.plan.engine_of(model) == engine and self.seen[row].phase != Phase.IDLE
        ]

    def limit(self, call: InFlight) -> tuple[float, str]:
        if call.status.phase == Phase.LOADING or call.model in self.excused:
            return self.plan.load_timeout_s, "--load-timeout"
        return self.plan.timeout_s, "--timeout"

    def overdue(self, engine: int) -> list[InFlight]:
        calls = self.in_flight(engine)
        loading = [call.seconds for call in calls if call.status.phase == Phase.LOADING]

        def waits_for_the_gil(call: InFlight) -> bool:
            """Loading can hold the GIL, and then calls stop at the moment that it began."""
            began_together = any(abs(call.seconds - s) <= SAME_MOMENT_S for s in loading)
            return began_together and call.status.phase != Phase.LOADING

        late = [call for call in calls if call.seconds >= self.limit(call)[0]]
        return [call for call in late if not waits_for_the_gil(call)]

    def silence(self, engine: int, seconds: float, workers_started: bool) -> Silence | None:
        """Whether an engine that is in no call has been silent for too long."""
        if workers_started:
            reports_every_s = self.plan.threads_at_once / 256
            limit, flag = max(self.plan.timeout_s, 2 + 2 * reports_every_s), "--timeout"
        else:  # a short --load-timeout is meant for the model, not for our own imports
            limit, flag = max(self.plan.load_timeout_s, OWN_WORK_S), "--load-timeout"
        if seconds < limit or self.in_flight(engine):
            return None
        first, *others = self.plan.models_in(engine)
        return Silence(None if others else self.plan.models[first].name, seconds, flag)

    def is_stuck(self, call: InFlight, model: ModelReport) -> bool:
        """Whether a worker's call has taken far longer than any like it."""
        if not model.session or model.state not in ("running", "paused", "waiting", "done"):
            return False
        if call.model in self.excused:
            return False
        if call.status.phase in (Phase.LOADING, Phase.CLEAN_UP):
            alone_ms = model.session.load_ms
            slowest_ms = model.reloads.load_ms.max if model.reloads else 0
        else:
            alone_ms, slowest_ms = model.session.slowest_ms, model.service_ms.max
        usual_ms = max(slowest_ms, alone_ms * self.plan.threads_at_once)
        return call.seconds > max(STUCK_S, 3 * usual_ms / 1000)

    def hang(self, call: InFlight, log: list[str]) -> Hang:
        failure = self.failure("hang", call.model, call, log, call.status.thread)
        name = self.plan.models[call.model].name
        return Hang(name, failure, call.seconds, self.limit(call)[1])

    def crash(self, engine: int, ending: str, out_of_memory: bool, log: list[str]) -> Crash:
        self.look(0, set())
        calls, held = self.in_flight(engine), self.plan.models_in(engine)
        thread = signalled_thread(log)
        trace: Trace | None = None
        if call := next((call for call in calls if call.status.thread == thread), None):
            trace = "thread"
        elif calls and (len(held) == 1 or self.is_solo(calls)):
            call, trace = calls[0], "only caller"
        elif len(held) == 1:
            trace = "only model"
        model = call.model if call else held[0] if trace else None
        failure = self.failure("crash", model, call, log, thread)
        failure = replace(failure, signal=ending if ending.startswith("SIG") else None)
        suspects = dict.fromkeys(call.model for call in calls) or held
        names = tuple(self.plan.models[suspect].name for suspect in suspects)
        name = None if model is None else self.plan.models[model].name
        return Crash(name, failure, ending, out_of_memory, trace, names)

    def is_solo(self, calls: list[InFlight]) -> bool:
        """Whether these calls belong to a part of the run that has one model at a time."""
        if len({call.model for call in calls}) > 1:
            return False
        reloads = any(model.reload_every for model in self.plan.models)
        phase = calls[0].status.phase
        in_turn = phase in (Phase.LOADING, Phase.CLEAN_UP) and not reloads
        return self.plan.schedule == "ordered" or phase in ONE_MODEL_AT_A_TIME or in_turn

    def failure(
        self,
        kind: FailureKind,
        model: int | None,
        call: InFlight | None,
        log: list[str],
        thread: int | None,
    ) -> Failure:
        failure = Failure(kind, "between calls", 0, 0, None, timestamp("milliseconds"))
        if call:
            sample = None if call.status.sample == NO_SAMPLE else call.status.sample
            phase, number = call.status.phase.label, call.status.number
            failure = Failure(kind, phase, number, call.worker, sample, failure.time)
        bundle = None
        if model is not None and self.keeps_bundles:
            bundle = f"failures/{self.plan.models[model].folder_name}-{kind}"
        return replace(failure, stack=stack_of(thread, log), log=last_words(log), bundle=bundle)
