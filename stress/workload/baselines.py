"""Take each step's baseline, alone, and learn how far the model repeats itself."""

import time
from collections import Counter
from collections.abc import Callable
from itertools import cycle
from typing import NamedTuple

from stress.runtime.ort import error_text
from stress.runtime.session import Session
from stress.schema.facts import Phase
from stress.system.cpus import running_on
from stress.system.status import WorkerStatus
from stress.tensors.differences import differences, same_bits
from stress.tensors.types import Value, Values, copied
from stress.workload.checker import Checker, Fault
from stress.workload.episodes import Episode, Step, Workload
from stress.workload.failures import CallId, FailureLog

ROUNDS = 3
RANDOM_ROUNDS = 24  # an output that is rarely random must get the chance to vary
BUDGET_S = 3.0
TRIES = 3


class Result(NamedTuple):
    call: CallId
    outputs: Values
    seconds: float


class NoBaseline(Exception):
    """A sample that the CPU accepted fails every time here."""


class BaselineTaker:
    def __init__(
        self,
        session: Session,
        workload: Workload,
        log: FailureLog,
        status: WorkerStatus,
        on_device: bool,
    ) -> None:
        self.session, self.workload, self.log, self.status = session, workload, log, status
        self.on_device = on_device
        self.results: dict[Step, list[Result]] = {step: [] for step in workload.steps}
        self.calls = self.last_sample = 0
        self.failures: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()

    def take(
        self, cpus: tuple[int, ...], checks_outputs: bool, doubt: Callable[[str, str], None]
    ) -> Checker:
        with running_on(cpus[:1]):
            for episode in self.workload.episodes:
                self.run(episode)
            if checks_outputs:
                self.repeat()
        if checks_outputs:
            self.visit(cpus[1:])
        excused = set(filter(self.varies, self.workload.random_outputs))
        checker = Checker(self.workload, excused, doubt)
        chosen = {step: consensus(results, checker) for step, results in self.results.items()}
        own_faults = {step: checker.set_baseline(step, chosen[step].outputs) for step in chosen}
        if checks_outputs:
            for step, baseline in chosen.items():
                self.record(baseline, own_faults[step], checker)
                for result in self.results[step]:
                    if result.outputs is not baseline.outputs:
                        self.record(result, checker.faults(step, result.outputs), checker)
        return checker

    def repeat(self) -> None:
        deadline = time.monotonic() + BUDGET_S
        for turn in range(1, RANDOM_ROUNDS):
            all_varied = all(map(self.varies, self.workload.random_outputs))
            if turn >= ROUNDS and (all_varied or time.monotonic() > deadline):
                return
            for number, episode in enumerate(self.workload.episodes):
                first_repeat = turn == 1 and number == 0
                if time.monotonic() < deadline or first_repeat or self.is_disputed(episode):
                    self.run(episode)

    def is_disputed(self, episode: Episode) -> bool:
        results = map(self.results.__getitem__, episode.steps)
        return any(each[-1].outputs is not each[0].outputs for each in results)

    def visit(self, cpus: tuple[int, ...]) -> None:
        """One episode on each other CPU, so that even a run of one inference has seen them all."""
        deadline = time.monotonic() + BUDGET_S
        for cpu, episode in zip(cpus, cycle(self.workload.episodes)):
            if time.monotonic() > deadline:
                return
            with running_on([cpu]):
                self.run(episode)

    def run(self, episode: Episode) -> None:
        for step in episode.steps:
            returned = any(self.attempt(step) for _ in range(TRIES))
            if not returned and not self.results[step]:
                raise NoBaseline

    def attempt(self, step: Step) -> bool:
        results = self.results[step]
        self.calls, self.last_sample = self.calls + 1, step.sample
        call = CallId(Phase.BASELINE, self.calls, 0, step, opens_session=self.calls == 1)
        phase = Phase.FIRST_INFERENCE if self.on_device and not results else Phase.BASELINE
        started = time.perf_counter()
        try:
            with self.status.showing(phase, self.calls, step.sample):
                returned = self.session.run(step.inputs)
        except Exception as error:
            self.errors[self.log.error(call, error_text(error), step.inputs)] += 1
            return False
        seconds = time.perf_counter() - started
        if results and same_bits(list(results[0].outputs.values()), list(returned.values())):
            outputs = results[0].outputs  # equal results share one copy
        else:
            outputs = {name: copied(value) for name, value in returned.items()}
        self.session.spoil(returned.values())
        results.append(Result(call, outputs, seconds))
        return True

    def varies(self, output: str) -> bool:
        """Whether an output differs in repeat after repeat. A single odd result is a fault."""
        runs = [[result.outputs[output] for result in each] for each in self.results.values()]
        odd, repeats = sum(map(odd_ones_out, runs)), sum(len(values) - 1 for values in runs)
        # A slow model may have had time for only one repeat.
        return odd >= 2 or odd == repeats == 1

    def record(self, result: Result, faults: list[Fault], checker: Checker) -> None:
        if faults:
            self.failures.update(fault.kind for fault in faults)
            if self.log.wrong(result.call, faults, result.outputs):
                self.log.note(holds_sample=checker.held_sample(result.call.step, result.outputs))

    def solo_times_ms(self) -> list[float]:
        """Each step's fastest call."""
        return [1000 * min(result.seconds for result in each) for each in self.results.values()]


def odd_ones_out(values: list[Value]) -> int:
    """How many values differ from the first; but one, if only the first differs from the rest."""
    first, *later = values
    differing = sum(not same_bits(first, value) for value in later)
    later_agree = all(same_bits(later[0], value) for value in later)
    return min(differing, 1) if later_agree else differing


def consensus(results: list[Result], checker: Checker) -> Result:
    """The first result, unless the next two agree that it was wrong."""

    def agree(one: Result, other: Result) -> bool:
        return not differences(checker.checked_part(one.outputs), other.outputs, checker.tolerance)

    outvoted = len(results) > 2 and agree(*results[1:3]) and not agree(*results[:2])
    return results[1] if outvoted else results[0]
