"""Tell from the beacons which call is stuck, or was in flight when an engine died."""

from datetime import UTC, datetime
from typing import NamedTuple

from stress.beacons import NO_SAMPLE, Beacon, Phase, Sighting
from stress.facts import Failure, FailureKind
from stress.messages import Interval
from stress.plan import Plan
from stress.results import Finding
from stress.supervisor.account import Account
from stress.supervisor.stacks import last_words, signalled_thread, stack_of
from stress.verdict.failures import when

GUESSED = "The bundle has the input. If the model was never meant to take it, give --input."
STUCK_S = 2.5
SAME_MOMENT_S = 0.3


class InFlight(NamedTuple):
    model: int
    worker: int
    sighting: Sighting
    seconds: float


class Watch:
    def __init__(self, plan: Plan, beacons: list[Beacon]) -> None:
        self.plan, self.beacons = plan, beacons
        self.lanes = [(m, w) for m, model in enumerate(plan.models) for w in range(model.workers)]
        self.seen = [beacon.read() for beacon in beacons]
        self.unchanged_s = [0.0] * len(beacons)

    def look(self, awake_s: float, frozen: set[int]) -> None:
        """`awake_s` have passed for every engine but the `frozen` ones."""
        for row, (model, _) in enumerate(self.lanes):
            sighting = self.beacons[row].read()
            if sighting != self.seen[row]:
                self.seen[row], self.unchanged_s[row] = sighting, 0.0
            elif self.plan.engine_of(model) not in frozen:
                self.unchanged_s[row] += awake_s

    def in_flight(self, engine: int) -> list[InFlight]:
        return [
            InFlight(model, worker, self.seen[row], self.unchanged_s[row])
            for row, (model, worker) in enumerate(self.lanes)
            if self.plan.engine_of(model) == engine and self.seen[row].phase != Phase.IDLE
        ]

    def limit(self, phase: Phase) -> tuple[float, str]:
        if phase in (Phase.LOADING, Phase.FIRST_INFERENCE):
            return self.plan.load_timeout_s, "--load-timeout"
        return self.plan.timeout_s, "--timeout"

    def overdue(self, engine: int) -> list[InFlight]:
        calls = self.in_flight(engine)
        # Loading can hold the GIL, and then the other models only look stuck.
        loading = [call.seconds for call in calls if call.sighting.phase == Phase.LOADING]
        return [
            call
            for call in calls
            if call.seconds >= self.limit(call.sighting.phase)[0]
            and (
                call.sighting.phase == Phase.LOADING
                or all(abs(call.seconds - seconds) > SAME_MOMENT_S for seconds in loading)
            )
        ]

    def hang(self, call: InFlight, log: list[str], t: float) -> Finding:
        failure = failure_of("hang", call, log, stack_of(call.sighting.thread, log), None)
        advice = f"If it is only slow, raise {self.limit(call.sighting.phase)[1]}."
        return Finding(
            "hang",
            "fail",
            self.plan.models[call.model].name,
            f"{when(failure)} had not returned after {call.seconds:.1f} s",
            next_step=GUESSED if call.sighting.phase == Phase.CHOOSING_SAMPLES else advice,
            time_s=t,
            failure=failure,
        )

    def crash(
        self, engine: int, ending: str, out_of_memory: bool, log: list[str], t: float
    ) -> tuple[Finding, InFlight | None]:
        calls = self.in_flight(engine)
        held = [i for i in range(len(self.plan.models)) if self.plan.engine_of(i) == engine]
        thread = signalled_thread(log)
        culprit = next((call for call in calls if call.sighting.thread == thread), None)
        evidence = "The signal came from this model's thread."
        if not culprit and calls and (len(held) == 1 or is_solo(calls, self.plan)):
            culprit, evidence = calls[0], "No other model was running in the process."
        name = ending if ending.startswith("SIG") else None
        failure = failure_of("crash", culprit, log, stack_of(thread, log), name)
        how = f"was killed by {name}" if name else f"exited with {ending}"
        if out_of_memory:
            how += " for lack of memory"
        blamed = culprit.model if culprit else held[0] if len(held) == 1 else None
        next_step = "Replay it under a native debugger." if culprit else ""
        if culprit:
            how += f" during {when(failure)}"
        elif blamed is not None:
            evidence = "It was between calls, in a process of its own."
        else:
            running = dict.fromkeys(call.model for call in calls) or held
            how += f" while running {', '.join(self.plan.models[i].name for i in running)}"
            evidence, next_step = "Nothing shows which model it was.", "Run with --isolate."
        if failure.phase == Phase.CHOOSING_SAMPLES.label:
            next_step = GUESSED
        if out_of_memory:
            next_step = "Use smaller shapes or fewer models, or look for a leak."
        model = None if blamed is None else self.plan.models[blamed].name
        finding = Finding(
            "crash",
            "fail",
            model,
            f"the engine {how}",
            None,
            evidence,
            next_step,
            time_s=t,
            failure=failure,
        )
        return finding, culprit


def is_stuck(call: InFlight, account: Account, plan: Plan) -> bool:
    """Whether a call of the load has taken far longer than any like it."""
    if not account.session or account.state not in ("running", "paused", "waiting"):
        return False
    if call.sighting.phase in (Phase.LOADING, Phase.CLEAN_UP):
        alone_ms, slowest_ns = account.session.load_ms, account.loads.max_ns
    else:
        alone_ms, slowest_ns = account.session.solo_ms, account.slowest_call_ns
    usual_s = max(slowest_ns / 1e9, alone_ms / 1000 * plan.threads_at_once)
    return call.seconds > max(STUCK_S, 3 * usual_s)


def too_late(interval: Interval, plan: Plan, t: float) -> Finding | None:
    seconds = interval.service.max_ns / 1e9 if interval.service else 0
    if seconds < plan.timeout_s:
        return None
    message = f"an inference returned only after {seconds:.3g} s"
    advice = "If it is only slow, raise --timeout."
    return Finding(
        "hang", "fail", plan.models[interval.model].name, message, next_step=advice, time_s=t
    )


def is_solo(calls: list[InFlight], plan: Plan) -> bool:
    """Whether these calls belong to a part of the run that has one model at a time."""
    if len({call.model for call in calls}) > 1:
        return False
    alone = (Phase.CHOOSING_SAMPLES, Phase.FIRST_INFERENCE, Phase.BASELINE)
    reloads = any(model.reload_every for model in plan.models)
    phase = calls[0].sighting.phase
    in_turn = phase in (Phase.LOADING, Phase.CLEAN_UP) and not reloads
    return plan.schedule == "ordered" or phase in alone or in_turn


def failure_of(
    kind: FailureKind, call: InFlight | None, log: list[str], stack: str, signal_name: str | None
) -> Failure:
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    phase, number, worker, sample = "between calls", 0, 0, NO_SAMPLE
    if call:
        phase, worker = call.sighting.phase.label, call.worker
        number, sample = call.sighting.number, call.sighting.sample
    known = None if sample == NO_SAMPLE else sample
    return Failure(
        kind,
        phase,
        number,
        worker,
        known,
        now,
        signal=signal_name,
        stack=stack,
        log=last_words(log),
    )
